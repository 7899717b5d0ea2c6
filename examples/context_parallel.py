"""Causal attention over a sequence whose keys are split across ranks, forward and backward.

Run it as `torchrun --nproc-per-node 2 examples/context_parallel.py`. Each rank takes a GPU if there
are enough, and otherwise all run on the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.nn.functional import all_gather

from torch_sdpa_rocm import attention, merge_attention

LENGTHS = (512, 130)


def attend_across_ranks(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor) -> Tensor:
    """Every rank has all the queries, and its own run of the keys and values."""
    keys = key.shape[2]
    first_key = dist.get_rank() * keys
    output, logsumexp = attention(
        query,
        key,
        value,
        key_lengths=(lengths - first_key).clamp(0, keys),
        query_lengths=lengths,
        diagonal_offsets=torch.full_like(lengths, -first_key),
        is_causal=True,
    )
    # A row that sees none of a rank's keys has logsumexp -inf there, and that part adds nothing.
    return merge_attention(all_gather(output.contiguous()), all_gather(logsumexp))[0]


def main() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    lengths = torch.tensor(LENGTHS)
    size = -(-max(LENGTHS) // ranks) * ranks
    whole = [tensor.requires_grad_() for tensor in torch.randn(3, len(LENGTHS), 4, size, 64)]
    query, key, value = whole
    expected, _ = attention(query, key, value, lengths, lengths, is_causal=True)
    expected_grads = torch.autograd.grad(expected.square().sum(), whole)

    output = attend_across_ranks(
        query, key.chunk(ranks, 2)[rank], value.chunk(ranks, 2)[rank], lengths
    )
    grads = torch.stack(torch.autograd.grad(output.square().sum() / ranks, whole))
    dist.all_reduce(grads)

    errors = (output - expected).abs().max(), (grads - torch.stack(expected_grads)).abs().max()
    if rank == 0:
        print(
            f"{ranks} ranks on {query.device.type}: output within {errors[0]:.1e} "
            f"and gradients within {errors[1]:.1e} of one rank's"
        )
    dist.destroy_process_group()
    sys.exit(0 if all(error < 1e-4 for error in errors) else 1)


if __name__ == "__main__":
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    with torch.device("cuda" if has_gpus else "cpu"):
        main()
