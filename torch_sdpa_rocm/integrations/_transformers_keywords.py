"""Refuses the keywords that would change the result and are not honoured.

A model hands its attention function all that its own caller gave, so most keywords mean nothing.
"""

import functools
import inspect
import sys
import warnings

import torch

from ._transformers_documents import MARKS

WEIGHTS = "sdpa_rocm_weights"
HONOURED = {"s_aux", "sinks", "indices", "position_ids", "seq_idx", MARKS, WEIGHTS}
HONOURED |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
REFUSED = {
    # Sparse layers hand this to any implementation that they do not know, in place of a mask.
    "selects keys by": ("block_indices",),
    "keeps its keys in pages by": (
        "block_table",
        "read_index",
        "write_index",
        "k_cache",
        "v_cache",
    ),
    "changes its scores or weights by": ("head_mask", "alibi_slopes", "window_size", "score_mod"),
}
# What transformers itself sends through every layer.
PASSING_THROUGH = {"use_cache", "cache", "past_key_values", "cache_position", "position_embeddings"}
PASSING_THROUGH |= {"output_attentions", "output_hidden_states", "output_router_logits"}
PASSING_THROUGH |= {"return_dict", "num_items_in_batch", "labels", "shift_labels", "logits_to_keep"}


@functools.cache
def _read_by_eager_attention(layer: type) -> set[object]:
    """The parameters and constants, as in `kwargs["name"]`, of the layer's own eager functions."""
    read: set[object] = set()
    for base in layer.__mro__:
        for name, function in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if "eager" in name and "attention" in name and inspect.isfunction(function):
                read.update(inspect.signature(function).parameters)
                read.update(inspect.unwrap(function).__code__.co_consts)
    return read


@torch.compiler.assume_constant_result
def refusal_of(layer: type, *given: str) -> str:
    """Why the layer cannot be served with these keywords, or "" if it can."""
    unknown = [name for name in given if name not in HONOURED and name not in PASSING_THROUGH]
    if not unknown:
        return ""
    read = _read_by_eager_attention(layer)
    for reason, names in (*REFUSED.items(), ("computes its attention with", read)):
        for name in unknown:
            if name in names:
                return (
                    f"sdpa_rocm: {layer.__name__} {reason} `{name}`, which is not supported; "
                    "load this model with attn_implementation='sdpa' or 'eager'"
                )
    if not read:
        warnings.warn(
            f"sdpa_rocm: {layer.__name__} passes {unknown}, which have no meaning in transformers' "
            "attention functions and are not used",
            stacklevel=1,
        )
    return ""
