"""Stand-ins for the peers' packages: their parameters and preconditions, over the oracle.

AITER's follow ROCm/aiter e4048607, the others fa3_fwd 0.0.3 and flash-attn-4 4.0.0b43.
"""

import functools
import inspect
import itertools
from types import SimpleNamespace

import torch

from torch_sdpa_rocm.reference import dense_attention_reference


def taking(required, optional, **defaults):
    """The function gets its arguments as attributes. An optional one is None unless listed."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name, kind) for name in required.split()]
        + [inspect.Parameter(name, kind, default=defaults.get(name)) for name in optional.split()]
    )

    def decorate(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            bound = signature.bind(*arguments, **options)
            bound.apply_defaults()
            return function(SimpleNamespace(**bound.arguments))

        return call

    return decorate


def attend(q, k, v, causal, left=None, softcap=0, sinks=None, dropout=0, rows=None, keys=None):
    """On `[B, S, H, D]`."""
    assert all(tensor.stride(-1) == 1 and tensor.dtype == q.dtype for tensor in (q, k, v))
    assert all(lengths is None or lengths.dtype == torch.int32 for lengths in (rows, keys))
    output, logsumexp = dense_attention_reference(
        *(tensor.transpose(1, 2) for tensor in (q, k, v)),
        key_lengths=keys,
        query_lengths=rows,
        is_causal=bool(causal),
        alignment="bottom_right",
        window_left=None if left == -1 else left,
        softcap=softcap or None,
        dropout_p=dropout or 0,
        dropout_seed=torch.tensor([1]),
    )
    if sinks is not None:
        output = output / (1 + (sinks[:, None] - logsumexp).exp()[..., None])
    return output.transpose(1, 2).to(q.dtype)


def attend_packed(a, **options):
    assert a.cu_seqlens_q.dtype == a.cu_seqlens_k.dtype == torch.int32
    assert a.cu_seqlens_q.diff().max() <= a.max_seqlen_q
    assert a.cu_seqlens_k.diff().max() <= a.max_seqlen_k
    rows, keys = (
        itertools.starmap(slice, itertools.pairwise(offsets.tolist()))
        for offsets in (a.cu_seqlens_q, a.cu_seqlens_k)
    )
    parts = [
        attend(a.q[None, i], a.k[None, j], a.v[None, j], a.causal, **options)[0]
        for i, j in zip(rows, keys, strict=True)
    ]
    return torch.cat(parts)


def gathered(table, *caches):
    """From `[pages, page_size, Hk, D]`."""
    assert table.dtype == torch.int32
    return [cache[table.long()].flatten(1, 2).contiguous() for cache in caches]


def attend_to_pages(a, table, **options):
    """With packed queries."""
    assert a.cu_seqlens_q.dtype == torch.int32 and a.cu_seqlens_q.diff().max() <= a.max_seqlen_q
    assert a.seqused_k.max() <= a.max_seqlen_k
    queries = a.q.split(a.cu_seqlens_q.diff().tolist())
    parts = [
        attend(q[None], k[None, :length], v[None, :length], a.causal, **options)[0]
        for q, k, v, length in zip(queries, *gathered(table, a.k, a.v), a.seqused_k, strict=True)
    ]
    return torch.cat(parts)


def aiter_results(a, output):
    if a.q.requires_grad:
        assert a.return_lse
        assert not a.deterministic, "AITER would run its slower backward, and not the ASM one"
    return (output, None) if a.return_lse else output


AITER_OPTIONS = (
    "causal window_size bias alibi_slopes deterministic return_lse return_attn_probs "
    "how_v3_bf16_cvt"
)
PACKED = "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


@taking(
    "q k v",
    f"dropout_p softmax_scale {AITER_OPTIONS} cu_seqlens_q cu_seqlens_kv sink_ptr num_splits",
    window_size=(-1, -1, 0),
    deterministic=True,
)
def aiter_dense(a):
    options = {"left": a.window_size[0], "sinks": a.sink_ptr, "dropout": a.dropout_p}
    return aiter_results(a, attend(a.q, a.k, a.v, a.causal, **options))


@taking(
    PACKED,
    f"min_seqlen_q dropout_p softmax_scale logits_soft_cap {AITER_OPTIONS} block_table out "
    "cu_seqlens_q_padded cu_seqlens_k_padded sink_ptr",
    window_size=(-1, -1, 0),
)
def aiter_varlen(a):
    assert not (a.logits_soft_cap and a.q.requires_grad), "AITER's backward ignores the cap"
    options = {"left": a.window_size[0], "sinks": a.sink_ptr, "dropout": a.dropout_p}
    return aiter_results(a, attend_packed(a, softcap=a.logits_soft_cap, **options))


@taking(
    "Q K V exp_sums max_logits tmp_out block_tables context_lens block_tables_stride0 scale",
    "max_qlen max_seq_len K_QScale_hip V_QScale_hip K_QScale_asm V_QScale_asm out_ qo_indptr "
    "high_precision kernelName kv_cache_dtype kv_cache_tensor_dtype",
    max_seq_len=1,
)
def aiter_paged(a):
    batch, heads, dim = a.Q.shape
    assert all(tensor.is_contiguous() for tensor in (a.Q, a.K, a.V))
    assert a.K.shape[2:] == (dim // 8, 16, 8) and a.V.shape[2:] == (2, dim, 8)
    assert a.context_lens.max() <= a.max_seq_len and a.scale == dim**-0.5
    assert a.block_tables_stride0 == a.block_tables.stride(0)
    assert a.tmp_out.shape == (batch, heads, -(-a.max_seq_len // 256), dim)
    for part in (a.exp_sums, a.max_logits):
        assert (part.shape, part.dtype) == (a.tmp_out.shape[:3], torch.float32)
    pages = a.K.permute(0, 3, 1, 2, 4).flatten(3), a.V.permute(0, 2, 4, 1, 3).flatten(1, 2)
    return attend(a.Q[:, None], *gathered(a.block_tables, *pages), False, keys=a.context_lens)[:, 0]


@taking(
    "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal window_size "
    "block_table softcap q_descale k_descale v_descale",
    "q_scales alibi_slopes output_scale qq_bias sinks shuffled_kv_cache skip_reduce",
)
def aiter_unified(a):
    assert a.causal and a.softmax_scale == a.q.shape[2] ** -0.5
    a.out.copy_(attend_to_pages(a, a.block_table, left=a.window_size[0], softcap=a.softcap))


FA3_OPTIONS = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
    "num_splits pack_gqa deterministic sm_margin return_attn_probs"
)


@taking("q k v", FA3_OPTIONS)
def fa3_dense(a):
    return attend(a.q, a.k, a.v, a.causal, softcap=a.softcap)


@taking(PACKED, f"seqused_q seqused_k {FA3_OPTIONS}")
def fa3_varlen(a):
    return attend_packed(a, softcap=a.softcap)


@taking(
    "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens",
    "qkv_dtype headdim_v",
)
def fa3_schedule(a):
    query = a.batch_size, a.max_seqlen_q, a.num_heads_q, a.headdim
    return query, (a.batch_size, a.max_seqlen_k, a.num_heads_kv, a.headdim), a.qkv_dtype


@taking("q k_cache v_cache", "k v qv rotary_cos rotary_sin cache_seqlens scheduler_metadata")
def fa3_cache(a):
    assert a.scheduler_metadata == (a.q.shape, a.k_cache.shape, a.q.dtype)
    return attend(a.q, a.k_cache, a.v_cache, False, keys=a.cache_seqlens)


FA4_OPTIONS = "softmax_scale causal window_size learnable_sink softcap num_splits pack_gqa"


@taking("q k v", f"qv gather_kv_indices {FA4_OPTIONS}", window_size=(None, None))
def fa4_dense(a):
    return attend(a.q, a.k, a.v, a.causal, a.window_size[0], a.softcap, a.learnable_sink), None


@taking(
    "q k v",
    "qv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k min_seqlen_k seqused_q seqused_k "
    f"gather_kv_indices page_table {FA4_OPTIONS}",
    window_size=(None, None),
)
def fa4_varlen(a):
    assert a.qv is None
    options = {"left": a.window_size[0], "softcap": a.softcap, "sinks": a.learnable_sink}
    if a.page_table is not None:
        return attend_to_pages(a, a.page_table, **options), None
    if a.cu_seqlens_q is not None:
        return attend_packed(a, **options), None
    return attend(a.q, a.k, a.v, a.causal, rows=a.seqused_q, keys=a.seqused_k, **options), None


MODULES = {
    "aiter": SimpleNamespace(
        flash_attn_func=aiter_dense,
        flash_attn_varlen_func=aiter_varlen,
        paged_attention_common=aiter_paged,
    ),
    "aiter.ops.triton.attention.unified_attention": SimpleNamespace(
        unified_attention=aiter_unified
    ),
    "fa3_fwd_interface": SimpleNamespace(
        flash_attn_func=fa3_dense,
        flash_attn_varlen_func=fa3_varlen,
        get_scheduler_metadata=fa3_schedule,
        flash_attn_with_kvcache=fa3_cache,
    ),
    "flash_attn.cute": SimpleNamespace(
        flash_attn_func=fa4_dense, flash_attn_varlen_func=fa4_varlen
    ),
}
