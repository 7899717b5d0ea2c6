"""Continuous batching: a layer writes its step to transformers' paged cache, and attends to it.

Older transformers gives the cache to the attention function. In 5.25 a layer updates it first.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    initialization,
    input_outputs,
)

from ..ops import paged_attention, varlen_attention, write_cache
from ._transformers_masks import make_mask

UPDATE = "sdpa_rocm_update"
_OF_A_STEP = "sdpa_rocm_of_a_step"
KEYWORDS = {UPDATE, "block_table", "read_index", "write_index", "max_seqlen_q", "max_seqlen_k"}
KEYWORDS |= {"logits_indices", "logits_processor_args"}

_stock_update = PagedAttentionCache.update
_TAKES_KEYWORDS = "kwargs" in inspect.signature(_stock_update).parameters


class _Update(NamedTuple):
    cache: Any
    layer_idx: int
    pending: tuple[Tensor, Tensor] | None  # None if transformers has stored and gathered the keys


class _Place(NamedTuple):
    """Where a layer's keys are."""

    group: int
    window: int | None
    pages: tuple[Tensor, Tensor] | None  # None for a ring of the last keys, or for MLA's latents
    spacing: int = 1  # how many of transformers' page numbers go to one of these


# For each cache and group: the layer that last asked, and the step's table, lengths and slots.
_tables: weakref.WeakKeyDictionary[Any, dict[int, tuple[int, tuple[Tensor, Tensor, Tensor]]]]
_tables = weakref.WeakKeyDictionary()
# For each cache: the layer that last attended, and its keys.
_latest: weakref.WeakKeyDictionary[Any, tuple[int, weakref.ref[Tensor]]]
_latest = weakref.WeakKeyDictionary()


def _place_of(cache: Any, layer_idx: int) -> _Place:
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer_idx]
        group, window = allocator.index, getattr(allocator, "sliding_window", None)
        if not allocator.supports_block_table:
            return _Place(group, window, None)
        # Pages of keys and of values take turns in one tensor, and both views span all of it.
        pools, spacing = allocator.get_cache_for_block_table(layer_idx), 2
    else:  # transformers 5.17
        group, index = cache.layer_index_to_group_indices[layer_idx]
        if (window := cache.sliding_windows[layer_idx]) > 1:
            return _Place(group, window, None)
        tokens = cache.key_cache[index], cache.value_cache[index]
        pools, spacing = [pool.unflatten(0, (-1, cache.block_size)) for pool in tokens], 1
    keys, values = (pool[::spacing].transpose(1, 2) for pool in pools)
    return _Place(group, None, (keys, values), spacing)


def _lengths_of(keywords: dict[str, Any], place: _Place) -> tuple[Tensor, Tensor, int, int]:
    """As `varlen_attention` takes them."""
    most = "max_length_" if "max_length_q" in keywords else "max_seqlen_"
    layer_type = "full_attention" if place.window is None else "sliding_attention"
    found = [keywords[name + side] for name in ("cu_seq_lens_", most) for side in "qk"]
    queries, keys, most_queries, most_keys = (
        each[layer_type] if isinstance(each, dict) else each for each in found
    )
    return queries, keys, most_queries, most_keys


def _find_pages(
    keywords: dict[str, Any], place: _Place, page_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The block table, the key lengths and the new tokens' slots."""
    _, offsets, _, most_keys = _lengths_of(keywords, place)
    lengths = offsets.diff()
    if keywords.get("block_table") is None:  # Each key's slot is listed, so also each page's first.
        slots = keywords["read_index"][place.group]
        firsts = offsets[:-1, None] + torch.arange(0, most_keys, page_size, device=slots.device)
        stride, new = page_size * place.spacing, keywords["write_index"][place.group]
        table = slots[firsts.clamp_max(slots.shape[0] - 1)] // stride
        return table, lengths, new // stride * page_size + new % page_size
    # Each sequence has one new token, or pads the batch and has no keys.
    table = keywords["block_table"][place.group] // place.spacing
    last = (lengths.long() - 1).clamp_min(0)
    slots = table.gather(1, last[:, None] // page_size)[:, 0].long() * page_size + last % page_size
    return table, lengths, slots.masked_fill(lengths == 0, -1)


def _pages_of_step(
    update: _Update, keywords: dict[str, Any], place: _Place, page_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Found once for each group of layers. A new step begins where the layers start over."""
    known = _tables.setdefault(update.cache, {})
    latest, found = known.get(place.group, (update.layer_idx, None))
    if found is None or update.layer_idx <= latest:
        found = _find_pages(keywords, place, page_size)
    known[place.group] = update.layer_idx, found
    return found


def _gathered(update: _Update, keywords: dict[str, Any]) -> tuple[Tensor, ...]:
    """By transformers' own update. The keys and values are `[T, Hk, D]`."""
    arguments = update.cache, *(update.pending or ()), update.layer_idx
    if not _TAKES_KEYWORDS:
        return _stock_update(*arguments, keywords["read_index"], keywords["write_index"])
    return tuple(_packed(states) for states in _stock_update(*arguments, dict(keywords)))


def _packed(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)


def is_step(module: Any, mask: Tensor | None, keywords: dict[str, Any]) -> bool:
    if UPDATE in keywords or isinstance(keywords.get("cache"), PagedAttentionCache):
        return True
    if not _TAKES_KEYWORDS and hasattr(mask, _OF_A_STEP):
        raise ValueError(
            f"sdpa_rocm: the model does not pass the paged cache on to {type(module).__name__}, "
            "so it cannot run continuous batching; use generate()"
        )
    return False


def _refuse_a_second_call(module: Any, cache: Any, key: Tensor) -> None:
    """Its values would take the place of the first call's in the cache."""
    layer_idx, latest_key = _latest.get(cache, (None, None))
    if layer_idx == module.layer_idx and latest_key is not None and latest_key() is key:
        raise ValueError(
            f"sdpa_rocm: {type(module).__name__} attends twice to one layer's cache, which "
            "continuous batching does not support; use generate()"
        )
    _latest[cache] = module.layer_idx, weakref.ref(key)


@torch.compiler.disable  # As transformers' own update is: the caches are views of one tensor.
def attend_in_step(
    module: Any, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any], **scores: Any
) -> Tensor:
    """The inputs are `[1, H, T, D]`, and the output is `[1, T, Hq, Dv]`."""
    if UPDATE not in keywords:
        _refuse_a_second_call(module, keywords["cache"], key)
    update = keywords.get(UPDATE) or _Update(keywords["cache"], module.layer_idx, (key, value))
    if update.pending and (update.pending[0] is not key or update.pending[1] is not value):
        raise ValueError(
            f"sdpa_rocm: {type(module).__name__} changes its keys or values after it caches them, "
            "so they cannot be read in place; use attn_implementation='sdpa' for continuous "
            "batching"
        )
    place = _place_of(update.cache, update.layer_idx)
    sequences = _lengths_of(keywords, place)
    q, k, v = _packed(query), _packed(key), _packed(value)
    has_past = keywords.get("block_table") is not None or len(keywords["read_index"][place.group])
    if place.pages is None or not has_past:
        if update.pending:
            k, v = _gathered(update, keywords)
        left = None if place.window is None else place.window - 1
        output, _ = varlen_attention(q, k, v, *sequences, True, left, **scores)
        return output[None]
    table, lengths, slots = _pages_of_step(update, keywords, place, place.pages[0].shape[2])
    keys, values = place.pages
    write_cache(k[: len(slots)], v[: len(slots)], keys, values, slots)
    rows: dict[str, Any] = {"cu_seqlens_q": sequences[0], "max_seqlen_q": sequences[2]}
    return paged_attention(q, keys, values, table, lengths, **rows, **scores)[0][None]


def _has_only_pages(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None and getattr(config, "sliding_window", None) is not None:
        return False
    return {*(layer_types or ())} <= {"full_attention"} and not _has_latents(config)


def _has_latents(config: Any) -> bool:
    return getattr(config, "kv_lora_rank", None) is not None


def _bypass(owner: Any, name: str, is_bypassed: Callable[..., bool]) -> None:
    """If a later transformers has no such function, all but continuous batching still works."""
    if (stock := getattr(owner, name, None)) is None:
        return

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        if not is_bypassed(*arguments, **keywords):
            stock(*arguments, **keywords)

    setattr(owner, name, wrapper)


def _give_a_ready_mask(name: str) -> None:
    """Or the model would seek documents in each step, and in some versions form a dense mask."""
    stock = input_outputs.ContinuousBatchingIOs.get_model_kwargs

    @functools.wraps(stock)
    def get_model_kwargs(inputs: Any, *rest: Any, **keywords: Any) -> Any:
        step = stock(inputs, *rest, **keywords)
        if inputs.config._attn_implementation == name:
            tokens, device = step["input_ids"].shape[1], step["input_ids"].device
            step["attention_mask"] = mask = make_mask(1, tokens, tokens, device=device)
            setattr(mask, _OF_A_STEP, True)
        return step

    input_outputs.ContinuousBatchingIOs.get_model_kwargs = get_model_kwargs


def allow_continuous_batching(name: str) -> None:
    def is_ours(manager: Any, model: Any, *rest: Any, **keywords: Any) -> bool:
        return model.config._attn_implementation == name

    def takes_table(config: Any, *rest: Any, **keywords: Any) -> bool:
        return config._attn_implementation == name and _has_only_pages(config)

    @torch.compiler.disable
    def update(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        if cache.config._attn_implementation != name:
            return _stock_update(cache, key_states, value_states, layer_idx, kwargs)
        if _has_latents(cache.config):  # The layer expands all of them into heads.
            kwargs[UPDATE] = _Update(cache, layer_idx, None)
            return _stock_update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs[UPDATE] = _Update(cache, layer_idx, (key_states, value_states))
        return key_states, value_states

    # It would refuse our name, or put FlashAttention in its place.
    _bypass(ContinuousBatchingManager, "switch_to_cb_friendly_attn", is_ours)
    # Without a table, the host lists the slot of every cached token in every step.
    for check in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _bypass(initialization, check, takes_table)
    if _TAKES_KEYWORDS:
        PagedAttentionCache.update = update
    if not hasattr(masking_utils, "PagedAttentionCache"):  # Later ones make no mask beside it.
        _give_a_ready_mask(name)
