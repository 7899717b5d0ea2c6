"""One call against the oracle for each backend and family of kernels."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import use_backend
from .._explanations import record
from .._extension import native
from ..generator.installed_triton import has_triton, why_not_buildable
from ..generator.spec import KernelSpec
from ..kernels.registry import KINDS, MLA_DIMS, Kind
from ..ops import attention, paged_attention, varlen_attention, write_cache
from ._accuracy import fill_padding, gradient_inaccuracy, gradients_of, inaccuracy
from ._emulation import emulate
from ._trial_calls import SCORING_OPTIONS, TORCH_DTYPES

NAMES = ("query", "key", "value")
LENGTHS = (300, 77)
PAGE_SIZE = 16
CAUSAL: dict[str, Any] = {"is_causal": True, "alignment": "bottom_right"}


class Skipped(Exception):
    """The check does not apply here, for the reason given."""


def _arguments(
    queries: int = 300,
    keys: int = 300,
    dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    is_padded: bool = True,
    value_dim: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Grouped heads stored as BSHD, with NaN in the padding."""
    if is_padded:
        options["key_lengths"] = torch.tensor(LENGTHS).clamp(max=keys)
        options["query_lengths"] = options["key_lengths"].clamp(max=queries)
    query = torch.randn(2, queries, 4, dim, dtype=dtype).transpose(1, 2)
    key, value = (
        torch.randn(2, keys, 2, width, dtype=dtype).transpose(1, 2)
        for width in (dim, value_dim or dim)
    )
    fill_padding(query, key, value, options)
    return {"query": query, "key": key, "value": value, **options}


def _forward(attend: Callable[..., Any] = attention, **options: Any) -> str | None:
    arguments = _arguments(**options)
    return inaccuracy(attend(**arguments), **arguments)


def _backward(attend: Callable[..., Any] = attention, **options: Any) -> str | None:
    arguments = _arguments(**options)
    query = arguments["query"]
    shape = *query.shape[:3], arguments["value"].shape[3]
    grads = torch.randn(shape, dtype=query.dtype), torch.randn(shape[:3])
    wanted = [name for name in (*NAMES, "bias", "sinks") if name in arguments]
    return gradient_inaccuracy(gradients_of(attend, grads, wanted, **arguments), grads, **arguments)


def _both(attend: Callable[..., Any] = attention, **options: Any) -> str | None:
    return _forward(attend, **options) or _backward(attend, **options)


def _with_features() -> str | None:
    options: dict[str, Any] = {"bias": torch.randn(2, 1, 300, 300)}
    options |= {"key_starts": torch.tensor([0, 9]), "dropout_seed": torch.tensor([1])}
    options |= {"sinks": torch.randn(4), "alibi_slopes": torch.rand(4) / 8}
    return _both(dim=64, softcap=5.0, window_left=99, dropout_p=0.2, **options)


def _ordered() -> str | None:
    """Enough tiles for the sequences to be ranked, though few of their rows are live."""
    lengths = torch.tensor([20, 40, 0, 30, 10])
    query = torch.randn(5, 16, 1024, 64, dtype=torch.float16)
    key, value = torch.randn(2, 5, 1, 1024, 64, dtype=torch.float16)
    results = attention(query, key, value, lengths, query_lengths=lengths)
    output, logsumexp, *inputs = (tensor[:, :, :50] for tensor in (*results, query, key, value))
    return inaccuracy((output, logsumexp), *inputs, key_lengths=lengths, query_lengths=lengths)


def _huge_scores() -> str | None:
    """AITER's kernels and the one-pass ones cannot serve these, so those that follow them must."""
    arguments = _arguments(**_DENSE)
    query = arguments["query"].mul_(2.0**30)
    grads = torch.randn_like(query), None
    return inaccuracy(attention(**arguments), **arguments) or gradient_inaccuracy(
        gradients_of(attention, grads, NAMES, **arguments), grads, **arguments
    )


def _deterministic() -> str | None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    return _backward(**CAUSAL)


def _packed(
    query: Tensor, key: Tensor, value: Tensor, key_lengths: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    live = torch.arange(key.shape[2]) < key_lengths[:, None]
    offsets = torch.nn.functional.pad(key_lengths.cumsum(0), (1, 0))
    query, key, value = (tensor.transpose(1, 2)[live] for tensor in (query, key, value))
    longest = max(LENGTHS)
    results = varlen_attention(
        query, key, value, offsets, offsets, longest, longest, is_causal=True
    )
    return _unpacked(*results, live)


def _unpacked(output: Tensor, logsumexp: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    padded = output.new_zeros((*live.shape, *output.shape[1:])).index_put([live], output)
    sums = logsumexp.new_full(padded.shape[:3], -torch.inf).index_put([live], logsumexp.T)
    return padded.transpose(1, 2), sums.transpose(1, 2)


def _paged(dtype: torch.dtype) -> str | None:
    arguments = _arguments(queries=2, keys=320, **CAUSAL)
    order = torch.randperm(2 * 320 // PAGE_SIZE)
    caches = []
    for name in ("key", "value"):
        arguments[name] = arguments[name].to(dtype).bfloat16()
        pages = arguments[name].unflatten(2, (-1, PAGE_SIZE)).transpose(1, 2).flatten(0, 1)
        caches.append(pages[order].to(dtype))
    table = order.argsort().view(2, -1)
    results = paged_attention(
        arguments["query"], caches[0], caches[1], table, arguments["key_lengths"]
    )
    return inaccuracy(results, **arguments)


def _served(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_lengths: Tensor,
    query_lengths: Tensor,
    is_latent: bool,
) -> tuple[Tensor, Tensor]:
    """As a server does it: the keys go to shuffled pages, and the queries are packed."""
    batch, heads, length, _ = key.shape
    table = torch.randperm(batch * length // PAGE_SIZE).view(batch, -1)
    slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
    keys, values = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (key, value))
    key_cache, value_cache = (
        rows.new_full((table.numel(), heads, PAGE_SIZE, rows.shape[2]), torch.nan)
        for rows in (keys, values)
    )
    if is_latent:
        value_cache = key_cache[..., : value.shape[3]]
        write_cache(keys, None, key_cache, None, slots)
    else:
        write_cache(keys, values, key_cache, value_cache, slots)
    live = torch.arange(query.shape[2]) < query_lengths[:, None]
    results = paged_attention(
        query.transpose(1, 2)[live],
        key_cache,
        value_cache,
        table,
        key_lengths,
        cu_seqlens_q=torch.nn.functional.pad(query_lengths.cumsum(0), (1, 0)),
        max_seqlen_q=query.shape[2],
    )
    return _unpacked(*results, live)


def _step(queries: int, dims: tuple[int, int] = (128, 128), keys: int = 320) -> str | None:
    """A sequence with this many rows, and a single token."""
    arguments = _arguments(queries, keys, dims[0], value_dim=dims[1])
    arguments["query_lengths"][1] = 1
    if dims == MLA_DIMS:
        arguments["value"] = arguments["key"][..., : dims[1]]
    return inaccuracy(_served(**arguments, is_latent=dims == MLA_DIMS), **arguments, **CAUSAL)


def _replayed() -> str | None:
    arguments = _arguments(queries=1)
    if not arguments["query"].is_cuda:
        raise Skipped("the emulator has no graphs")
    attention(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = attention(**arguments)
    arguments["key_lengths"] -= 40
    graph.replay()
    return inaccuracy(results, **arguments)


class Check(NamedTuple):
    backend: str
    run: Callable[[], str | None]  # gives what went wrong, if anything
    needs_asm_backward: bool = False
    kind: Kind | None = None  # the tuned one that must run


def _tuned_check(kind: Kind) -> Check:
    assert kind.tuned
    dims, dtype = kind.tuned.head_dims, TORCH_DTYPES[kind.tuned.dtypes[0]]
    dim, value_dim = next((usual for usual in [(64, 64), (192, 128)] if usual in dims), dims[0])
    if kind.splittings:
        keys = kind.tuned.fewest_keys or 320
        return Check("generated", partial(_step, 2, (dim, value_dim), keys), kind=kind)
    keys = kind.tuned.most_keys or (300 if kind.tuned.most_visible else 600)
    run = _backward if kind.is_backward else _forward
    options: dict[str, Any] = {"dim": dim, "value_dim": value_dim, "dtype": dtype, "keys": keys}
    options |= SCORING_OPTIONS[kind.tuned.scorings[0]]
    return Check("generated", partial(run, **options), kind=kind)


_DENSE: dict[str, Any] = {"queries": 256, "keys": 256, "is_padded": False}
CHECKS = {
    "reference": Check("reference", partial(_both, **CAUSAL)),
    "forward, bf16": Check("generated", partial(_forward, **CAUSAL)),
    "forward, fp16": Check("generated", partial(_forward, queries=60, dim=64, dtype=torch.float16)),
    "forward, fp32": Check("generated", partial(_forward, dim=32, dtype=torch.float32)),
    "longest first": Check("generated", _ordered),
    "backward": Check("generated", partial(_backward, **CAUSAL)),
    "backward, deterministic": Check("generated", _deterministic),
    "backward, huge scores": Check("generated", _huge_scores),
    "all that acts on the scores": Check("generated", _with_features),
    "packed": Check("generated", partial(_both, _packed, dim=64, **CAUSAL)),
    "decode": Check("generated", partial(_forward, queries=1)),
    "decode, 16 rows": Check("generated", partial(_forward, queries=16, **CAUSAL)),
    "paged, bf16": Check("generated", partial(_paged, torch.bfloat16)),
    "paged, e4m3fn": Check("generated", partial(_paged, torch.float8_e4m3fn)),
    "paged, e4m3fnuz": Check("generated", partial(_paged, torch.float8_e4m3fnuz)),
    "a server's step": Check("generated", partial(_step, 200)),
    "graph replay": Check("generated", _replayed),
    **{
        f"tuned, {name}": _tuned_check(kind)
        for name, kind in KINDS.items()
        if kind.tuned and kind.tuned.chips
    },
    "asm forward, dense": Check("asm", partial(_forward, **_DENSE)),
    "asm forward, dense causal": Check("asm", partial(_forward, **_DENSE, **CAUSAL)),
    "asm forward, padded": Check("asm", _forward),
    "asm forward, packed causal": Check("asm", partial(_forward, _packed, **CAUSAL)),
    "asm backward, dense": Check("asm", partial(_backward, **_DENSE), True),
    "asm backward, padded causal": Check("asm", partial(_backward, **CAUSAL), True),
    "asm backward, huge scores": Check("asm", _huge_scores, True),
}


def run_check(name: str, device: str, emulated: str | None) -> tuple[str | None, list[str]]:
    """Gives what went wrong, and the kernels that ran. For a fresh process."""
    check = CHECKS[name]
    if check.kind and check.kind.tuned:
        chips = check.kind.tuned.chips
        if (emulated or native.open_gpu(torch.device(device).index).architecture) not in chips:
            raise Skipped(f"it is for {', '.join(chips)}")
        if has_triton() and (
            reason := why_not_buildable(KernelSpec("", 0, 0, kind=check.kind.name))
        ):
            raise Skipped(reason)
    torch.manual_seed(0)
    place = emulate(emulated) if emulated else torch.cuda.device(device)
    with contextlib.ExitStack() as stack:
        for context in (place, torch.device(device), use_backend(check.backend)):
            stack.enter_context(context)
        passes = stack.enter_context(record())
        try:
            failure = check.run()
        except RuntimeError as error:
            _, is_refusal, reason = str(error).partition(
                "'asm' was forced but cannot serve this call: "
            )
            if is_refusal:
                raise Skipped(reason.partition("\n")[0]) from None
            raise
    if check.needs_asm_backward and not failure and passes[-1].tier != "asm":
        raise Skipped(passes[-1].declined["asm"])
    kernels = list(dict.fromkeys(kernel for run in passes for kernel in run.kernels))
    if check.kind and not any(kernel.startswith(f"{check.kind.name}_") for kernel in kernels):
        failure = failure or f"it did not run: {passes[-1].declined.get('tuned', 'another did')}"
    return failure, kernels
