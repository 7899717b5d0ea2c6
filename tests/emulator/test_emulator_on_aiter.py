"""The emulator earns its trust from code that we did not write: AITER's hand-written kernels."""

import math
import struct

import pytest
import torch

from support.aiter import chip_directory
from support.checks import NAN, assert_accurate, random_inputs
from torch_sdpa_rocm.testing._raw_launch import launch

FOLDERS = {
    "MI300": ("gfx942", "fmha_v3_fwd/MI300"),
    "MI308": ("gfx942", "fmha_v3_fwd/MI308"),
    "gfx950": ("gfx950", "fmha_v3_fwd"),
    "gfx1250": ("gfx1250", "fmha_fwd_bf16"),
}
RELEASES = [
    (source, product)
    for source in ("wheel", "checkout")
    for product in FOLDERS
    if (source, product) != ("wheel", "gfx1250")
]


def strides(tensor):
    """Row, head and batch, in bytes."""
    return [tensor.stride(dim) * tensor.itemsize for dim in (2, 1, 0)]


def gfx9_call(chip, query, key, value, output, logsumexp, causal):
    batch, heads, queries, dim = query.shape
    row, *outer = strides(query)
    pointers = [tensor.data_ptr() for tensor in (output, query, key, value, logsumexp)]
    scale = struct.unpack("I", struct.pack("f", dim**-0.5))[0]
    fields = [*pointers, scale, queries, row, 256 * row, *outer, heads // key.shape[1]]
    fields += [
        *strides(key),
        0,
        1,
        key.shape[2],
        dim,
        dim,
        heads,
        *strides(value),
        *strides(output),
    ]
    fields += [0, 0, 4 * queries, 0, 0]
    stem = "fwd_hd128_bf16" + "_causal" * causal + "_rtne" * (chip == "gfx942")
    grid = math.ceil(queries / (512 if causal else 256)), heads, batch
    arguments = b"".join(struct.pack("Q8x", field) for field in fields)
    return stem, f"fmha_{stem}", arguments, grid, 512


def gfx1250_call(chip, query, key, value, output, logsumexp, causal):
    batch, heads, queries, dim = query.shape
    row, *outer = strides(query)
    pointers = [tensor.data_ptr() for tensor in (output, query, key, value, logsumexp)]
    heads_on_x = 4
    fields = [queries, row, 128 * row, *outer, heads // key.shape[1], *strides(key), heads_on_x, 1]
    fields += [key.shape[2], heads, *strides(value), *strides(output), 4 * queries]
    stem = "fmha_bf16_pertokenBf16_hd128_128x256" + "_mask" * causal
    arguments = struct.pack("<5Qf20IQ", *pointers, dim**-0.5, *fields, 0)
    return stem, stem, arguments, (heads, math.ceil(queries / 128), batch), 128


def run_aiter(source, product, query, key, value, causal, wave_order="lockstep"):
    chip, folder = FOLDERS[product]
    output, logsumexp = torch.full_like(query, NAN), torch.full(query.shape[:3], NAN)
    describe = gfx1250_call if chip == "gfx1250" else gfx9_call
    stem, name, arguments, grid, threads = describe(
        chip, query, key, value, output, logsumexp, causal
    )
    launches = launch(
        chip,
        (chip_directory(source, chip) / folder / f"{stem}.co").read_bytes(),
        f"_ZN5aiter{len(name)}{name}E",
        arguments,
        inputs={"query": query, "key": key, "value": value},
        outputs={"output": output, "logsumexp": logsumexp},
        grid=grid,
        block=(threads, 1, 1),
        wave_order=wave_order,
    )
    assert launches == [f"aiter::{name}"]
    return output, logsumexp


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"), [(512, 512), (200, 200), (1, 33), (257, 641), (777, 777)]
)
@pytest.mark.parametrize(("source", "product"), RELEASES)
def test_output_and_logsumexp(source, product, queries, keys, causal):
    inputs = random_inputs(queries=queries, keys=keys, dim=128)
    results = run_aiter(source, product, *inputs, causal)
    assert_accurate(results, *inputs, is_causal=causal, alignment="bottom_right")


@pytest.mark.parametrize(("source", "product"), RELEASES)
def test_batches_of_grouped_heads_stored_by_row(source, product):
    inputs = random_inputs(2, 4, queries=130, keys=100, key_heads=2, dim=128)
    inputs = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    assert_accurate(run_aiter(source, product, *inputs, causal=False), *inputs)


@pytest.mark.parametrize(("source", "product"), [("wheel", "gfx950"), ("checkout", "gfx1250")])
def test_they_rely_on_waves_keeping_pace(source, product):
    inputs = random_inputs(queries=512, dim=128)
    with pytest.raises(RuntimeError, match="a race"):
        run_aiter(source, product, *inputs, causal=True, wave_order="to_barrier")
    results = run_aiter(source, product, *inputs, causal=True, wave_order="paced")
    assert_accurate(results, *inputs, is_causal=True)
