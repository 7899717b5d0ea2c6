"""FlashAttention-3 and 4, for NVIDIA's Hopper."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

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


def _flash_3(inputs: Inputs) -> Any:
    """A build from source, or else the fa3_fwd wheel, whose interface is the same."""
    takes_only(inputs, "softcap")
    if find_spec("flash_attn_interface"):
        return import_module("flash_attn_interface")
    interface = import_module("fa3_fwd_interface")
    if inputs.query.requires_grad:
        raise NotApplicable("the fa3_fwd wheel has no backward pass")
    return interface


def flash_3(inputs: Inputs) -> Runner:
    interface, shape = _flash_3(inputs), inputs.workload
    options = {
        "causal": shape.causal,
        "softcap": shape.softcap or 0.0,
        "num_splits": 0 if shape.decode else 1,  # At 0 it chooses.
    }
    if shape.padded:
        return on_packed(partial(interface.flash_attn_varlen_func, **options), inputs)
    return on_transposed(partial(interface.flash_attn_func, **options), inputs)


def flash_3_on_a_cache(inputs: Inputs) -> Runner:
    """Its entry for decode, with the schedule worked out beforehand as a server has it."""
    shape, lengths = inputs.workload, inputs.key_lengths
    if not shape.padded:
        raise NotApplicable("nothing is padded")
    interface = _flash_3(inputs)
    sizes = shape.batch, shape.rows, shape.length, shape.heads, shape.key_heads, shape.head_dim
    schedule = interface.get_scheduler_metadata(*sizes, lengths, qkv_dtype=shape.dtype)
    options = {"cache_seqlens": lengths, "scheduler_metadata": schedule}
    return on_transposed(partial(interface.flash_attn_with_kvcache, **options), inputs)


def _flash_4(function: str, inputs: Inputs) -> partial[tuple[Tensor, Tensor]]:
    takes_only(inputs, "softcap", "window_left", "sinks")
    shape = inputs.workload
    return partial(
        getattr(import_module("flash_attn.cute"), function),
        causal=shape.causal,
        window_size=(shape.window_left, None),
        softcap=shape.softcap or 0.0,
        learnable_sink=inputs.sinks,
    )


def flash_4(inputs: Inputs) -> Runner:
    if not inputs.workload.padded:
        return on_transposed(_flash_4("flash_attn_func", inputs), inputs)
    varlen = _flash_4("flash_attn_varlen_func", inputs)
    names = "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    return on_packed(lambda *packed: varlen(**dict(zip(names, packed, strict=True))), inputs)


def flash_4_in_place(inputs: Inputs) -> Runner:
    """On the padded batch that we are given."""
    shape = inputs.workload
    if shape.given_as == "packed" or not shape.padded:
        raise NotApplicable("nothing is padded")
    varlen = partial(
        _flash_4("flash_attn_varlen_func", inputs),
        seqused_q=None if shape.queries else inputs.query_lengths,
        seqused_k=inputs.key_lengths,
        max_seqlen_q=shape.rows,
        max_seqlen_k=shape.length,
    )
    return on_transposed(varlen, inputs)


def flash_4_paged(inputs: Inputs) -> Runner:
    varlen, shape = _flash_4("flash_attn_varlen_func", inputs), inputs.workload
    key, value, table = shuffled_pages(inputs, heads_first=False)
    options = {"max_seqlen_q": shape.rows, "max_seqlen_k": shape.length, "page_table": table}
    return on_packed_queries(
        lambda query, starts: varlen(
            query, key, value, cu_seqlens_q=starts, seqused_k=inputs.key_lengths, **options
        ),
        inputs,
    )
