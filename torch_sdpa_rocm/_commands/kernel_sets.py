"""The kernels that a set of options stands for, found by asking the selector about such calls."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from .._backends import use_backend
from .._explanations import specs_of_every_choice
from .._extension import native
from ..generator.spec import BIAS_LAYOUTS, KernelSpec
from ..kernels.aiter_families import ASM_KERNELS
from ..kernels.chips import find_chip
from ..testing._trial_calls import Size, trial_arguments

# Few enough that the calls below split their keys and the ragged one ranks its sequences, and
# enough that a step takes `decode_few_heads`.
COMPUTE_UNITS = 16
LONG = Size(1, 1024, 1024, 2)
DECODING = Size(1, 1, 1024, 2), Size(1, 16, 1024, 2), Size(1, 16, 1024, 4)  # one for each tile
# With few keys, and a few more, the tuned kernels for AMD have other tiles.
PREFILL = LONG, Size(1, 1024, 256, 2), Size(1, 1024, 128, 2)
WANTED = ((True, True, True), (False, True, False), (False, False, True))  # dQ, dK, dV


def _variants(options: argparse.Namespace) -> Iterator[KernelSpec]:
    for dtype, dims, scoring, bias in itertools.product(
        options.dtype or ["bf16", "fp16"],
        options.head_dim or [(64, 64), (128, 128)],
        options.scoring or ["folded"],
        options.bias or ["none"],
    ):
        plain = KernelSpec(dtype, dims[0], dims[1], scoring)
        for dropout, alibi in itertools.product({False, options.dropout}, {False, options.alibi}):
            spec = replace(
                plain, dropout=dropout, alibi=alibi, bias_dtype=bias.replace("query", dtype)
            )
            if bias == "none":
                yield from (replace(spec, packed=packed) for packed in {False, options.varlen})
            else:
                yield from (replace(spec, bias_layout=layout) for layout in BIAS_LAYOUTS)
        for cache, is_small in itertools.product(options.paged or [], {False, options.small_pages}):
            if bias == "none":
                paged = replace(plain, pages=cache.replace("query", dtype), small_pages=is_small)
                for alibi, packed in itertools.product({False, options.alibi}, (False, True)):
                    yield replace(paged, alibi=alibi, packed=packed)


def _for_variant(spec: KernelSpec, options: argparse.Namespace) -> Iterator[KernelSpec]:
    for size in (*PREFILL, *DECODING):
        operator, arguments = trial_arguments(spec, size, torch.empty)
        yield from specs_of_every_choice(operator, **arguments)
    if spec.pages != "none":
        yield from spec.writers
    gradients = WANTED * (options.backward and spec.pages == "none")
    for size, wanted, has_sinks in itertools.product(PREFILL, gradients, {False, options.sinks}):
        operator, arguments = trial_arguments(spec, size, torch.empty)
        if has_sinks:
            arguments["sinks"] = torch.empty(size.heads_per_key_head)
        for name, is_wanted in zip(("query", "key", "value"), wanted, strict=True):
            arguments[name].requires_grad_(is_wanted)
        others = all(wanted) and spec.adds_bias, all(wanted) and has_sinks
        yield from specs_of_every_choice(operator, **arguments, wanted=[*wanted, *others])


def _small_kernels(architecture: str) -> Iterator[KernelSpec]:
    """Those around each of AITER's forward kernels, and the one that ranks a ragged batch."""
    for kernel in ASM_KERNELS:
        if kernel.architecture == architecture and not kernel.is_backward:
            spec = KernelSpec(kernel.dtype, kernel.head_dim, kernel.value_dim)
            operator, arguments = trial_arguments(replace(spec, packed=kernel.is_grouped), LONG)
            if "packed" in kernel.traits:  # It takes no strides, and one tensor as both offsets.
                arguments |= {
                    name: arguments[name].contiguous() for name in ("query", "key", "value")
                }
                arguments["cu_seqlens_k"] = arguments["cu_seqlens_q"]
            with use_backend("asm"):
                yield from specs_of_every_choice(operator, **arguments)
    query, lengths = torch.empty(2, 4, LONG.keys, 8), torch.tensor([1, 2])
    ragged = specs_of_every_choice("attention", query, query, query, lengths)
    yield from (spec for spec in ragged if spec.head_dim == 0)


def specs_for(architecture: str, options: argparse.Namespace) -> list[KernelSpec]:
    gpu = native.absent_gpu(architecture, find_chip(architecture).is_amd, COMPUTE_UNITS)
    outer = native.exchange_stand_in(gpu, 0)
    try:
        specs = [spec for each in _variants(options) for spec in _for_variant(each, options)]
        return list(dict.fromkeys([*specs, *_small_kernels(architecture)]))
    finally:
        native.exchange_stand_in(*outer)
