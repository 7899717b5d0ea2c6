"""Attention for AMD Instinct GPUs that takes per-sequence lengths and skips the padding.

Importing the package registers `torch.ops.sdpa_rocm`. It starts no GPU runtime.
"""

from . import flash_attn, integrations, reference, testing
from ._backends import use_backend
from ._explanations import explain, record
from ._merging import apply_sinks, merge_attention
from .ops import (
    attention,
    paged_attention,
    scaled_dot_product_attention,
    varlen_attention,
    write_cache,
)

__version__ = "0.1.0"
__all__ = [
    "apply_sinks",
    "attention",
    "explain",
    "flash_attn",
    "integrations",
    "merge_attention",
    "paged_attention",
    "record",
    "reference",
    "scaled_dot_product_attention",
    "testing",
    "use_backend",
    "varlen_attention",
    "write_cache",
]
