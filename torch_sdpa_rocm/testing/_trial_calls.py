"""Makes a call that runs a given kernel, to time it on the cycle model or on a GPU."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import use_backend
from .._extension import native
from ..generator.kernel import Kernel
from ..generator.spec import PAGE_RUN, TUNED_KINDS, KernelSpec
from ..generator.store import kernel_for_dispatcher
from ..ops import attention, paged_attention, varlen_attention

TORCH_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "bool": torch.bool,
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
}
SCORING_OPTIONS = {"folded": {}, "scaled": {"scale": -0.1}, "softcap": {"softcap": 30.0}}
# The gradients to ask for, so that each backward kernel runs.
WANTED = {
    "backward_query": ["query"],
    "backward_deltas": ["key"],
    "backward_keys": ["key", "value"],
    "backward_key": ["key"],
    "backward_value": ["value"],
    "backward_bias": ["bias"],
}
KINDS_WITH_TRIALS = ("forward", "forward_pingpong", "decode", *WANTED)


class Size(NamedTuple):
    key_heads: int
    queries: int  # A decode kernel gets one, in as many heads as its tile has rows.
    keys: int


@contextlib.contextmanager
def serving(kernel: Kernel) -> Iterator[None]:
    """Has the dispatcher run this kernel in the place of its namesake, and of any faster one."""

    def source(architecture: str, spec_json: str) -> Kernel | None:
        spec = KernelSpec(**json.loads(spec_json))
        if spec.name == kernel.name:
            return kernel
        return None if spec.kind in TUNED_KINDS else kernel_for_dispatcher(architecture, spec_json)

    native.clear_plans()
    native.set_kernel_source(source)
    try:
        with use_backend("generated"):
            yield
    finally:
        native.set_kernel_source(kernel_for_dispatcher)
        native.clear_plans()


def _bias(spec: KernelSpec, queries: int, keys: int) -> Tensor:
    rows = 1 if spec.bias_layout == "keys" else queries
    is_strided = spec.bias_layout == "strided"
    return torch.randn(rows, keys + is_strided).to(TORCH_DTYPES[spec.bias_dtype])[:, :keys]


def _packed(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    lengths = query.shape[2], key.shape[2]
    rows, keys = (torch.tensor([0, length], device=query.device) for length in lengths)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return varlen_attention(query, key, value, rows, keys, *lengths, **options)


def _paged(spec: KernelSpec, query: Tensor, key: Tensor, value: Tensor) -> Callable[..., Any]:
    page_size = PAGE_RUN // 2 if spec.small_pages else PAGE_RUN
    keys, values = (
        tensor[0].unflatten(1, (-1, page_size)).transpose(0, 1).to(TORCH_DTYPES[spec.pages])
        for tensor in (key, value)
    )
    table, lengths = torch.arange(len(keys))[None], torch.tensor([key.shape[2]])
    return partial(paged_attention, query, keys, values, table, lengths)


def trial_call(spec: KernelSpec, size: Size) -> Callable[[], Sequence[Tensor]]:
    """A dense call on the default device. For a backward kernel, the forward pass runs now."""
    torch.manual_seed(0)
    heads, queries = (spec.rows * size.key_heads, 1) if spec.rows else size[:2]
    random = partial(torch.randn, dtype=TORCH_DTYPES[spec.dtype])
    tensors = {
        "query": random(1, heads, queries, spec.head_dim),
        "key": random(1, size.key_heads, size.keys, spec.head_dim),
        "value": random(1, size.key_heads, size.keys, spec.value_dim),
    }
    if spec.bias_dtype != "none":
        tensors["bias"] = _bias(spec, queries, size.keys)
    options: dict[str, Any] = dict(SCORING_OPTIONS[spec.scoring])
    if spec.dropout:
        options |= {"dropout_p": 0.1, "dropout_seed": torch.tensor([0])}
    if spec.pages != "none":
        return partial(_paged(spec, **tensors), **options)

    attend: Callable[..., Any] = _packed if spec.packed else attention
    if spec.kind not in WANTED:
        return partial(attend, **tensors, **options)
    leaves = [tensors[name].requires_grad_() for name in WANTED[spec.kind]]
    output, _ = attend(**tensors, **options)
    return partial(torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True)
