"""Holds a packed call to the same sequences, padded."""

import torch

from support.checks import (
    assert_accurate,
    random_grads,
    random_inputs,
    with_tensors,
)
from torch_sdpa_rocm import varlen_attention
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of
from torch_sdpa_rocm.testing._packing import Packing

NAMES = ["query", "key", "value"]


def check_packed(
    query_lengths,
    key_lengths,
    *,
    dim=64,
    dtype=torch.bfloat16,
    gaps=(0, 0),
    longest=None,
    **options,
):
    rows, keys = Packing(query_lengths, *gaps), Packing(key_lengths, *gaps[::-1])
    sizes = max(query_lengths), max(key_lengths)
    inputs = random_inputs(len(query_lengths), 4, *sizes, key_heads=2, dim=dim, dtype=dtype)
    options = with_tensors(options)
    padded = dict(zip(NAMES, inputs, strict=True), **options, alignment="bottom_right")
    padded |= {"query_lengths": rows.lengths, "key_lengths": keys.lengths}
    packings = dict(zip(NAMES, (rows, keys, keys), strict=True))
    packed = {name: packings[name].pack(padded[name]) for name in NAMES} | options
    packed |= {"cu_seqlens_q": rows.offsets, "cu_seqlens_k": keys.offsets}
    packed |= dict(zip(("max_seqlen_q", "max_seqlen_k"), longest or sizes, strict=True))

    output, logsumexp = varlen_attention(**packed)
    assert output.is_contiguous() and logsumexp.is_contiguous()
    assert_accurate((rows.unpack(output), rows.unpack(logsumexp.T, -torch.inf)), **padded)
    grads = random_grads(**padded)
    wanted = NAMES + ["sinks"] * ("sinks" in options)
    found = gradients_of(
        varlen_attention, (rows.pack(grads[0]), rows.pack(grads[1]).T), wanted, **packed
    )
    found |= {name: packings[name].unpack(found[name]) for name in NAMES}
    assert gradient_inaccuracy(found, grads, **padded) is None
