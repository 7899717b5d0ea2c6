"""vLLM's backend for MLA. Decoding reads the latent cache in place, as both keys and values."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from ..ops import paged_attention, write_cache
from ._vllm_support import FP8, PagedBackend, as_stored


@dataclasses.dataclass
class SdpaRocmDecodeMetadata(MLACommonDecodeMetadata):
    block_table: Tensor
    seq_lens: Tensor
    dcp_tot_seq_lens: Tensor | None
    query_start_loc: Tensor
    max_query_len: int


class SdpaRocmMLAMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    query_len_support = QueryLenSupport.VARLEN
    # So few rows do not repay expanding all of a sequence's keys into heads.
    reorder_batch_threshold = 16

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        **others: Any,
    ) -> SdpaRocmDecodeMetadata:
        # vLLM's own figure counts the prefills too, and would choose a kernel for more rows.
        longest = int(query_start_loc_cpu.diff().max())
        return SdpaRocmDecodeMetadata(
            block_table_tensor, seq_lens_device, None, query_start_loc_device, longest
        )

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """The metadata of decoding holds no copy that could be stale."""


class SdpaRocmMLAImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if arguments.get(name) is not None:
                raise NotImplementedError(f"sdpa_rocm: SDPA_ROCM_MLA takes no {name}")
        arguments.pop("sinks", None)
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        # The layer reads this next. vLLM's own choices need AITER or FlashAttention installed.
        config = get_current_vllm_config().attention_config
        if config.mla_prefill_backend is None:
            config.mla_prefill_backend = MLAPrefillBackendEnum["SDPA_ROCM"]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring the model's memory.
            return
        slots, cache = slot_mapping.flatten(), as_stored(kv_cache, kv_cache_dtype)[:, None]
        tokens, rank = slots.shape[0], self.kv_lora_rank
        scale = k_scale if kv_cache_dtype in FP8 else None
        latent = kv_c_normed[:tokens, None]
        if self.qk_rope_head_dim == 0:
            write_cache(latent, None, cache, None, slots, scale)
        else:  # As a key and a value the two parts need not be joined first.
            rotated = k_pe[:tokens].view(tokens, 1, -1)
            write_cache(latent, rotated, cache[..., :rank], cache[..., rank:], slots, scale, scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        step = attn_metadata.decode
        cache = as_stored(kv_c_and_k_pe_cache, self.kv_cache_dtype)[:, None]
        scale = layer._k_scale if self.kv_cache_dtype in FP8 else None
        output, _ = paged_attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            cache,
            cache[..., : self.kv_lora_rank],
            step.block_table,
            step.seq_lens,
            key_scale=scale,
            value_scale=scale,
            scale=self.scale,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
        )
        return output, None


class SdpaRocmMLABackend(PagedBackend, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "SDPA_ROCM_MLA"

    @staticmethod
    def get_impl_cls() -> type[SdpaRocmMLAImpl]:
        return SdpaRocmMLAImpl

    @staticmethod
    def get_builder_cls() -> type[SdpaRocmMLAMetadataBuilder]:
        return SdpaRocmMLAMetadataBuilder
