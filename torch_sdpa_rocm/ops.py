"""The Python wrappers of the operators."""

import torch
from torch import Tensor

from . import _extension, _fakes, _flops, _transforms  # noqa: F401  (they register the operators)

_attention = torch.ops.sdpa_rocm.attention.default
_varlen_attention = torch.ops.sdpa_rocm.varlen_attention.default
_paged_attention = torch.ops.sdpa_rocm.paged_attention.default
_scaled_dot_product_attention = torch.ops.sdpa_rocm.scaled_dot_product_attention.default


def _refuse_causal_bias(name: str, mask: Tensor) -> None:
    """Only PyTorch's own function understands this subclass. Its memory is uninitialised."""
    if type(mask).__name__ == "CausalBias":
        raise RuntimeError(
            f"sdpa_rocm: {name} must hold its values, got a CausalBias. Call attention with "
            "is_causal=True and alignment='top_left' or 'bottom_right' instead."
        )


def _draw_seed(query: Tensor) -> Tensor:
    """From PyTorch's generator, which graph capture, compilation and checkpointing all follow."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=query.device)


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
        dropout_p: The chance that a weight is dropped, below 1. The others are scaled up.
        dropout_seed: One int64 on the query's device that decides the mask. Drawn if absent.

    Returns:
        The output `[B, Hq, Sq, Dv]` and the float32 logsumexp `[B, Hq, Sq]`. A row that is padded
        or sees no key has output 0 and logsumexp -inf.
    """
    if bias is not None:
        _refuse_causal_bias("bias", bias)
    if dropout_p > 0 and dropout_seed is None:
        dropout_seed = _draw_seed(query)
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


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    query_lengths: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_left: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal `attention` over a paged cache, for inference. The alignment is bottom-right.

    Args:
        query: `[B, Hq, Sq, D]`. Its live rows are the last tokens of each sequence.
        key_cache: `[pages, Hk, page_size, D]`, in the query's dtype, float8_e4m3fn or
            float8_e4m3fnuz. The page size is a power of two.
        value_cache: `[pages, Hk, page_size, Dv]`, in the same dtype.
        block_table: `[B, max_pages]` integers: each sequence's pages, in order. Entries past its
            length may hold anything.
        key_lengths: `[B]` integers, which count the query's own tokens too.
        query_lengths: `[B]` integers. Rows from this index on are padding.
        key_scale: float32, one element or `[Hk]`. A stored key times this is the real one.
        value_scale: The same for the values.

    Returns:
        The output `[B, Hq, Sq, Dv]` and the float32 logsumexp `[B, Hq, Sq]`.
    """
    return _paged_attention(
        query,
        key_cache,
        value_cache,
        block_table,
        key_lengths,
        query_lengths,
        key_scale,
        value_scale,
        window_left,
        scale,
        softcap,
    )


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    window_left: int | None = None,
    window_right: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention` over sequences that lie end to end. The alignment is bottom-right.

    Args:
        query: `[Tq, Hq, D]`.
        key: `[Tk, Hk, D]`.
        value: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` rising integers. Sequence b has the queries from entry b up to
            entry b + 1. Tokens outside all sequences are padding.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: At least the most queries in one sequence.
        max_seqlen_k: At least the most keys in one sequence.

    Returns:
        The output `[Tq, Hq, Dv]` and the float32 logsumexp `[Hq, Tq]`.
    """
    if dropout_p > 0 and dropout_seed is None:
        dropout_seed = _draw_seed(query)
    return _varlen_attention(
        query,
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        is_causal,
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

    The lengths have one entry per index of the first dimension. `is_causal` is top-left.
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
