"""A bundle holds all that a server runs, however it is asked for."""

import itertools
import json

import pytest
import torch

from support.bundles import bundle_specs
from support.server import Server
from support.steps import make_step
from torch_sdpa_rocm import explain, paged_attention, record
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator import store
from torch_sdpa_rocm.generator.kernel_list import read_kernel_list
from torch_sdpa_rocm.kernels.chips import CHIPS
from torch_sdpa_rocm.testing import emulate

MLA = {"heads": (16, 1), "dims": (576, 512), "is_latent": True}


def saved_names(path):
    return {spec.name for _, spec in read_kernel_list(path)}


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.architecture)
@pytest.mark.parametrize("dims", [(128, 128), (576, 512)], ids=str)
def test_the_paged_option_covers_every_kind_of_call(chip, dims):
    options = f"--dtype bf16 --head-dim {dims[0]}/{dims[1]} --paged query e4m3fn --small-pages"
    bundled = {spec.name for spec in bundle_specs(chip.architecture, options)}
    gpu = native.absent_gpu(chip.architecture, chip.is_amd, 128)
    outer = native.exchange_stand_in(gpu, 0)
    try:
        for group, rows, page_size, dtype, is_packed in itertools.product(
            (1, 8, 32, 64, 128), (1, 3, 100, 700), (1, 64), (torch.bfloat16, torch.float8_e4m3fn), (0, 1)
        ):  # fmt: skip
            query = torch.empty(2, rows, group, dims[0], dtype=torch.bfloat16)
            cache = torch.empty(1, 1, page_size, dims[0], dtype=dtype)
            call = {
                "block_table": torch.empty(2, 4096 // page_size, dtype=torch.int32),
                "key_lengths": torch.empty(2, dtype=torch.int32),
            }
            if is_packed:
                call |= {"cu_seqlens_q": torch.arange(3) * rows, "max_seqlen_q": rows}
            query = query.flatten(0, 1) if is_packed else query.transpose(1, 2)
            explained = explain(query, cache, cache[..., : dims[1]], "paged_attention", **call)
            assert set(explained.kernels) <= bundled
    finally:
        native.exchange_stand_in(*outer)
        native.clear_plans()
    for sizes in ("d576_dv0", "d512_dv64") if dims[0] == 576 else ("d128",):
        assert f"write_cache_bf16_{sizes}_pages_e4m3fn" in bundled


@pytest.mark.parametrize("architecture", ["gfx950", "sm_90"])
def test_the_command_that_a_miss_names_builds_the_kernel(architecture):
    for spec in bundle_specs(architecture, "--dtype bf16 --head-dim 128 576/512 --paged query"):
        options = store._precompile_command(architecture, spec).partition("--output DIR")[2]
        assert spec in bundle_specs(architecture, options), options


def test_a_recording_names_the_kernel_that_fills_the_cache(tmp_path):
    server = Server(0, heads=(4, 2), dims=(128, 128), page_size=16)
    server.schedule()
    with emulate("gfx950") as chip, record() as passes:
        server.attend()
    passes.save(tmp_path / "kernels.json")
    text = (tmp_path / "kernels.json").read_text()
    assert text.count('"write_cache"') == 1
    assert set(chip.launches) <= saved_names(tmp_path / "kernels.json")


@pytest.mark.parametrize("options", [{}, MLA], ids=["gqa", "mla"])
def test_a_recording_of_a_busy_server_covers_a_lone_sequence(tmp_path, options):
    busy, lone = (make_step([1] * n, [600] * n, **options)[0] for n in (2, 1))
    with emulate("gfx950"):
        with record() as passes:
            paged_attention(**busy)
        with record() as later:
            paged_attention(**lone)
    passes.save(tmp_path / "kernels.json")
    assert set(later[0].kernels) <= saved_names(tmp_path / "kernels.json") - {*passes[0].kernels}


def test_a_lone_mla_step_is_explained_by_the_kernel_that_it_runs():
    call, _ = make_step([1], [600], **MLA)
    tensors = [call.pop(name) for name in ("query", "key_cache", "value_cache")]
    native.clear_plans()
    native.set_kernel_check(lambda _, spec: "it is gone" if json.loads(spec)["packed"] else None)
    try:
        with emulate("gfx950"):
            explained = explain(*tensors, "paged_attention", **call)
    finally:
        native.set_kernel_check(store.why_missing)
        native.clear_plans()
    assert explained.kernels[0].startswith("mla_") and "tuned" not in explained.declined


@pytest.mark.parametrize(
    ("options", "kind"),
    [("128 --paged query", "fwd_hopper"), ("576/512 --paged e4m3fn", "mla_hopper")],
)
def test_hoppers_kernels_over_pages_build(options, kind):
    specs = bundle_specs("sm_90", f"--dtype bf16 --head-dim {options}")
    (spec,) = (spec for spec in specs if spec.kind == kind and spec.packed)
    assert store.find_kernel("sm_90", spec).threads == 384
