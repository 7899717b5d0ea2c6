"""AMD's AITER, through its own Python package."""

import math
from functools import partial

import torch
from torch import Tensor

from .runners import (
    NotApplicable,
    Runner,
    on_packed,
    on_packed_queries,
    on_transposed,
    shuffled_pages,
    takes_only,
)
from .workloads import Inputs

VECTOR_BYTES = 16
PARTITION_KEYS = 256


def aiter_flash(inputs: Inputs) -> Runner:
    takes_only(inputs, "dropout", "softcap", "window_left", "sinks")
    import aiter

    shape = inputs.workload
    options = {
        "dropout_p": shape.dropout,
        "causal": shape.causal,
        "window_size": (-1, -1, 0) if shape.window_left is None else (shape.window_left, 0, 0),
        "sink_ptr": inputs.sinks,
        "return_lse": True,  # Without it there is no backward pass.
        "deterministic": False,  # The default of flash_attn_func rules the ASM backward out.
    }
    if shape.softcap and inputs.query.requires_grad:
        raise NotApplicable("its backward pass takes no softcap")
    if not shape.padded and not shape.softcap:
        return on_transposed(partial(aiter.flash_attn_func, **options), inputs)
    varlen = partial(aiter.flash_attn_varlen_func, logits_soft_cap=shape.softcap or 0.0, **options)
    return on_packed(varlen, inputs)


def aiter_paged(inputs: Inputs) -> Runner:
    """Its entry for decode, which chooses between an ASM and a HIP kernel."""
    takes_only(inputs)
    import aiter

    shape = inputs.workload
    query = inputs.query[:, :, 0].contiguous()
    key, value, table = shuffled_pages(inputs)
    # A page of K is [Hk, D / x, page_size, x], and one of V is [Hk, page_size / x, D, x].
    vector = VECTOR_BYTES // key.element_size()
    key = key.unflatten(3, (-1, vector)).transpose(2, 3).contiguous()
    value = value.unflatten(2, (-1, vector)).transpose(3, 4).contiguous()
    parts = shape.batch, shape.heads, math.ceil(shape.length / PARTITION_KEYS)
    call = partial(
        aiter.paged_attention_common,
        query,
        key,
        value,
        exp_sums=query.new_empty(parts, dtype=torch.float32),
        max_logits=query.new_empty(parts, dtype=torch.float32),
        tmp_out=query.new_empty((*parts, shape.head_dim)),
        block_tables=table,
        context_lens=inputs.key_lengths,
        block_tables_stride0=table.stride(0),
        scale=shape.head_dim**-0.5,
        max_seq_len=shape.length,
    )
    return Runner(lambda: call()[:, :, None])


def aiter_unified(inputs: Inputs) -> Runner:
    """Its Triton kernels over pages."""
    takes_only(inputs)
    from aiter.ops.triton.attention.unified_attention import unified_attention

    shape = inputs.workload
    key, value, table = shuffled_pages(inputs, heads_first=False)

    def run(query: Tensor, starts: Tensor) -> Tensor:
        output = torch.empty_like(query)
        unified_attention(
            query,
            key,
            value,
            output,
            cu_seqlens_q=starts,
            max_seqlen_q=shape.rows,
            seqused_k=inputs.key_lengths,
            max_seqlen_k=shape.length,
            softmax_scale=shape.head_dim**-0.5,
            causal=True,
            window_size=(-1, -1),
            block_table=table,
            softcap=0.0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )
        return output

    return on_packed_queries(run, inputs)
