"""What both of vLLM's backends tell its selector, and how they see an fp8 cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from ..generator.spec import LARGEST_HEAD_DIM

FP8 = ("fp8", "fp8_e4m3")


def as_stored(cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """An fp8 cache arrives as bytes, which all of vLLM takes to be in the chip's own format."""
    return cache.view(current_platform.fp8_dtype()) if kv_cache_dtype in FP8 else cache


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works, but vLLM chooses from these, and others keep a call off tuned kernels.
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= LARGEST_HEAD_DIM
