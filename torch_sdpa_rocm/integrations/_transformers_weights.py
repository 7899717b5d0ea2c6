"""`output_attentions=True`. The kernels never form the weights, so plain PyTorch does."""

import functools
import inspect
import sys
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils.output_capturing import _active_collector

from ._transformers_keywords import WEIGHTS
from ._transformers_mask_tensor import kept_by

LOGGED_PASSES = 256
# Checkpointing repeats a layer's pass when nothing collects. So each pass in training logs the
# number of autograd's next node, and whether it was collected.
_passes: weakref.WeakKeyDictionary[Any, deque[tuple[int, bool]]] = weakref.WeakKeyDictionary()


def _are_collected(collected: dict[str, Any] | None) -> bool:
    return collected is not None and any(name.endswith("attentions") for name in collected)


def _was_collected(module: torch.nn.Module, node: Any) -> bool:
    """A reentrant checkpoint's node is made before its pass. Any other that repeats one, after."""
    number, passes = node._sequence_nr(), list(_passes.get(module, ()))
    if "Checkpoint" in node.name():
        return next((was for start, was in passes if start > number), False)
    return next((was for start, was in reversed(passes) if start <= number), False)


def wants_weights(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """Most models hand the keyword down. The others only collect what their layers return."""
    asked = keywords.get(WEIGHTS, keywords.get("output_attentions"))
    if asked is not None:
        return bool(asked)
    if getattr(getattr(module, "config", None), "output_attentions", False):
        return True
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot read a context variable.
        return _are_collected(_active_collector.global_var)
    if (node := torch._C._current_autograd_node()) is not None:
        return _was_collected(module, node)
    is_collected = _are_collected(_active_collector.get())
    if module.training or torch.is_grad_enabled():
        passes = _passes.setdefault(module, deque(maxlen=LOGGED_PASSES))
        passes.append((torch.autograd._get_sequence_nr(), is_collected))
    return is_collected


@functools.cache
def hand_down_request(layer: Any, implementation: str) -> None:
    """In a class of layers that takes `output_attentions` by name, and so keeps it to itself."""
    stock = layer.forward

    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("output_attentions") and self.config._attn_implementation == implementation:
            return stock(self, *arguments, **keywords, **{WEIGHTS: True})
        return stock(self, *arguments, **keywords)

    layer.forward = forward


@torch.compiler.assume_constant_result
def _scales_output_by_sinks(layer: type) -> bool:
    """Then its eager attention leaves them out of the weights, as Granite's does."""
    eager = getattr(sys.modules.get(layer.__module__), "eager_attention_forward", None)
    return inspect.isfunction(eager) and "logsumexp" in eager.__code__.co_names


def attention_with_weights(
    layer: type,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """The output is made from the weights, so they hold its dropout and receive its gradient."""
    group, wide = query.shape[1] // key.shape[1], torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(wide) @ key.to(wide).repeat_interleave(group, 1).mT).to(wide)
    scores = scores * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = (
            torch.where(bias, scores, -torch.inf) if bias.dtype == torch.bool else scores + bias
        )
    scores = torch.where(kept_by(options, scores.shape, query), scores, -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights, share = scores.softmax(-1).masked_fill(is_empty, 0), None
    if sinks is not None:
        sinks = sinks if sinks.dim() == 4 else sinks.reshape(-1, 1, 1)
        share = (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        if not _scales_output_by_sinks(layer):
            weights, share = weights * share, None
    weights = torch.nn.functional.dropout(weights.to(value.dtype), dropout_p)
    output = weights @ value.repeat_interleave(group, 1)
    return output if share is None else (output * share).to(output.dtype), weights


def allow_in_configurations(implementation: str) -> None:
    """They refuse `output_attentions` but for eager attention, when it is set and when saved."""
    stock: Any = PreTrainedConfig.output_attentions
    stock_check = PreTrainedConfig.validate_output_attentions

    def assign(config: Any, value: bool) -> None:
        if config._attn_implementation == implementation:
            config._output_attentions = value
        else:
            stock.fset(config, value)

    def validate_output_attentions(config: Any) -> None:
        if config._attn_implementation != implementation:
            stock_check(config)

    PreTrainedConfig.output_attentions = stock.setter(assign)
    PreTrainedConfig.validate_output_attentions = validate_output_attentions
    kinds: list[type] = [PreTrainedConfig]
    for kind in kinds:  # Those that exist have listed their checks already.
        kinds.extend(kind.__subclasses__())
        checks = vars(kind).get("__class_validators__", [])
        checks[:] = [validate_output_attentions if c is stock_check else c for c in checks]
