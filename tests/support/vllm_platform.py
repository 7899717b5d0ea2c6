"""A platform on which vLLM's Python runs with CPU tensors, and chooses as it does on ROCm.

Import it before the rest of vLLM. All that stands in for vLLM's compiled code is here.
"""

import contextlib
import os
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton

from .graphs import Graph

os.environ |= {
    # vLLM would otherwise report each start to its makers, and look for the host's address.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    # `emulate` and `record` hold in this process alone.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# The V2 runner prepares its inputs with Triton kernels, which need the interpreter here.
IS_V2 = os.environ.pop("TRITON_INTERPRET", None) == "1"
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(IS_V2))
if IS_V2:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then does not ask Triton for a driver.
    triton.knobs.propagate_env = False  # Our own kernels are still compiled, in other processes.
    triton.knobs.runtime.interpret = True

import vllm.platforms  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402
from vllm.platforms.interface import Platform, PlatformEnum  # noqa: E402

with patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(gcnArchName="gfx942")):
    from vllm.platforms import rocm


class EmulatedPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT  # For a CPU, vLLM takes paths through MLA that no GPU takes.
    get_attn_backend_cls = rocm.RocmPlatform.get_attn_backend_cls
    get_mla_prefill_backend_cls = rocm.RocmPlatform.get_mla_prefill_backend_cls
    get_device_capability = rocm.RocmPlatform.get_device_capability
    get_static_graph_wrapper_cls = rocm.RocmPlatform.get_static_graph_wrapper_cls
    support_static_graph_mode = rocm.RocmPlatform.support_static_graph_mode
    is_fp8_fnuz = rocm.RocmPlatform.is_fp8_fnuz
    fp8_dtype = rocm.RocmPlatform.fp8_dtype
    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        config.kernel_config.enable_jit_warmup = False
        config.scheduler_config.async_scheduling = False

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_global_graph_pool(cls):
        return 0, 1


vllm.platforms.current_platform = EmulatedPlatform()


@contextlib.contextmanager
def posing_as(chip):
    with patch.object(rocm, "_GCN_ARCH", chip):
        yield


def capture_graphs(worker):
    """As vLLM's worker for a GPU does."""
    from vllm.compilation.cuda_graph import CUDAGraphWrapper
    from vllm.config import CUDAGraphMode

    runner = worker.model_runner
    if not IS_V2:
        runner.model = CUDAGraphWrapper(runner.model, runner.vllm_config, CUDAGraphMode.FULL)
    runner.capture_model()


def forget_process_groups():
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    destroy_model_parallel()
    destroy_distributed_environment()


def _compute_slots(query_start_loc, positions, block_table, slots, page_size):
    requests = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(requests)]
    slots.fill_(-1)
    pages = block_table[requests, positions // page_size]
    slots[: len(requests)] = pages * page_size + positions % page_size


def _gather(src_cache, dst, block_table, token_to_seq, cu_seq_lens, seq_starts, scale, **rest):
    requests, page_size = token_to_seq.long(), src_cache.shape[1]
    places = torch.arange(len(requests)) - cu_seq_lens[requests] + seq_starts[requests]
    rows = src_cache.float()[block_table[requests, places // page_size], places % page_size]
    dst[: len(rows)] = rows * (scale if src_cache.element_size() == 1 else 1)


@contextlib.contextmanager
def _capturing(graph, *_, **__):
    with graph:
        yield


def _nothing(*_, **__):
    return contextlib.nullcontext()


def _stand_in_for_compiled_code():
    import vllm.v1.worker.cpu.shm  # noqa: F401  (its stand-ins for streams must come first)
    from vllm import _custom_ops
    from vllm.compilation import cuda_graph
    from vllm.v1.attention.ops import merge_attn_states, triton_merge_attn_states
    from vllm.v1.worker import gpu_model_runner, gpu_worker
    from vllm.v1.worker.gpu import cudagraph_utils, model_runner

    torch.accelerator.empty_host_cache = lambda: None
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    gpu_worker.Worker._maybe_get_memory_pool_context = _nothing
    torch.ops._C.compute_slot_mapping_kernel_impl = _compute_slots
    _custom_ops.gather_and_maybe_dequant_cache = _gather
    triton_merge_attn_states.merge_attn_states = merge_attn_states._merge_attn_states_torch

    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capturing
    cuda_graph.weak_ref_tensors = lambda tensors: tensors
    cuda_graph.current_stream = cudagraph_utils.current_stream = lambda: None
    gpu_model_runner.lock_workspace = model_runner.lock_workspace = lambda: None
    gpu_model_runner.graph_capture = cudagraph_utils.graph_capture = _nothing


_stand_in_for_compiled_code()
