"""Runs `attention` and its backward on each rank's share of the batch and the heads.

These are handlers and not `register_sharding` strategies, which can neither give each shard its own
dropout seed nor rule out a split that parts a group of heads from its keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._registration.schemas import BACKWARD_OF, DIFFERENTIABLE, WITH_RESIDUAL, by_name

BATCH, HEADS = 0, 1
PER_BATCH = ("key_lengths", "query_lengths", "key_starts", "diagonal_offsets")
BROADCAST_RANKS = {"bias": 4, "sinks": 2, "alibi_slopes": 2}  # They may lack leading dimensions.
FORWARD = torch.ops.sdpa_rocm.attention.default
SEED_STEP = 0x1E3779B97F4A7C15  # odd, so that no two shards meet

Split = Sequence[int | None]  # for each dimension of the mesh: BATCH, HEADS or neither


def _check_whole(named: dict[str, Any]) -> None:
    """A share can be valid where the whole is not, and a rank that fails alone hangs the rest."""

    def require(name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise RuntimeError(
                f"sdpa_rocm: {name} must {wanted}, got shape {list(named[name].shape)}. With a "
                "DTensor query, a plain tensor is the whole and not this rank's share."
            )

    for name in ("query", "key", "value"):
        require(name, named[name].dim() == 4, "have 4 dimensions")
    batch, heads, queries, _ = named["query"].shape
    _, key_heads, keys, _ = named["key"].shape
    for name in ("key", "value"):
        holds = named[name].shape[:2] == (batch, key_heads) and heads % max(key_heads, 1) == 0
        require(name, holds, f"have batch {batch}, and the key's heads, which divide {heads}")
    if (bias := named["bias"]) is not None:
        sizes = zip(bias.shape[-3::-1] if bias.dim() > 2 else (), (heads, batch), strict=False)
        holds = all(size in (1, whole) for size, whole in sizes)
        require("bias", holds, f"broadcast to {[batch, heads, queries, keys]}")
    if (sinks := named["sinks"]) is not None:
        require("sinks", sinks.shape == (heads,), f"have shape [{heads}]")
    if (slopes := named["alibi_slopes"]) is not None:
        holds = slopes.shape in ((heads,), (batch, heads))
        require("alibi_slopes", holds, f"have shape [{heads}] or [{batch}, {heads}]")
    for name, largest in zip(PER_BATCH, (keys, queries, keys, None), strict=True):
        if (tensor := named[name]) is None:
            continue
        require(name, tensor.shape[:1] == (batch,), f"have one entry for each of {batch} sequences")
        if largest is None or type(tensor) is not Tensor or not tensor.is_cpu:
            continue
        for index, value in enumerate(tensor.flatten().tolist()):
            if not 0 <= value <= largest:
                raise RuntimeError(
                    f"sdpa_rocm: {name}[{index}] must be from 0 to {largest}, got {value}"
                )


def _split_of(query: Tensor, key: Tensor, mesh: DeviceMesh) -> Split:
    """The query's own, as far as every rank then has whole groups of heads."""
    split: list[int | None] = []
    key_heads = key.shape[HEADS]
    placements = query.placements if isinstance(query, DTensor) else [Replicate()] * mesh.ndim
    for placement, ranks in zip(placements, mesh.shape, strict=True):
        if placement == Shard(BATCH):
            split.append(BATCH)
        elif placement == Shard(HEADS) and (
            key_heads % ranks == 0 or query.shape[HEADS] == key.shape[HEADS]
        ):
            split.append(HEADS)
            key_heads //= ranks
        else:
            split.append(None)
    return split


def _placements(name: str, tensor: Tensor, split: Split, if_shared: Placement) -> list[Placement]:
    """`if_shared` is for a tensor that is broadcast along a dimension that is split."""

    def along(dim: int | None) -> Placement:
        if dim is None or name == "dropout_seed" or (name in PER_BATCH and dim == HEADS):
            return Replicate()
        if name not in BROADCAST_RANKS:
            return Shard(dim)
        own = dim - BROADCAST_RANKS[name] + tensor.dim()
        return Shard(own) if own >= 0 and tensor.shape[own] > 1 else if_shared

    return [along(dim) for dim in split]


def _local(name: str, tensor: Tensor, mesh: DeviceMesh, split: Split) -> Tensor:
    """A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    elif tensor.device_mesh != mesh:
        raise RuntimeError(
            f"sdpa_rocm: {name} must be on the mesh {mesh}, got {tensor.device_mesh}"
        )
    return tensor.redistribute(placements=_placements(name, tensor, split, Replicate())).to_local()


def _shard_number(mesh: DeviceMesh, split: Split) -> int:
    number = 0
    for index, dim in enumerate(split):
        if dim is not None:
            number = number * mesh.size(index) + mesh.get_local_rank(index)
    return number


def _whole(
    local: Tensor, shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
) -> Tensor:
    order = (
        (0, 2, 1, 3)
        if local.dim() == 4 and local.stride(1) < local.stride(2)
        else range(local.dim())
    )
    stride = torch.empty_permuted(shape, tuple(order), device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


@torch.no_grad()
def _run_sharded(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    named = by_name(operator, arguments, **keywords)
    _check_whole(named)
    query = named["query"]
    mesh = next(
        tensor.device_mesh for tensor in (query, *named.values()) if isinstance(tensor, DTensor)
    )
    split = _split_of(query, named["key"], mesh)
    local = {
        name: _local(name, argument, mesh, split) if isinstance(argument, Tensor) else argument
        for name, argument in named.items()
    }
    if local["dropout_seed"] is not None:
        local["dropout_seed"] = local["dropout_seed"] ^ (
            _shard_number(mesh, split) * SEED_STEP % 2**63
        )
    results = operator(*local.values())

    if "wanted" not in named:
        placements = _placements("query", query, split, Replicate())
        return tuple(
            _whole(result, (*query.shape[:3], *result.shape[3:]), mesh, placements)
            for result in results
        )

    def gradient(name: str, result: Tensor, is_wanted: bool) -> Tensor:
        if not is_wanted:
            return _whole(result, [0], mesh, [Replicate()] * mesh.ndim)
        given = named[name]
        whole = _whole(result, given.shape, mesh, _placements(name, given, split, Partial()))
        return whole if isinstance(given, DTensor) else whole.full_tensor()  # type: ignore[attr-defined]

    return tuple(map(gradient, DIFFERENTIABLE, results, named["wanted"]))


def install() -> None:
    for operator in (FORWARD, WITH_RESIDUAL[FORWARD], BACKWARD_OF[FORWARD]):
        DTensor._op_dispatcher._custom_op_handlers[operator] = _run_sharded  # type: ignore[assignment]
