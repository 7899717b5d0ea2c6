"""vLLM's backend for ordinary attention: a step is one `write_cache` and one `paged_attention`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from ..ops import varlen_attention, write_cache
from ._vllm_support import FP8, PagedBackend, as_stored

ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_paged_attention_out = torch.ops.sdpa_rocm.paged_attention.out


@dataclasses.dataclass
class SdpaRocmMetadata:
    """Views of the runner's own buffers, so a captured graph sees each new step."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor


class SdpaRocmMetadataBuilder(AttentionMetadataBuilder[SdpaRocmMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SdpaRocmMetadata:
        step = common_attn_metadata
        requests = step.query_start_loc.shape[0] - 1
        return SdpaRocmMetadata(
            step.num_actual_tokens,
            step.max_query_len,
            step.query_start_loc,
            step.seq_lens[:requests],
            step.block_table_tensor[:requests],
            step.slot_mapping,
            step.causal,
        )

    def update_draft_decode_metadata(self, metadata: SdpaRocmMetadata) -> None:
        """The metadata holds no copy that could be stale."""


class SdpaRocmImpl(AttentionImpl[SdpaRocmMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if given := [name for name, argument in others.items() if argument is not None]:
            raise NotImplementedError(f"sdpa_rocm: SDPA_ROCM takes no {', '.join(given)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.window = None if sliding_window is None else sliding_window - 1
        self.logits_soft_cap, self.sinks = logits_soft_cap or None, sinks
        self.alibi_slopes = alibi_slopes
        self._slopes: Tensor | None = None

    def _caches(self, layer: Any, kv_cache: Tensor) -> dict[str, Tensor]:
        """From `[pages, Hk, page_size, D + Dv]`."""
        stored, size = as_stored(kv_cache, self.kv_cache_dtype), self.head_size
        keys, values = stored.split_with_sizes([size, stored.shape[-1] - size], -1)
        caches = {"key_cache": keys, "value_cache": values}
        if self.kv_cache_dtype not in FP8:  # Scales would keep the call off some tuned kernels.
            return caches
        # A shared cache has the scales of the layer that wrote it.
        while name := getattr(layer, "kv_sharing_target_layer_name", None):
            layer = get_forward_context().no_compile_layers[name]
        return caches | {"key_scale": layer._k_scale, "value_scale": layer._v_scale}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in ENCODERS:
            return
        if (tokens := slot_mapping.shape[0]) < key.shape[0]:  # The rest pad a piecewise graph.
            key, value = key[:tokens], value[:tokens]
        write_cache(key, value, slots=slot_mapping, **self._caches(layer, kv_cache))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: SdpaRocmMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("sdpa_rocm: SDPA_ROCM does not quantise its output")
        # Not while the model is built: sleep mode discards what is allocated then.
        if self.alibi_slopes is not None and self._slopes is None:
            self._slopes = query.new_tensor(self.alibi_slopes, dtype=torch.float32)
        if attn_metadata is None:  # vLLM is measuring the model's memory.
            return output.zero_()

        offsets, longest = attn_metadata.query_start_loc, attn_metadata.max_query_len
        options: dict[str, Any] = {
            "window_left": self.window,
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "sinks": self.sinks,
            "alibi_slopes": self._slopes,
        }
        if self.attn_type in ENCODERS:
            sequences = offsets, offsets, longest, longest
            options["window_right"] = self.window
            return output.copy_(varlen_attention(query, key, value, *sequences, **options)[0])
        # Prefix language models and diffusion models do not tell the selector.
        if attn_metadata.causal is not True:
            raise NotImplementedError(
                "sdpa_rocm: over a cache SDPA_ROCM is causal, and this model attends both ways; "
                "choose another --attention-backend"
            )
        _paged_attention_out(
            query,
            block_table=attn_metadata.block_table,
            key_lengths=attn_metadata.seq_lens,
            cu_seqlens_q=offsets,
            max_seqlen_q=longest,
            output=output,
            logsumexp=query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32),
            **self._caches(layer, kv_cache),
            **options,
        )
        return output


class SdpaRocmBackend(PagedBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "SDPA_ROCM"

    @staticmethod
    def get_impl_cls() -> type[SdpaRocmImpl]:
        return SdpaRocmImpl

    @staticmethod
    def get_builder_cls() -> type[SdpaRocmMetadataBuilder]:
        return SdpaRocmMetadataBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *ENCODERS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
