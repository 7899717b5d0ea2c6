"""This package and its peers, each set up for a workload in its own best way.

Masks, block tables, graphs and packed copies are made beforehand and are not timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_sdpa_rocm
from torch_sdpa_rocm.kernels.padding import key_is_kept, row_is_live

from .workloads import Inputs

OURS = "sdpa_rocm"


@dataclass(frozen=True)
class Runner:
    run: Callable[[], Tensor]
    unpack: Callable[[Tensor], Tensor] = lambda output: output  # to [B, H, Sq, D], for checking
    pack: Callable[[Tensor], Tensor] = lambda tensor: tensor
    packed: Sequence[Tensor] = ()  # its own Q, K and V, if it has them


Contender = Callable[[Inputs], Runner]


def live_rows(lengths: Tensor, size: int) -> Tensor:
    return row_is_live(torch.arange(size, device=lengths.device), lengths[:, None])


def ours(inputs: Inputs) -> Runner:
    options: dict[str, Any] = {"is_causal": inputs.workload.causal}
    if inputs.workload.padded:
        options |= {"key_lengths": inputs.key_lengths, "query_lengths": inputs.query_lengths}
    return Runner(
        lambda: torch_sdpa_rocm.attention(inputs.query, inputs.key, inputs.value, **options)[0]
    )


def stock_sdpa(backends: list[SDPBackend], inputs: Inputs) -> Runner:
    """A padded batch becomes a dense mask, the only form that this entry takes."""
    shape = inputs.workload
    options: dict[str, Any] = {"enable_gqa": shape.heads != shape.key_heads}
    if shape.padded:
        keep = live_rows(inputs.key_lengths, shape.length)[:, None, None, :]
        if shape.causal:
            keep = keep.expand(-1, 1, shape.length, -1).tril()
        options["attn_mask"] = torch.where(keep, 0, -torch.inf).to(inputs.query.dtype)
    else:
        options["is_causal"] = shape.causal

    def run() -> Tensor:
        with sdpa_kernel(backends):
            return torch.nn.functional.scaled_dot_product_attention(
                inputs.query, inputs.key, inputs.value, **options
            )

    return Runner(run)


def cudnn_inputs(inputs: Inputs) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = {
        "q": inputs.query.detach(),
        "k": inputs.key.detach(),
        "v": inputs.value.detach(),
        "seq_len_q": inputs.query_lengths.view(-1, 1, 1, 1),
        "seq_len_kv": inputs.key_lengths.view(-1, 1, 1, 1),
    }
    shape = inputs.workload
    return tensors, {
        "attn_scale": shape.head_dim**-0.5,
        "use_padding_mask": True,
        "use_causal_mask": shape.causal,
    }


def cudnn_graph(
    operation: Any, tensors: dict[str, Tensor], options: dict[str, Any], results: list[Tensor]
) -> Callable[[], list[Tensor]]:
    """Builds a graph of one operation, and returns a call that fills in `results`."""
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    types = {
        torch.bfloat16: cudnn.data_type.BFLOAT16,
        torch.float16: cudnn.data_type.HALF,
        torch.float32: cudnn.data_type.FLOAT,
    }
    graph = cudnn.pygraph(
        io_data_type=types[tensors["q"].dtype],
        intermediate_data_type=types[torch.float32],
        compute_data_type=types[torch.float32],
        handle=handle,
    )
    nodes = {name: graph.tensor_like(tensor) for name, tensor in tensors.items()}
    bound = {nodes[name]: tensor for name, tensor in tensors.items()}
    for node, result in zip(operation(graph, **nodes, **options), results, strict=False):
        node.set_output(True).set_dim(result.shape).set_stride(result.stride())
        bound[node.set_data_type(types[result.dtype])] = result
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = results[0].new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)

    def run() -> list[Tensor]:
        graph.execute(bound, workspace, handle=handle)
        return results

    return run


def cudnn_given_lengths(inputs: Inputs, statistics: Tensor | None = None) -> Runner:
    import cudnn

    tensors, options = cudnn_inputs(inputs)
    results = [torch.zeros_like(inputs.query)] + ([] if statistics is None else [statistics])
    options["generate_stats"] = statistics is not None
    run = cudnn_graph(cudnn.pygraph.sdpa, tensors, options, results)
    return Runner(lambda: run()[0])


def flex(inputs: Inputs) -> Runner:
    shape = inputs.workload

    def keeps(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if not shape.padded:
            return key <= row
        kept = key_is_kept(key, 0, inputs.key_lengths[batch])
        kept = kept & row_is_live(row, inputs.query_lengths[batch])
        return kept & (key <= row) if shape.causal else kept

    blocks = None
    if shape.padded or shape.causal:
        batch = shape.batch if shape.padded else None
        sizes = inputs.query.shape[2], shape.length
        blocks = create_block_mask(keeps, batch, None, *sizes, device=inputs.query.device)
    torch.compiler.reset()  # Past a few recompilations it would run uncompiled.
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    tensors = inputs.query, inputs.key, inputs.value
    return Runner(partial(compiled, *tensors, block_mask=blocks, enable_gqa=True))


def _on_packed(function: Callable[..., Tensor], inputs: Inputs) -> Runner:
    """`function` takes q, k, v, both offset arrays and both largest lengths."""
    rows, keys = inputs.query.shape[2], inputs.key.shape[2]
    live, kept = live_rows(inputs.query_lengths, rows), live_rows(inputs.key_lengths, keys)
    packed = [
        tensor.transpose(1, 2)[mask].detach().requires_grad_(tensor.requires_grad)
        for tensor, mask in ((inputs.query, live), (inputs.key, kept), (inputs.value, kept))
    ]
    offsets = [
        torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        for lengths in (inputs.query_lengths, inputs.key_lengths)
    ]

    def unpack(output: Tensor) -> Tensor:
        padded = output.new_zeros((*live.shape, *output.shape[1:]))
        padded[live] = output
        return padded.transpose(1, 2)

    return Runner(
        partial(function, *packed, *offsets, rows, keys),
        unpack,
        lambda padded: padded.transpose(1, 2)[live],
        packed,
    )


def packed_flash(inputs: Inputs) -> Runner:
    """PyTorch's own flash kernels: FlashAttention-2 on NVIDIA, AOTriton on ROCm."""
    if not inputs.workload.padded:
        return stock_sdpa([SDPBackend.FLASH_ATTENTION], inputs)
    forward = torch.ops.aten._flash_attention_forward
    causal = inputs.workload.causal
    return _on_packed(lambda *packed: forward(*packed, 0.0, causal, False)[0], inputs)


def aiter_flash(inputs: Inputs) -> Runner:
    import aiter

    causal = inputs.workload.causal
    if inputs.workload.padded:
        return _on_packed(partial(aiter.flash_attn_varlen_func, causal=causal), inputs)
    tensors = [tensor.transpose(1, 2) for tensor in (inputs.query, inputs.key, inputs.value)]
    return Runner(
        partial(aiter.flash_attn_func, *tensors, causal=causal),
        unpack=lambda output: output.transpose(1, 2),
        pack=lambda padded: padded.transpose(1, 2),
        packed=tensors,
    )


def contenders(device: torch.device) -> dict[str, Contender]:
    if device.type == "cpu":
        return {OURS: ours, "SDPA": partial(stock_sdpa, [SDPBackend.FLASH_ATTENTION])}
    if torch.version.hip:
        aotriton = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        return {
            OURS: ours,
            "SDPA on AOTriton": partial(stock_sdpa, aotriton),
            "AITER, packed": aiter_flash,
            "FlexAttention": flex,
            "AOTriton, packed": packed_flash,
        }
    return {
        OURS: ours,
        "SDPA on cuDNN": partial(stock_sdpa, [SDPBackend.CUDNN_ATTENTION]),
        "cuDNN given lengths": cudnn_given_lengths,
        "FlexAttention": flex,
        "FlashAttention-2, packed": packed_flash,
    }
