"""A sink is one more logit in each of a head's rows, with no value."""

import triton
import triton.language as tl

from ..arguments import Sinks


@triton.jit
def has_sinks(sinks: Sinks) -> tl.tensor:
    return sinks.data.to(tl.int64) != 0


@triton.jit
def sink_of_head(sinks: Sinks, head: tl.tensor) -> tl.tensor:
    """-inf if there are none."""
    is_fp32, place = sinks.is_fp32 != 0, head * sinks.stride
    floats = sinks.data.to(tl.pointer_type(tl.float32))
    wide = tl.load(floats + place, is_fp32, float("-inf"))
    is_narrow = has_sinks(sinks) & ~is_fp32
    return tl.where(is_narrow, tl.load(sinks.data + place, is_narrow, 0.0).to(tl.float32), wide)


@triton.jit
def rows_with_keys(logsumexps: tl.tensor, sink: tl.tensor, largest_outputs: tl.tensor) -> tl.tensor:
    """Backward's way to tell, since a row without any has its sink as the logsumexp."""
    return (logsumexps != float("-inf")) & ((logsumexps != sink) | (largest_outputs != 0.0))
