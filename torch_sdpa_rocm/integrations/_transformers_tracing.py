"""Whether the host may look at a tensor's values: now, when a compiled graph runs, or never."""

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def is_recorded() -> bool:
    """By a tracer that would take one batch's padding for every batch's, or knows no subclasses."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.jit.is_tracing() or get_proxy_mode() is not None or active_fake_mode() is not None


def is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_recorded() or tensor.is_meta:
        return False
    return not is_captured(tensor)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside Dynamo, which in PyTorch 2.11 says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def can_defer() -> bool:
    """An exported program must run without this integration."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()
