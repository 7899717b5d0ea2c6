"""MLA's prefill in vLLM, which expands the latent keys into heads and merges the results."""

from typing import Any, ClassVar

from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from ..ops import varlen_attention
from ._vllm_support import PagedBackend


class SdpaRocmPrefillBackend(MLAPrefillBackend):
    """It claims neither `supports_out` nor `supports_quant_output`, so is given neither."""

    supported_dtypes: ClassVar = PagedBackend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return "SDPA_ROCM"

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        _refuse_buffers(out, output_scale)
        step = self._prefill_metadata
        offsets, longest = step.query_start_loc, step.max_query_len
        results = varlen_attention(
            q, k, v, offsets, offsets, longest, longest, is_causal=True, scale=self.scale
        )
        return results if return_softmax_lse else results[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        _refuse_buffers(out)
        sequences = chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len
        return varlen_attention(q, k, v, *sequences, scale=self.scale)


def _refuse_buffers(*buffers: Tensor | None) -> None:
    if any(buffer is not None for buffer in buffers):
        raise NotImplementedError("sdpa_rocm: MLA's prefill takes no `out` and no `output_scale`")
