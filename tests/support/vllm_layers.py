"""Drives vLLM's attention layers as its runner does, with its builders and its cache's layout."""

import contextlib
import itertools

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)

from .checks import NAN

REQUESTS, TOKENS, PAGES_EACH = 5, 320, 24


@contextlib.contextmanager
def configured(model_config, folder, backend="SDPA_ROCM", dtype="bfloat16", **arguments):
    """As the command line would have it, which also loads the plugins."""
    model_config.save_pretrained(folder)
    arguments = {"max_model_len": 512, "max_num_seqs": REQUESTS, "enforce_eager": True} | arguments
    config = EngineArgs(
        str(folder), skip_tokenizer_init=True, attention_backend=backend, dtype=dtype, **arguments
    ).create_engine_config()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.inference_mode(),
    ):
        init_distributed_environment(1, 0, f"file://{folder}/group", 0, backend="gloo")
        initialize_model_parallel()
        yield config


class Runner:
    """Its buffers stay in place from step to step. Slots that hold no key are NaN."""

    def __init__(self, config, layer, layout="LBHNC"):
        self.config, self.layer, self.lengths = config, layer, [0] * REQUESTS
        self.spec, pages = layer.get_kv_cache_spec(config), REQUESTS * PAGES_EACH + 1
        self.page_size = self.spec.block_size if self.spec else 16
        if self.spec:
            layout, size = KVCacheLayout[layout], 2 * pages * self.spec.page_size_bytes
            strides = compute_layout_strides(self.spec, pages, 2, layout)[:2]
            placement = KVCacheTensor(size, ["other", layer.layer_name], *strides)
            raw = torch.empty(size, dtype=torch.int8)
            is_fp8 = self.spec.dtype == torch.uint8
            raw.view(current_platform.fp8_dtype() if is_fp8 else self.spec.dtype).fill_(NAN)
            layer.bind_kv_cache(create_kv_cache_views(raw, self.spec, pages, layout, placement)[1])
        self.builder = layer.get_attn_backend().get_builder_cls()(
            self.spec, [layer.layer_name], config, torch.device("cpu")
        )
        self.pages = (1 + torch.randperm(pages - 1)).view(REQUESTS, PAGES_EACH).int()
        self.table = torch.zeros_like(self.pages)
        self.offsets, self.seq_lens = torch.zeros(2, REQUESTS + 1, dtype=torch.int32)
        self.slots = torch.zeros(TOKENS, dtype=torch.int64)

    def schedule(self, rows, padded_requests=None, padded_tokens=None, longest=None):
        """`rows` maps each request of the step to its count of new tokens."""
        count, tokens = padded_requests or len(rows), padded_tokens or sum(rows.values())
        offsets = [0, *itertools.accumulate(rows.values())]
        self.offsets.copy_(torch.tensor(offsets + offsets[-1:] * (REQUESTS - len(rows))))
        self.seq_lens.zero_(), self.table.zero_(), self.slots.fill_(-1)
        for index, (request, new) in enumerate(rows.items()):
            places = self.lengths[request] + torch.arange(new)
            self.lengths[request] += new
            self.seq_lens[index], self.table[index] = self.lengths[request], self.pages[request]
            starts = self.pages[request, places // self.page_size] * self.page_size
            self.slots[offsets[index] : offsets[index + 1]] = starts + places % self.page_size
        return CommonAttentionMetadata(
            query_start_loc=self.offsets[: count + 1],
            query_start_loc_cpu=self.offsets[: count + 1].clone(),
            seq_lens=self.seq_lens[:count],
            seq_lens_cpu_upper_bound=self.seq_lens[:count].clone(),
            num_reqs=count,
            num_actual_tokens=tokens,
            max_query_len=longest or max(rows.values()),
            max_seq_len=max(self.lengths),
            block_table_tensor=self.table[:count],
            slot_mapping=self.slots[:tokens],
        )

    def context(self, step, metadata=None):
        names = self.config.compilation_config.static_forward_context
        return set_forward_context(
            dict.fromkeys(names, metadata or self.builder.build(0, step)),
            self.config,
            slot_mapping=dict.fromkeys(names, step.slot_mapping),
        )


def storable(*shape, scale=1.0):
    """Random numbers that either fp8 format holds exactly, once divided by `scale`."""
    numbers = torch.randn(shape).to(torch.float8_e4m3fn).to(torch.get_default_dtype())
    return numbers * torch.as_tensor(scale, dtype=numbers.dtype).view(-1, 1)


class History:
    """All that each request has given a layer, apart from any cache."""

    def __init__(self):
        self.seen = {}

    def add(self, rows, *tensors):
        """Yields each request's tokens in the step, and all its rows of each tensor so far."""
        ends = itertools.accumulate(rows.values())
        for (request, new), end in zip(rows.items(), ends, strict=True):
            tokens, parts = slice(end - new, end), self.seen.setdefault(request, [])
            parts.append([tensor[tokens].clone() for tensor in tensors])
            yield tokens, *map(torch.cat, zip(*parts, strict=True))
