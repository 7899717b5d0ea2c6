"""The Python wrappers of the operators, and their fake kernels."""

from typing import Any

import torch
from torch import Tensor

from . import _extension  # noqa: F401  (defines the operators)

_attention = torch.ops.sdpa_rocm.attention.default
_scaled_dot_product_attention = torch.ops.sdpa_rocm.scaled_dot_product_attention.default


def _refuse_causal_bias(name: str, mask: Tensor) -> None:
    """Only PyTorch's own function understands this subclass. Its memory is uninitialised."""
    if type(mask).__name__ == "CausalBias":
        raise RuntimeError(
            f"sdpa_rocm: {name} must hold its values, got a CausalBias. Call attention with "
            "is_causal=True and alignment='top_left' or 'bottom_right' instead."
        )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    diagonal_offsets: Tensor | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
    alignment: str | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over a padded batch, described by lengths. The padding is never read.

    Args:
        query: `[B, Hq, Sq, D]`, in bfloat16, float16 or float32 (or float64 on the CPU).
        key: `[B, Hk, Sk, D]`. Hq is a multiple of Hk.
        value: `[B, Hk, Sk, Dv]`.
        key_lengths: `[B]` integers. Keys from this index on are padding.
        query_lengths: `[B]` integers. Rows from this index on are padding.
        key_starts: `[B]` integers. Keys before this index are padding.
        diagonal_offsets: `[B]` integers that give the diagonal d, in place of `alignment`.
        bias: Broadcasts to `[B, Hq, Sq, Sk]`. Added if floating; if bool, True keeps a key.
        is_causal: Row i sees only keys up to i + d.
        alignment: "top_left" (d = 0) or "bottom_right" (d = key length - query length). Needed
            when a causal or windowed call has Sq != Sk.
        window_left: Row i sees no key before i + d - window_left.
        window_right: Row i sees no key after i + d + window_right.
        scale: Multiplies `q.k`. The default is `D ** -0.5`.
        softcap: Turns each scaled score x into `softcap * tanh(x / softcap)`, before the bias.
        dropout_p: Must be 0: dropout is not implemented.
        dropout_seed: One int64 on the query's device.

    Returns:
        The output `[B, Hq, Sq, Dv]` and the float32 logsumexp `[B, Hq, Sq]`. A row that is padded
        or sees no key has output 0 and logsumexp -inf.
    """
    if bias is not None:
        _refuse_causal_bias("bias", bias)
    return _attention(
        query,
        key,
        value,
        key_lengths,
        query_lengths,
        key_starts,
        diagonal_offsets,
        bias,
        is_causal,
        alignment,
        window_left,
        window_right,
        scale,
        softcap,
        dropout_p,
        dropout_seed,
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the lengths of `attention`.

    The lengths have one entry per index of the first dimension. `is_causal` is top-left, and
    `dropout_p` must be 0.
    """
    if attn_mask is not None:
        _refuse_causal_bias("attn_mask", attn_mask)
    return _scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        key_lengths,
        query_lengths,
    )


_ARGUMENT_NAMES = [argument.name for argument in _attention._schema.arguments]
_MAY_BE_ON_CPU = {"key_lengths", "query_lengths", "key_starts", "diagonal_offsets"}


def _check_fake_arguments(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Only what the results' metadata needs; the real kernel checks the rest when it runs.

    A single meta tensor routes a call here, and real inputs must not get unwritten results.
    """
    named = dict(zip(_ARGUMENT_NAMES, arguments, strict=False)) | keywords
    device = named["query"].device
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.device != device and not (name in _MAY_BE_ON_CPU and tensor.device.type == "cpu"):
            raise RuntimeError(
                f"sdpa_rocm: {name} must be on the query's device, {device}, got {tensor.device}"
            )
        if name in ("query", "key", "value") and tensor.dim() != 4:
            raise RuntimeError(
                f"sdpa_rocm: {name} must have 4 dimensions, got shape {list(tensor.shape)}"
            )


@torch.library.register_fake("sdpa_rocm::attention")
def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    _check_fake_arguments(arguments, {})
    query, _, value = arguments[:3]
    rows = query.shape[:3]
    order = (0, 2, 1, 3) if query.stride(1) < query.stride(2) else (0, 1, 2, 3)
    output = torch.empty_permuted(
        (*rows, value.shape[3]), order, dtype=query.dtype, device=query.device
    )
    return output, query.new_empty(rows, dtype=torch.float32)


@torch.library.register_fake("sdpa_rocm::attention.out")
def _fake_attention_out(*arguments: Any, **buffers: Tensor) -> None:
    _check_fake_arguments(arguments, buffers)
