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
from ..generator.spec import PAGE_RUN, KernelSpec
from ..generator.store import kernel_for_dispatcher
from ..kernels.registry import KINDS, MLA_DIMS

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
    "bwd_dq": ["query"],
    "bwd_delta": ["key"],
    "bwd_dkdv": ["key", "value"],
    "bwd_dk": ["key"],
    "bwd_dv": ["value"],
    "bwd_dbias": ["bias"],
}


class Size(NamedTuple):
    key_heads: int
    queries: int  # A decode kernel gets one, in as many heads as its tile has rows.
    keys: int
    heads_per_key_head: int = 1


def has_trial(spec: KernelSpec) -> bool:
    return spec.is_tuned or spec.kind in ("fwd", "decode", *WANTED)


def _run_together(kind: str, name: str) -> bool:
    """Whether a pass takes both that kind and the kernel so named."""
    passes = ((each.name, *each.tuned.after) for each in KINDS.values() if each.tuned)
    return any(
        kind in kinds and any(name.startswith(f"{other}_") for other in kinds if other != kind)
        for kinds in passes
    )


@contextlib.contextmanager
def serving(kernel: Kernel) -> Iterator[None]:
    """Has the dispatcher run this kernel in the place of its namesake, and of any faster one."""

    def source(architecture: str, spec_json: str) -> Kernel | str:
        spec = KernelSpec(**json.loads(spec_json))
        if spec.name == kernel.name:
            return kernel
        if spec.is_tuned and not _run_together(spec.kind, kernel.name):
            return "another kernel is on trial"
        return kernel_for_dispatcher(architecture, spec_json)

    native.clear_plans()
    native.set_kernel_source(source)
    try:
        with use_backend("generated"):
            yield
    finally:
        native.set_kernel_source(kernel_for_dispatcher)
        native.clear_plans()


def trial_arguments(
    spec: KernelSpec, size: Size, make: Callable[..., Tensor] = torch.randn
) -> tuple[str, dict[str, Any]]:
    """The operator and the arguments of a dense call, on the default device."""
    heads = size.key_heads * (spec.rows or size.heads_per_key_head)
    queries, keys = 1 if spec.rows else size.queries, size.keys
    dtype = TORCH_DTYPES[spec.dtype]
    tensors = {
        "query": make(1, heads, queries, spec.head_dim, dtype=dtype),
        "key": make(1, size.key_heads, keys, spec.head_dim, dtype=dtype),
        "value": make(1, size.key_heads, keys, spec.value_dim, dtype=dtype),
    }
    options: dict[str, Any] = dict(SCORING_OPTIONS[spec.scoring])
    if spec.bias_dtype != "none":
        rows = 1 if spec.bias_layout == "keys" else queries
        bias = make(rows, keys + (spec.bias_layout == "strided"))
        options["bias"] = bias.to(TORCH_DTYPES[spec.bias_dtype])[:, :keys]
    if spec.dropout:
        options |= {"dropout_p": 0.1, "dropout_seed": torch.tensor([0])}
    if spec.alibi:
        options["alibi_slopes"] = torch.full([heads], 0.01)
        if spec.pages == "none" and not spec.packed:
            options["alignment"] = "top_left"
    if spec.packed and spec.pages == "none":
        for side, length in (("q", queries), ("k", keys)):
            options[f"cu_seqlens_{side}"] = torch.tensor([0, length])
            options[f"max_seqlen_{side}"] = length
        tokens = {name: tensor[0].transpose(0, 1) for name, tensor in tensors.items()}
        return "varlen_attention", tokens | options
    if spec.pages == "none":
        return "attention", tensors | options
    page_size = PAGE_RUN // 2 if spec.small_pages else PAGE_RUN
    for name in ("key", "value"):
        pages = tensors.pop(name)[0].unflatten(1, (-1, page_size)).transpose(0, 1)
        tensors[f"{name}_cache"] = pages.to(TORCH_DTYPES[spec.pages])
    if (spec.head_dim, spec.value_dim) == MLA_DIMS:
        tensors["value_cache"] = tensors["key_cache"][..., : spec.value_dim]
    if spec.packed:
        tensors["query"] = tensors["query"][0].transpose(0, 1)
        options |= {"cu_seqlens_q": torch.tensor([0, queries, queries]), "max_seqlen_q": queries}
    # A step gets an idle second sequence, since a lone one would run as padded queries do.
    lengths = torch.tensor([keys, 0] if spec.packed else [keys])
    options["block_table"] = torch.arange(keys // page_size).expand(len(lengths), -1)
    return "paged_attention", tensors | options | {"key_lengths": lengths}


def trial_call(spec: KernelSpec, size: Size) -> Callable[[], Sequence[Tensor]]:
    """For a backward kernel, the forward pass runs now."""
    torch.manual_seed(0)
    operator, arguments = trial_arguments(spec, size)
    attend = partial(getattr(torch.ops.sdpa_rocm, operator), **arguments)
    if not KINDS[spec.kind].is_backward:
        return attend
    wanted = WANTED.get(spec.kind, ["query", "key", "value"])
    leaves = [arguments[name].requires_grad_() for name in wanted]
    output, _ = attend()
    return partial(torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True)
