"""Where FlashAttention-2 and our operators say the same thing in different ways."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import _draw_seed


def check_shape(name: str, tensor: Tensor, *sizes: str | int) -> None:
    """Before any view, so that the error has the caller's name and layout. A string is any size."""
    is_tensor = isinstance(tensor, Tensor)
    fits = is_tensor and tensor.dim() == len(sizes)
    for dim, size in enumerate(sizes):
        fits = fits and (isinstance(size, str) or tensor.shape[dim] == size)
    if not fits:
        found = f"shape {list(tensor.shape)}" if is_tensor else type(tensor).__name__
        raise RuntimeError(f"sdpa_rocm: {name} must be [{', '.join(map(str, sizes))}], got {found}")


def as_int(name: str, number: Any) -> Any:
    """Programs also give tensors and NumPy's integers. A symbolic size stays one."""
    if not isinstance(number, (int, torch.SymInt)) and hasattr(number, "item"):
        number = number.item()
    if not isinstance(number, (int, torch.SymInt)):
        raise RuntimeError(f"sdpa_rocm: {name} must be an integer, got {number}")
    return number


def options_of(
    q: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The arguments that `attention` and `varlen_attention` share."""
    if window_size is None or len(window_size) != 2:
        raise RuntimeError(f"sdpa_rocm: window_size must be (left, right), got {window_size}")
    left = as_int("window_size[0]", window_size[0])
    right = 0 if causal else as_int("window_size[1]", window_size[1])
    return {
        # A branch, since the operators take no symbolic bool.
        "is_causal": True if right == 0 else False,  # noqa: SIM210
        "window_left": left if left >= 0 else None,
        "window_right": right if right > 0 else None,
        "scale": softmax_scale,
        "softcap": softcap if softcap > 0 else None,
        "dropout_p": dropout_p,
        "dropout_seed": _draw_seed(q) if dropout_p > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _is_autocast(q: Tensor) -> bool:
    return (q.is_cuda or q.is_cpu) and torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu")


def autocast_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FlashAttention-2 ignores autocast, so only inputs that it would refuse are cast."""
    if not _is_autocast(q) or (q.dtype == k.dtype == v.dtype and q.dtype != torch.float32):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def without_autocast(q: Tensor) -> Any:
    if _is_autocast(q):
        return torch.autocast(q.device.type, enabled=False)
    return contextlib.nullcontext()


def has_shifted_alibi(options: dict[str, Any], longest_keys: int) -> bool:
    """Whether FlashAttention-2 would add `slope * j` in place of `-slope * (i + d - j)`.

    The weights are the same, but row i's logsumexp is higher by `slope * (i + d)`.
    """
    if options["alibi_slopes"] is None or not options["is_causal"]:
        return False
    return options["window_left"] is None or options["window_left"] >= longest_keys


def marking_empty_rows(logsumexp: Tensor) -> Tensor:
    return logsumexp.masked_fill(logsumexp.isneginf(), torch.inf)
