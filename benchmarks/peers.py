"""This package and its peers, each set up for a workload in its own best way.

Masks, block tables, graphs and packed copies are made beforehand and are not timed.
"""

from collections.abc import Callable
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


Contender = Callable[[Inputs], Runner]


def _live(lengths: Tensor, size: int) -> Tensor:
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
        keep = _live(inputs.key_lengths, shape.length)[:, None, None, :]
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


def cudnn_given_lengths(inputs: Inputs) -> Runner:
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.BFLOAT16,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle,
    )
    tensors = {
        "q": inputs.query,
        "k": inputs.key,
        "v": inputs.value,
        "seq_len_q": inputs.query_lengths.view(-1, 1, 1, 1),
        "seq_len_kv": inputs.key_lengths.view(-1, 1, 1, 1),
    }
    nodes = {name: graph.tensor_like(tensor) for name, tensor in tensors.items()}
    output_node, _ = graph.sdpa(
        **nodes,
        attn_scale=inputs.workload.head_dim**-0.5,
        use_padding_mask=True,
        use_causal_mask=inputs.workload.causal,
        generate_stats=False,
    )
    output = torch.empty_like(inputs.query)
    output_node.set_output(True).set_dim(output.shape).set_stride(output.stride())
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = output.new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
    bound = {nodes[name]: tensor for name, tensor in tensors.items()} | {output_node: output}

    def run() -> Tensor:
        graph.execute(bound, workspace, handle=handle)
        return output

    return Runner(run)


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
    live, kept = _live(inputs.query_lengths, rows), _live(inputs.key_lengths, keys)
    packed = [
        tensor.transpose(1, 2)[mask]
        for tensor, mask in ((inputs.query, live), (inputs.key, kept), (inputs.value, kept))
    ]
    offsets = [
        torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        for lengths in (inputs.query_lengths, inputs.key_lengths)
    ]

    def unpack(output: Tensor) -> Tensor:
        padded = torch.zeros_like(inputs.query)
        padded.transpose(1, 2)[live] = output
        return padded

    return Runner(partial(function, *packed, *offsets, rows, keys), unpack)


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
