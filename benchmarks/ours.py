"""This package as a contender, called as its users call it."""

from functools import partial
from typing import Any

import torch

import torch_sdpa_rocm

from .runners import Runner, on_packed, on_packed_queries, shuffled_pages, visible_keys
from .workloads import Inputs

OURS = "sdpa_rocm"


def ours_paged(dtype: torch.dtype, inputs: Inputs) -> Runner:
    key, value, table = shuffled_pages(inputs)
    caches = key.to(dtype), value.to(dtype)
    call = partial(
        torch_sdpa_rocm.paged_attention, inputs.query, *caches, table, inputs.key_lengths
    )
    return Runner(lambda: call()[0])


def ours_on_a_step(dtype: torch.dtype, inputs: Inputs) -> Runner:
    shape = inputs.workload
    key, value, table = shuffled_pages(inputs)
    key = key.to(dtype)
    value = key[..., : shape.value_dim] if shape.latent else value.to(dtype)

    def attend(query: torch.Tensor, starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch_sdpa_rocm.paged_attention(
            query,
            key,
            value,
            table,
            inputs.key_lengths,
            cu_seqlens_q=starts,
            max_seqlen_q=shape.rows,
        )

    return on_packed_queries(attend, inputs)


def ours(inputs: Inputs) -> Runner:
    shape = inputs.workload
    if shape.given_as == "pages":
        return ours_on_a_step(shape.dtype, inputs)
    options: dict[str, Any] = {
        "is_causal": shape.causal,
        "window_left": shape.window_left,
        "softcap": shape.softcap,
        "dropout_p": shape.dropout,
        "sinks": inputs.sinks,
    }
    if shape.alibi:
        exponents = torch.arange(1, shape.heads + 1, device=inputs.query.device) / shape.heads
        options["alibi_slopes"] = 256**-exponents
    if shape.given_as == "packed":
        return on_packed(partial(torch_sdpa_rocm.varlen_attention, **options), inputs)
    options["bias"] = inputs.bias
    if shape.given_as == "mask":
        mask = visible_keys(inputs)
        if shape.masks_rows:
            mask = mask & inputs.live_rows()[:, None, :, None]
        options |= {"bias": mask, "is_causal": False}
    elif shape.padded:
        options |= {"key_lengths": inputs.key_lengths, "query_lengths": inputs.query_lengths}
    return Runner(lambda: torch_sdpa_rocm.attention(*inputs.tensors, **options)[0])
