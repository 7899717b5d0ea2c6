"""`output_attentions=True`. The kernels never form the weights, so plain PyTorch does."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils.output_capturing import _active_collector

from ._transformers_mask_tensor import kept_by


def wants_weights(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """Most models hand the keyword down. The others only collect what their layers return."""
    if keywords.get("output_attentions") is not None:
        return bool(keywords["output_attentions"])
    if getattr(getattr(module, "config", None), "output_attentions", False):
        return True
    is_compiling = torch.compiler.is_dynamo_compiling()  # Dynamo cannot read a context variable.
    collected = _active_collector.global_var if is_compiling else _active_collector.get()
    return collected is not None and any(name.endswith("attentions") for name in collected)


def attention_with_weights(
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
    if sinks is not None:
        sinks = sinks if sinks.dim() == 4 else sinks.reshape(-1, 1, 1)
        scores = torch.cat([scores, sinks.to(wide).expand(*scores.shape[:3], 1)], -1)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    weights = torch.nn.functional.dropout(weights[..., : key.shape[2]].to(value.dtype), dropout_p)
    return weights @ value.repeat_interleave(group, 1), weights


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

    PreTrainedConfig.output_attentions = stock.setter(assign)  # type: ignore[method-assign]
    PreTrainedConfig.validate_output_attentions = validate_output_attentions  # type: ignore[assignment]
    kinds: list[type] = [PreTrainedConfig]
    for kind in kinds:  # Those that exist have listed their checks already.
        kinds.extend(kind.__subclasses__())
        checks = vars(kind).get("__class_validators__", [])
        checks[:] = [validate_output_attentions if c is stock_check else c for c in checks]
