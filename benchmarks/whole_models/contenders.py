"""The ways in which a whole model gets its attention."""

import contextlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torch_sdpa_rocm import integrations

from ..ours import OURS

# transformers would look for the flash_attn package if this had "flash" in it.
FLASH = "fa2"
ENABLED, STOCK = "enable()", "stock"
Pair = tuple[str, str]  # Ours is the first.
AGAINST_SDPA, AGAINST_FLASH, AGAINST_STOCK = (OURS, "sdpa"), (OURS, FLASH), (ENABLED, STOCK)


def _one_by_one(tensors: list[Tensor], offsets: Tensor, scale: float) -> Tensor:
    """For dry runs: the CPU has no packed flash kernel."""
    attend, outputs = torch.nn.functional.scaled_dot_product_attention, []
    for start, end in pairwise(offsets.tolist()):
        query, key, value = (tensor[None, start:end].transpose(1, 2) for tensor in tensors)
        outputs.append(attend(query, key, value, is_causal=True, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2)


def packed_flash(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float,
    scaling: float,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor,
    max_length_q: int,
    max_length_k: int,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """transformers' flash path for a flattened batch, less its checks, on PyTorch's kernels."""
    packed = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    if query.is_cpu:
        return _one_by_one(packed, cu_seq_lens_q, scaling), None
    documents = cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k
    forward = torch.ops.aten._flash_attention_forward.default
    output = forward(*packed, *documents, dropout, module.is_causal, False, scale=scaling)[0]
    return output.unflatten(0, (query.shape[0], -1)), None


@contextlib.contextmanager
def running_on(contender: str, model: Any) -> Iterator[None]:
    if contender not in AGAINST_STOCK:
        from transformers import AttentionInterface

        integrations.transformers.register()
        # With no mask function of the same name, transformers builds no mask.
        AttentionInterface.register(FLASH, packed_flash)
        model.set_attn_implementation(contender)
    with integrations.pytorch.enable() if contender == ENABLED else contextlib.nullcontext():
        yield
