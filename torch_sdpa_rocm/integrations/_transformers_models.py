"""Registers the implementation, and prepares each model that is built or switched to it."""

import functools
import inspect
import re
import warnings
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ._transformers_attention import NAME, TOWERS, attend
from ._transformers_batching import allow_continuous_batching
from ._transformers_documents import MARKS, marks_of
from ._transformers_masks import TAKE_BOOLEAN_MASKS, make_mask
from ._transformers_own_layers import (
    adopt_layers,
    can_be_served,
    has_eager_layers,
    layers_of,
    layers_that_call,
    names_in_forward,
    offer_layers,
)
from ._transformers_patterns import label_mask_functions
from ._transformers_weights import allow_in_configurations, hand_down_request


def _note_towers(config: Any) -> None:
    for name in config.sub_configs:
        part = getattr(config, name, None)
        family = getattr(part, "model_type", "")
        # A language model stays one, though some larger model may use it for sound.
        is_encoder = family and family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if re.search("vision|audio", name) and is_encoder:
            TOWERS.add(type(part))


@functools.cache
def _hand_down_marks(kind: Any) -> None:
    """In those of transformers' own models that make masks, and pass unknown keywords on."""
    stock = kind.forward
    parameters = list(inspect.signature(stock).parameters.values())
    if not (
        kind.__module__.startswith("transformers.models.")
        and any(re.fullmatch(r"create_\w*mask", name) for name in names_in_forward(kind))
        and any(parameter.name == "position_ids" for parameter in parameters[2:])
        and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    ):
        return

    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # A copy, or a compiled graph would keep marks that no layer uses. A larger model's go.
        own = {name: argument for name, argument in keywords.items() if name != MARKS}
        marks = marks_of(arguments, own) if self.config._attn_implementation == NAME else None
        if marks is not None:
            own[MARKS] = marks
        return stock(self, *arguments, **own)

    kind.forward = forward


def _prepare(model: Any) -> None:
    for layer in layers_that_call("get_interface", model):
        is_stock = layer.__module__.startswith("transformers.models.")
        if is_stock and {"output_attentions", "kwargs"} <= {
            *inspect.signature(layer.forward).parameters
        }:
            hand_down_request(layer, NAME)
    for part in layers_of(model):
        if isinstance(part, PreTrainedModel):
            offer_layers(part)
            adopt_layers(part, NAME)
            _hand_down_marks(next(kind for kind in type(part).__mro__ if "forward" in vars(kind)))


def _choose(model: Any) -> str:
    name = type(model).__name__
    if can_be_served(model):
        if has_eager_layers(model):
            warnings.warn(
                f"sdpa_rocm: {name} was built with layers for eager attention, and keeps them; "
                f"load it with attn_implementation='{NAME}'",
                stacklevel=1,
            )
        if model._supports_sdpa:
            TAKE_BOOLEAN_MASKS.add(type(model.config))
        _prepare(model)
        return NAME
    if not model._supports_sdpa:
        raise ValueError(
            f"sdpa_rocm: {name} computes attention by itself, so it cannot use "
            f"attn_implementation='{NAME}'. If it is part of a larger model, give a dict with a "
            f"choice for each part, such as {{'text_config': '{NAME}'}}."
        )
    warnings.warn(
        f"sdpa_rocm: {name} is written for attn_implementation='sdpa' by name, and gets that, with "
        "dense masks. The layers of its own file run on sdpa_rocm's kernels; for any others, call "
        "torch_sdpa_rocm.integrations.pytorch.enable().",
        stacklevel=1,
    )
    adopt_layers(model, "sdpa")
    return "sdpa"


@functools.cache
def install() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    label_mask_functions()
    allow_in_configurations(NAME)
    allow_continuous_batching(NAME)
    stock_check, stock_end = (
        PreTrainedModel.get_correct_attn_implementation,
        PreTrainedModel.post_init,
    )

    # transformers takes any name with "sdpa" in it for PyTorch's. It would refuse the models with
    # a soft cap or sinks, and accept those that never call `attend`.
    @functools.wraps(stock_check)
    def check(model: Any, requested_attention: str | None, *rest: Any, **keywords: Any) -> str:
        _note_towers(model.config)
        if requested_attention == NAME:
            model._sdpa_rocm_choice = _choose(model)
            return model._sdpa_rocm_choice
        return stock_check(model, requested_attention, *rest, **keywords)

    # While a model is built, the check comes before its layers.
    @functools.wraps(stock_end)
    def post_init(model: Any) -> None:
        stock_end(model)
        if choice := vars(model).get("_sdpa_rocm_choice"):
            adopt_layers(model, choice)

    PreTrainedModel.get_correct_attn_implementation = check
    PreTrainedModel.post_init = post_init
