"""The Python wrappers of the operators."""

from typing import Any

import torch
from torch import Tensor

from ._registration import fakes, flops, transforms  # noqa: F401  (they register the operators)

_attention = torch.ops.sdpa_rocm.attention.default
_varlen_attention = torch.ops.sdpa_rocm.varlen_attention.default
_paged_attention = torch.ops.sdpa_rocm.paged_attention.default
_write_cache = torch.ops.sdpa_rocm.write_cache.default
_scaled_dot_product_attention = torch.ops.sdpa_rocm.scaled_dot_product_attention.default
_lower_right_attention = torch.ops._sdpa_rocm.lower_right_attention.default

# As _registration/transforms.py does for the public composite operator.
_library = torch.library.Library("_sdpa_rocm", "IMPL")
_library.impl(
    _lower_right_attention, _lower_right_attention.decompose, "FuncTorchDynamicLayerFrontMode"
)


def _is_causal_bias(mask: Tensor | None) -> bool:
    """By name, since its module imports the compiler. A tensor made from one has no variant."""
    return type(mask).__name__ == "CausalBias" and hasattr(mask, "variant")


def _diagonal_of(name: str, mask: Any, query: Tensor, key: Tensor) -> int:
    """Of a CausalBias, which no lengths move. PyTorch takes a square one for `is_causal`."""
    sizes = mask.seq_len_q, mask.seq_len_kv
    if mask.variant.name == "UPPER_LEFT" or sizes[0] == sizes[1]:
        return 0
    if _are_matrices(query, key) and sizes != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(
            f"sdpa_rocm: {name} must be causal_lower_right({query.shape[-2]}, {key.shape[-2]}) "
            f"to match query and key, got causal_lower_right({sizes[0]}, {sizes[1]})"
        )
    return sizes[1] - sizes[0]


def _are_matrices(query: Tensor | None, key: Tensor | None) -> bool:
    """If not, the operator refuses them by name."""
    return query is not None and key is not None and query.dim() >= 2 and key.dim() >= 2


def without_causal_bias(query: Tensor, key: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Options of `attention` that mean the same as these, whose bias may be a CausalBias."""
    if not _is_causal_bias(options.get("bias")) or not _are_matrices(query, key):
        return options
    diagonal = _diagonal_of("bias", options["bias"], query, key)

    def any_given(*names: str) -> bool:
        return any(options.get(name) is not None for name in names)

    if options.get("is_causal") or any_given(
        "alignment", "diagonal_offsets", "window_left", "window_right", "alibi_slopes"
    ):
        # The call's own diagonal may be another, so this one is spelled out.
        kept = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool)
        return {**options, "bias": kept.tril_(diagonal)}
    options = {**options, "bias": None, "is_causal": True}
    if diagonal == 0:
        options["alignment"] = "top_left"
    elif any_given("key_lengths", "query_lengths"):
        options["diagonal_offsets"] = query.new_full(query.shape[:1], diagonal, dtype=torch.int64)
    else:
        options["alignment"] = "bottom_right"
    return options


def _draw_seed(query: Tensor | None) -> Tensor | None:
    """From PyTorch's generator, which graph capture, compilation and checkpointing all follow."""
    if query is None:  # The operator refuses it by name.
        return None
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
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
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
            Or a `torch.nn.attention.bias.CausalBias`, whose diagonal the lengths do not move.
        is_causal: Row i sees only keys up to i + d.
        alignment: "top_left" (d = 0) or "bottom_right" (d = key length - query length). Needed
            when a causal or windowed call has Sq != Sk.
        window_left: Row i sees no key before i + d - window_left.
        window_right: Row i sees no key after i + d + window_right.
        scale: Multiplies `q.k`. The default is `D ** -0.5`.
        softcap: Turns each scaled score x into `softcap * tanh(x / softcap)`, before the bias.
        dropout_p: The chance that a weight is dropped, below 1. The others are scaled up.
        dropout_seed: One int64 on the query's device that decides the mask. Drawn if absent.
        sinks: `[Hq]`, float32 or the query's dtype. One more logit in each row's denominator.
        alibi_slopes: float32, `[Hq]` or `[B, Hq]`. Adds `-slope * abs(i + d - j)` after the bias.

    Returns:
        The output `[B, Hq, Sq, Dv]` and the float32 logsumexp `[B, Hq, Sq]`. A row that is padded
        or sees no key has output 0 and logsumexp -inf, except that a live row counts its sink.
    """
    if dropout_p > 0 and dropout_seed is None:
        dropout_seed = _draw_seed(query)
    if bias is not None and _is_causal_bias(bias):
        options = {
            "key_lengths": key_lengths,
            "query_lengths": query_lengths,
            "key_starts": key_starts,
            "diagonal_offsets": diagonal_offsets,
            "bias": bias,
            "is_causal": is_causal,
            "alignment": alignment,
            "window_left": window_left,
            "window_right": window_right,
            "scale": scale,
            "softcap": softcap,
            "dropout_p": dropout_p,
            "dropout_seed": dropout_seed,
            "sinks": sinks,
            "alibi_slopes": alibi_slopes,
        }
        return _attention(query, key, value, **without_causal_bias(query, key, options))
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
        sinks,
        alibi_slopes,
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
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal `attention` over a paged cache, for inference. The alignment is bottom-right.

    Args:
        query: `[B, Hq, Sq, D]`, or with `cu_seqlens_q` `[T, Hq, D]`. Its live rows are the last
            tokens of each sequence.
        key_cache: `[pages, Hk, page_size, D]`, in the query's dtype, float8_e4m3fn or
            float8_e4m3fnuz. A page size that is a multiple of 16 is fastest.
        value_cache: `[pages, Hk, page_size, Dv]`, in the same dtype. For MLA, pass
            `key_cache[..., :Dv]`.
        block_table: `[B, max_pages]` integers: each sequence's pages, in order. Entries and slots
            that no row can see, past its length or behind the window, may hold anything.
        key_lengths: `[B]` integers, which count the query's own tokens too.
        query_lengths: `[B]` integers. Rows from this index on are padding.
        key_scale: float32, one element or `[Hk]`. A stored key times this is the real one.
        value_scale: The same for the values.
        cu_seqlens_q: `[B + 1]` rising integers, in place of `query_lengths`. Sequence b has the
            queries from entry b up to entry b + 1. Tokens outside all sequences are padding.
        max_seqlen_q: The most queries in one sequence, or more. It chooses the kernels.

    Returns:
        The output `[B, Hq, Sq, Dv]` and the float32 logsumexp `[B, Hq, Sq]`, or for packed queries
        `[T, Hq, Dv]` and `[Hq, T]`.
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
        sinks,
        alibi_slopes,
        cu_seqlens_q,
        max_seqlen_q,
    )


def write_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """Stores a step's keys and values in the caches of `paged_attention`.

    Args:
        key: `[T, Hk, D]`.
        value: `[T, Hk, Dv]`. MLA has none, and no `value_cache`.
        slots: `[T]` distinct integers. Token t goes to page `slots[t] // page_size`, at place
            `slots[t] % page_size`. A negative slot skips it.
        key_scale: float32, one element or `[Hk]`. The cache gets `key / key_scale`, rounded to
            nearest and in fp8 saturated.
        value_scale: The same for the values.
    """
    _write_cache(key, value, key_cache, value_cache, slots, key_scale, value_scale)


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
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention` over sequences that lie end to end. The alignment is bottom-right.

    Args:
        query: `[Tq, Hq, D]`.
        key: `[Tk, Hk, D]`.
        value: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` rising integers. Sequence b has the queries from entry b up to
            entry b + 1. Tokens outside all sequences are padding.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The most queries in one sequence, or more.
        max_seqlen_k: The most keys in one sequence, or more.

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
        sinks,
        alibi_slopes,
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
    `attn_mask` may be a `CausalBias`, whose diagonal the lengths do not move.
    """
    operator = _scaled_dot_product_attention
    if attn_mask is not None and _is_causal_bias(attn_mask):
        diagonal = _diagonal_of("attn_mask", attn_mask, query, key)
        # Beside `is_causal`, the lower of the two diagonals holds.
        if diagonal < 0 or (diagonal > 0 and not is_causal):
            operator = _lower_right_attention
        attn_mask, is_causal = None, True
    return operator(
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
