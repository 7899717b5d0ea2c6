"""cuDNN through its own frontend, which unlike stock SDPA takes lengths."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .runners import Runner, takes_only
from .workloads import Inputs


def _graph(
    operation: str, inputs: Inputs, more: dict[str, Tensor], results: list[Tensor], **options: Any
) -> Callable[[], list[Tensor]]:
    """Builds a graph of one operation, and returns a call that fills in `results`."""
    takes_only(inputs, "dropout", "bias")
    import cudnn

    shape = inputs.workload
    tensors = more | {name: x.detach() for name, x in zip("qkv", inputs.tensors, strict=True)}
    tensors["seq_len_q"] = inputs.query_lengths.view(-1, 1, 1, 1)
    tensors["seq_len_kv"] = inputs.key_lengths.view(-1, 1, 1, 1)
    if inputs.bias is not None:
        tensors["bias"] = inputs.bias
    if shape.dropout:
        for name in ("seed", "offset"):
            tensors[name] = inputs.query.new_zeros((1, 1, 1, 1), dtype=torch.int64)
    causal = "use_causal_mask" if shape.rows == shape.length else "use_causal_mask_bottom_right"
    options |= {"attn_scale": shape.head_dim**-0.5, "use_padding_mask": True, causal: shape.causal}

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    types = {
        torch.bfloat16: cudnn.data_type.BFLOAT16,
        torch.float16: cudnn.data_type.HALF,
        torch.float32: cudnn.data_type.FLOAT,
    }
    graph = cudnn.pygraph(
        io_data_type=types[shape.dtype],
        intermediate_data_type=types[torch.float32],
        compute_data_type=types[torch.float32],
        handle=handle,
    )
    nodes = {name: graph.tensor_like(tensor) for name, tensor in tensors.items()}
    bound = {nodes[name]: tensor for name, tensor in tensors.items()}
    if shape.dropout:
        options["dropout"] = shape.dropout, nodes.pop("seed"), nodes.pop("offset")
    for node, result in zip(getattr(graph, operation)(**nodes, **options), results, strict=False):
        node.set_output(True).set_dim(result.shape).set_stride(result.stride())
        bound[node.set_data_type(types[result.dtype])] = result
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = results[0].new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)

    def run() -> list[Tensor]:
        graph.execute(bound, workspace, handle=handle)
        return results

    return run


def cudnn_given_lengths(inputs: Inputs) -> Runner:
    run = _graph("sdpa", inputs, {}, [inputs.new_output()], generate_stats=False)
    return Runner(lambda: run()[0])


def cudnn_backward_given_lengths(inputs: Inputs, grad_output: Tensor) -> Callable[[], list[Tensor]]:
    output = inputs.new_output()
    statistics = output.new_zeros((*output.shape[:3], 1), dtype=torch.float32)
    _graph("sdpa", inputs, {}, [output, statistics], generate_stats=True)()
    gradients = [torch.zeros_like(tensor) for tensor in inputs.tensors]
    more = {"o": output, "dO": grad_output, "stats": statistics}
    return _graph("sdpa_backward", inputs, more, gradients)
