"""Finds the frame that Dynamo is tracing, without importing it."""

import sys
from typing import Any


def current_translator() -> Any:
    """None outside a trace."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(dynamo.tls, "current_tx", None) if dynamo else None
