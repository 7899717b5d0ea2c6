"""Runs on each rank of test_distributed.py."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from torch_sdpa_rocm import attention, integrations, scaled_dot_product_attention


def step(attend, leaves, lengths):
    query, key, value, bias = leaves
    output, logsumexp = attend(query, key, value, lengths, bias=bias, is_causal=True)
    grads = torch.autograd.grad([output, logsumexp], leaves, [output.detach(), logsumexp.detach()])
    return [output, logsumexp, *grads]


def check(
    mesh, placements, batch=4, heads=4, key_heads=2, bias=(9,), is_local=True, attend=attention
):
    torch.manual_seed(0)
    inputs = [
        torch.randn(batch, 9, count, 8).transpose(1, 2) for count in (heads, key_heads, key_heads)
    ]
    lengths, bias = torch.randint(1, 10, (batch,)), torch.randn(bias)
    expected = step(attention, [t.requires_grad_() for t in (*inputs, bias)], lengths)
    sharded = [distribute_tensor(tensor.detach(), mesh, placements) for tensor in inputs]
    sharded.append(distribute_tensor(bias.detach(), mesh, [Replicate()] * mesh.ndim))
    leaves = [tensor.requires_grad_() for tensor in sharded]
    found = step(attend, leaves, lengths)
    torch.testing.assert_close([tensor.full_tensor() for tensor in found], expected)
    with CommDebugMode() as communication:
        output = step(attention, leaves, lengths)[0]
    assert (communication.get_total_counts() == 0) == is_local
    assert (list(output.placements) == placements) == is_local


def check_dropout(mesh):
    for dim in (0, 1, None):
        torch.manual_seed(0)
        placements = [Replicate() if dim is None else Shard(dim)]
        same = torch.zeros(2, 2, 16, 16)
        query, key, value = (
            distribute_tensor(t, mesh, placements) for t in (same, same, same + torch.eye(16))
        )
        # With this value the output is the weights, and so is the transpose of dV for this dO.
        output = scaled_dot_product_attention(query, key, value.requires_grad_(), dropout_p=0.5)
        (grad,) = torch.autograd.grad(output, value, value.detach())
        assert torch.equal(grad.to_local().mT, output.to_local())
        parts = [torch.empty_like(output.to_local()) for _ in range(2)]
        dist.all_gather(parts, output.to_local().detach())
        assert torch.equal(*parts) == (dim is None)


def check_a_plain_bias(mesh):
    query, bias = torch.randn(2, 2, 5, 8), torch.randn(5, requires_grad=True)
    sharded = distribute_tensor(query, mesh, [Shard(0)])
    found = torch.autograd.grad(attention(sharded, sharded, sharded, bias=bias)[0].sum(), bias)
    assert not isinstance(found[0], DTensor)
    torch.testing.assert_close(
        found, torch.autograd.grad(attention(query, query, query, bias=bias)[0].sum(), bias)
    )


def check_that_every_rank_refuses(mesh):
    for dim, arguments, complaint in [
        (0, {"bias": torch.ones(2, 1, 5, 5)}, "bias must broadcast"),
        (1, {"bias": torch.ones(2, 5, 5)}, "bias must broadcast"),
        (0, {"key": torch.ones(3, 4, 5, 8)}, "key must have batch 4"),
        (0, {"key_lengths": torch.tensor([5, 5])}, "the whole and not this rank's share"),
        (0, {"key_lengths": torch.tensor([5, 5, 5, 6])}, r"key_lengths\[3\] must be from 0 to 5"),
    ]:
        query = distribute_tensor(torch.ones(4, 4, 5, 8), mesh, [Shard(dim)])
        with pytest.raises(RuntimeError, match=complaint):
            attention(**{"query": query, "key": query, "value": query} | arguments)


dist.init_process_group("gloo")
integrations.dtensor.register()
line = init_device_mesh("cpu", (2,))
for dim in (0, 1):
    for bias in [(9,), (4, 9, 9), (4, 1, 1, 9)]:
        check(line, [Shard(dim)], bias=bias)
check(line, [Replicate()])
check(line, [Shard(0)], batch=3)
check(line, [Shard(0)], batch=1)
check(line, [Shard(1)], heads=3, key_heads=3)
check(line, [Shard(1)], heads=12, key_heads=3, is_local=False)
check(line, [Shard(2)], is_local=False)
check(init_device_mesh("cpu", (1, 2)), [Shard(0), Shard(1)])
check(line, [Shard(1)], attend=torch.compile(attention, fullgraph=True, backend="aot_eager"))
check_dropout(line)
check_a_plain_bias(line)
check_that_every_rank_refuses(line)
print(f"rank {dist.get_rank()} is done")
dist.destroy_process_group()
