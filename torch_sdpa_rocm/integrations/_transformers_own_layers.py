"""Models whose layers compute attention without transformers' attention functions."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..ops import scaled_dot_product_attention
from ._transformers_attention import NAME

_STOCK = torch._C._nn.scaled_dot_product_attention
_ASKS_FOR_SDPA = re.compile(r"_attn_implementation (==|!=|in|not in) .*[\"']sdpa[\"']")


class _Rerouting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (scaled_dot_product_attention if func is _STOCK else func)(*args, **kwargs or {})


def _files_of(kind: type) -> list[ModuleType]:
    models = kind.__mro__[: kind.__mro__.index(PreTrainedModel)]
    bases = [base for base in models if issubclass(base, PreTrainedModel)]
    return [sys.modules[base.__module__] for base in bases if base.__module__ in sys.modules]


def _tables_of(kind: type) -> list[dict[str, type]]:
    """From an implementation's name to the class of the attention layers."""
    found = (item for file in _files_of(kind) for item in vars(file).items())
    return [table for name, table in found if name.endswith("ATTENTION_CLASSES")]


@functools.cache
def _source_of(file: ModuleType) -> str:
    try:
        return inspect.getsource(file)
    except (OSError, TypeError):  # as in a notebook
        return ""


def names_in_forward(layer: Any) -> set[str]:
    """The globals and attributes that it reads, in its lambdas too."""
    parts = [getattr(inspect.unwrap(layer.forward), "__code__", None)]
    names: set[str] = set()
    for part in parts:
        if inspect.iscode(part):
            names.update(part.co_names)
            parts.extend(part.co_consts)
    return names


@functools.cache
def _layers_in(file: ModuleType, called: str) -> list[Any]:
    classes = [layer for layer in vars(file).values() if inspect.isclass(layer)]
    layers = [layer for layer in classes if issubclass(layer, torch.nn.Module)]
    own = [layer for layer in layers if layer.__module__ == file.__name__]
    return [layer for layer in own if called in names_in_forward(layer)]


def layers_that_call(name: str, model: Any) -> list[Any]:
    """The classes in the model's files whose `forward` does."""
    return [layer for file in _files_of(type(model)) for layer in _layers_in(file, name)]


def can_be_served(model: Any) -> bool:
    """Whether all that the model would give to "sdpa" reaches us under our own name."""
    kind = type(model)
    source = "".join(_source_of(file) for file in _files_of(kind))
    tables, asks_for_sdpa = _tables_of(kind), _ASKS_FOR_SDPA.search(source)
    if not tables and model._can_set_attn_implementation():
        # Under any other name, layers that select blocks of keys leave out their mask.
        is_sparse = asks_for_sdpa and "block_indices=" in source
        return (model._supports_sdpa or model._supports_attention_backend) and not is_sparse
    callers = layers_that_call(_STOCK.__name__, model)
    has_layers = bool(callers) and all(table.get("sdpa") in callers for table in tables)
    return model._supports_sdpa and has_layers and not asks_for_sdpa


def has_eager_layers(model: Any) -> bool:
    """Their class was chosen when the model was built."""
    eager = [table.get("eager") for table in _tables_of(type(model))]
    return any(type(layer) in eager for layer in layers_of(model))


def layers_of(model: Any) -> Iterator[torch.nn.Module]:
    """The model, and the parts of it that its configuration governs."""
    layers = [model]
    for layer in layers:
        yield layer
        for part in layer.children():
            if not isinstance(part, PreTrainedModel) or part.config is model.config:
                layers.append(part)


@functools.cache
def _reroute(layer: Any) -> None:
    stock = layer.forward

    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        config, name = getattr(self, "_sdpa_rocm_route", (None, None))
        if config is None or config._attn_implementation != name:
            return stock(self, *arguments, **keywords)
        with _Rerouting():
            return stock(self, *arguments, **keywords)

    layer.forward = forward


def offer_layers(model: Any) -> None:
    """A model that picks its layers by the implementation's name is to take those for "sdpa"."""
    for table in _tables_of(type(model)):
        if "sdpa" in table:
            table.setdefault(NAME, table["sdpa"])


def adopt_layers(model: Any, name: str) -> None:
    """Sends their calls of PyTorch's function to us, while the model's implementation is `name`."""
    callers = layers_that_call(_STOCK.__name__, model)
    if name == "sdpa":
        callers += layers_that_call("get_interface", model)
    for layer in layers_of(model) if callers else ():
        kind: Any = type(layer)
        if kind in callers:
            _reroute(kind)
            layer._sdpa_rocm_route = model.config, name  # type: ignore[assignment]
