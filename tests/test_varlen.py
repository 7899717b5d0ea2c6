"""`varlen_attention` gives what `attention` must give on the same sequences, padded."""

import pytest
import torch

from support.checks import (
    NAN,
    assert_accurate,
    assert_same,
    random_grads,
    random_inputs,
    with_tensors,
)
from torch_sdpa_rocm import varlen_attention
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of

NAMES = ["query", "key", "value"]


class Packing:
    """Moves between [B, H, S, ...] and [tokens, H, ...], with NaN tokens at both ends."""

    def __init__(self, lengths, before, after):
        self.lengths = torch.tensor(lengths)
        self.live = torch.arange(max(lengths)) < self.lengths[:, None]
        self.offsets = torch.tensor([before, *lengths]).cumsum(0).int()
        self.used, self.total = slice(before, before + sum(lengths)), before + sum(lengths) + after

    def pack(self, padded):
        tokens = padded.transpose(1, 2)[self.live]
        packed = tokens.new_full((self.total, *tokens.shape[1:]), NAN)
        packed[self.used] = tokens
        return packed

    def unpack(self, packed, filler=0):
        assert (packed[: self.used.start] == filler).all() and (
            packed[self.used.stop :] == filler
        ).all()
        padded = packed.new_full((*self.live.shape, *packed.shape[1:]), filler)
        padded[self.live] = packed[self.used]
        return padded.transpose(1, 2)


def check_packed(query_lengths, key_lengths, *, dim=64, gaps=(0, 0), **options):
    rows, keys = Packing(query_lengths, *gaps), Packing(key_lengths, *gaps[::-1])
    sizes = max(query_lengths), max(key_lengths)
    inputs = random_inputs(len(query_lengths), 4, *sizes, key_heads=2, dim=dim)
    options = with_tensors(options)
    padded = dict(zip(NAMES, inputs, strict=True), **options, alignment="bottom_right")
    padded |= {"query_lengths": rows.lengths, "key_lengths": keys.lengths}
    packings = dict(zip(NAMES, (rows, keys, keys), strict=True))
    packed = {name: packings[name].pack(padded[name]) for name in NAMES} | options
    packed |= {"cu_seqlens_q": rows.offsets, "cu_seqlens_k": keys.offsets}
    packed |= {"max_seqlen_q": sizes[0], "max_seqlen_k": sizes[1]}

    output, logsumexp = varlen_attention(**packed)
    assert output.is_contiguous() and logsumexp.is_contiguous()
    assert_accurate((rows.unpack(output), rows.unpack(logsumexp.T, -torch.inf)), **padded)
    grads = random_grads(**padded)
    found = gradients_of(
        varlen_attention, (rows.pack(grads[0]), rows.pack(grads[1]).T), NAMES, **packed
    )
    found = {name: packings[name].unpack(gradient) for name, gradient in found.items()}
    assert gradient_inaccuracy(found, grads, **padded) is None


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window_left": 40, "window_right": 3}], ids=str
)
@pytest.mark.parametrize("gaps", [(0, 0), (5, 300)], ids=["tight", "gaps"])
def test_results_and_gradients(backend, gaps, options):
    check_packed([129, 0, 1, 256, 70, 3], [129, 9, 200, 64, 0, 3], gaps=gaps, **options)


def test_dropout_counts_within_each_sequence(backend):
    check_packed([40, 70], [90, 33], gaps=(3, 3), dropout_p=0.3, dropout_seed=[11])


def test_no_sequences(backend):
    inputs, offsets = torch.randn(3, 5, 2, 64).bfloat16(), torch.tensor([0])
    output, logsumexp = varlen_attention(*inputs, offsets, offsets, 0, 0)
    assert not output.any() and logsumexp.isneginf().all()


@pytest.mark.parametrize(
    ("offsets", "longest", "meant", "complaint"),
    [
        ([0, 2**32 + 3, 9], 200, [0, 200, 200], r"cu_seqlens_q\[1\] must lie in 0..200"),
        ([-7, 150, 200], 200, [0, 150, 200], r"cu_seqlens_q\[0\] must lie in 0..200, got -7"),
        ([0, 150, 20, 170], 200, [0, 150, 150, 170], "must not decrease, got 150 and then 20"),
        ([0, 150, 200], 1, [0, 150, 200], "max_seqlen_q must be at least 150"),
    ],
)
def test_bad_offsets_are_clamped_in_gpu_memory_and_refused_on_the_cpu(
    backend, offsets, longest, meant, complaint
):
    inputs = torch.randn(3, 200, 2, 64).bfloat16()
    offsets, meant = torch.tensor(offsets), torch.tensor(meant)
    expected = varlen_attention(*inputs, meant, meant, 200, 200)
    if backend.is_gpu_like:
        assert_same(varlen_attention(*inputs, offsets, offsets, longest, longest), expected)
    else:
        with pytest.raises(RuntimeError, match=complaint):
            varlen_attention(*inputs, offsets, offsets, longest, longest)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"query": torch.ones(1, 4, 2, 8)}, r"must have shapes \[Tq, Hq, D\]"),
        ({"value": torch.ones(3, 2, 8)}, r"\[Tk, Hk, Dv\], got"),
        ({"cu_seqlens_k": torch.tensor([0, 1, 4])}, r"must both have shape \[B \+ 1\]"),
        ({"cu_seqlens_q": torch.tensor([0.0, 4.0])}, "must have an integer dtype"),
        ({"max_seqlen_k": -1}, "max_seqlen_k must be at least 0"),
    ],
    ids=lambda value: str(list(value)) if isinstance(value, dict) else "",
)
def test_refusals(changes, complaint):
    offsets = torch.tensor([0, 4])
    arguments = dict.fromkeys(NAMES, torch.ones(4, 2, 8)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    with pytest.raises(RuntimeError, match=complaint):
        varlen_attention(**arguments | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets} | changes)
