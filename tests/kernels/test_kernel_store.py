"""The disk cache, bundles, and the command that builds them."""

import dataclasses
import json
import shlex
import warnings

import pytest
import triton

from support.checks import check_call, random_inputs
from support.compiler_faults import plant
from support.permissions import locked
from support.processes import WITHOUT_TRITON, finish, run_command, run_python, start
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator import installed_triton, kernel, store
from torch_sdpa_rocm.generator.kernel import read_kernel, write_kernel
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel

ORDERING = KernelSpec("bf16", 0, 0, kind="order_by_length")
SPEC = KernelSpec("bf16", 64, 64)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """An empty cache and no bundle. Lists the kernels that get built."""
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SDPA_ROCM_BUNDLE_DIR", raising=False)
    built = []

    def build(*request, original=store.build_kernel):
        built.append(request)
        return original(*request)

    monkeypatch.setattr(store, "build_kernel", build)
    return built


def test_cache_is_keyed_on_spec_target_compiler_and_sources(builds, monkeypatch):
    first = find_kernel("gfx942", SPEC)
    assert find_kernel("gfx942", SPEC) == first and len(builds) == 1
    find_kernel("gfx942", KernelSpec("fp16", 64, 64))
    find_kernel("gfx950", SPEC)
    monkeypatch.setattr(store, "compiler_identity", lambda: "triton-other")
    find_kernel("gfx942", SPEC)
    assert store.stale_caches() == []
    monkeypatch.setattr(store, "source_digest", lambda: "0" * 64)
    find_kernel("gfx942", SPEC)
    assert len(builds) == 5 and len(store.stale_caches()) == 1


@pytest.mark.parametrize(
    "file", ["kernels/common/mask.py", "generator/compiler.py", "generator/tiles/a.csv"]
)
def test_digest_follows_the_sources(monkeypatch, tmp_path, file):
    monkeypatch.setattr(kernel, "PACKAGE", tmp_path)
    path = tmp_path / file
    path.parent.mkdir(parents=True)
    digests = set()
    for text in ("one", "two"):
        path.write_text(text)
        digests.add(kernel.source_digest.__wrapped__())
    assert len(digests) == 2


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_entry_is_rebuilt(builds, monkeypatch, tmp_path, kept):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    first = find_kernel("gfx942", SPEC)
    assert not (tmp_path / "triton").exists()
    (entry,) = tmp_path.rglob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:kept])
    with pytest.warns(UserWarning, match="is damaged"):
        assert find_kernel("gfx942", SPEC) == first
    assert read_kernel(entry) == first


def test_a_triton_setting_that_stops_the_build_is_named(tmp_path):
    # fp32 has no tuned kernel, whose failure one worker might report before another's stops them.
    options = "--arch", "gfx942", "--dtype", "fp32", "--output", tmp_path
    result = run_command("precompile", *options, TRITON_INTERPRET=1)
    assert result.returncode == 1 and "TRITON_INTERPRET" in result.stderr.splitlines()[-1]


def test_an_unwritable_cache_only_warns(builds, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="sdpa_rocm") as caught:
        assert find_kernel("gfx942", SPEC).name == SPEC.name
    assert "set SDPA_ROCM_CACHE_DIR" in str(caught[-1].message)


def test_eight_processes_fill_one_cache(tmp_path):
    program = f"""
import hashlib, pathlib, time
from torch_sdpa_rocm.generator import spec, store
ready = pathlib.Path({str(tmp_path)!r})
(ready / f"{{time.time_ns()}}.ready").touch()
deadline = time.time() + 300
while len(list(ready.glob("*.ready"))) < 8 and time.time() < deadline:
    time.sleep(0.01)
print(hashlib.sha256(store.find_kernel("gfx942", spec.{SPEC!r}).code).hexdigest())
"""
    folders = {"SDPA_ROCM_CACHE_DIR": tmp_path / "cache", "TRITON_CACHE_DIR": tmp_path / "triton"}
    processes = [start("-c", program, SDPA_ROCM_BUNDLE_DIR="", **folders) for _ in range(8)]
    results = [finish(process) for process in processes]
    assert {(result.returncode, result.stderr) for result in results} == {(0, "")}
    assert len({result.stdout for result in results}) == 1
    (entry,) = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert read_kernel(entry).name == SPEC.name


def test_a_bundle_from_another_compiler_is_used_and_left_alone(builds, monkeypatch, tmp_path):
    foreign = dataclasses.replace(find_kernel("gfx942", SPEC), compiler="triton-other")
    path = write_kernel(tmp_path / "bundle", foreign)
    monkeypatch.setenv("SDPA_ROCM_BUNDLE_DIR", str(tmp_path / "bundle"))
    assert find_kernel("gfx942", SPEC) == foreign
    find_kernel("gfx950", SPEC)
    assert list((tmp_path / "bundle").rglob("*.kernel")) == [path]


@pytest.mark.parametrize(
    ("change", "complaint"), [({"sources": "0"}, "is stale"), ({"architecture": "gfx950"}, "holds")]
)
def test_an_unfit_bundle_is_reported_and_skipped(builds, monkeypatch, tmp_path, change, complaint):
    good = find_kernel("gfx942", SPEC)
    bundle = tmp_path / "bundle"
    place = write_kernel(bundle, good)
    write_kernel(bundle, dataclasses.replace(good, **change)).replace(place)
    monkeypatch.setenv("SDPA_ROCM_BUNDLE_DIR", str(bundle))
    with pytest.warns(UserWarning, match=complaint):
        assert find_kernel("gfx942", SPEC) == good
    result = run_command("info")
    assert result.returncode == 1 and complaint in result.stdout


def test_a_missing_bundle_is_reported(builds, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_BUNDLE_DIR", str(tmp_path / "typo"))
    with pytest.warns(UserWarning, match="typo is no folder"):
        find_kernel("gfx942", SPEC)


@pytest.mark.parametrize("inside", ["", "below"])
@pytest.mark.parametrize("setting", ["SDPA_ROCM_BUNDLE_DIR", "SDPA_ROCM_CACHE_DIR"])
def test_a_folder_that_cannot_be_entered_is_reported(
    builds, monkeypatch, tmp_path, setting, inside
):
    folder = tmp_path / "locked" / inside
    folder.mkdir(parents=True)
    monkeypatch.setenv(setting, str(folder))
    with locked(tmp_path / "locked"):
        with pytest.warns(UserWarning, match="sdpa_rocm") as caught:
            assert find_kernel("gfx942", ORDERING).name == ORDERING.name
        assert store.stale_caches() == []
    assert setting in str(caught[-1].message) and str(folder) in str(caught[-1].message)


def test_a_call_goes_on_without_a_bundle_that_cannot_be_entered(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_BUNDLE_DIR", str(tmp_path / "bundle"))
    (tmp_path / "bundle").mkdir()
    native.clear_plans()
    with locked(tmp_path), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "sdpa_rocm: SDPA_ROCM_BUNDLE_DIR")
        check_call(*random_inputs(queries=40))
    reported = any("no folder that can be entered" in str(w.message) for w in caught)
    assert reported == (backend.name == "generated")


def test_the_version_read_from_tritons_files_is_the_one_that_compiles():
    assert installed_triton.triton_release() == triton.__version__
    assert store.build_kernel("gfx942", ORDERING).compiler == installed_triton.compiler_identity()


def test_an_old_triton_is_refused_by_name(builds, monkeypatch, tmp_path):
    program = """
    import pathlib, triton
    read, triton.__version__ = pathlib.Path.read_text, "3.6.0+rocm"
    pathlib.Path.read_text = lambda path, **options: (
        "__version__ = '3.6.0'" if str(path) == triton.__file__ else read(path, **options)
    )
    """
    plant(monkeypatch, tmp_path, program)
    with pytest.raises(RuntimeError, match=r"gfx1250 need Triton 3.7 or later, found 3.6.0\+rocm"):
        find_kernel("gfx1250", SPEC)


@pytest.mark.parametrize(
    "spec",
    [
        KernelSpec("fp16", 48, 32, "softcap", "fp16", "keys"),
        KernelSpec(
            "fp16", 32, 32, "scaled", kind="decode", pages="e4m3fn", small_pages=True, rows=16
        ),
    ],
    ids=lambda spec: spec.name,
)
def test_a_miss_without_triton_names_the_command_that_mends_it(tmp_path, spec):
    program = WITHOUT_TRITON + (
        "from torch_sdpa_rocm.generator import spec, store\n"
        f"print(store.find_kernel('gfx950', spec.{spec!r}).name)"
    )
    missed = run_python(program, SDPA_ROCM_BUNDLE_DIR=tmp_path)
    command = shlex.split(missed.stderr.splitlines()[-1])
    assert command[:4] == ["python", "-m", "torch_sdpa_rocm", "precompile"], missed.stderr
    assert run_command(*command[3:]).returncode == 0
    assert run_python(program, SDPA_ROCM_BUNDLE_DIR=tmp_path).stdout == f"{spec.name}\n"


def test_a_bundle_serves_training_without_triton(tmp_path):
    options = ["--arch", "gfx942", "--dtype", "bf16", "--head-dim", "32", "--backward", "--varlen"]
    assert run_command("precompile", *options, "--output", tmp_path).returncode == 0
    program = """
import torch, torch_sdpa_rocm
tokens, offsets = torch.ones(3, 4, 1, 32).bfloat16().unbind(), torch.tensor([0, 4])
with torch_sdpa_rocm.testing.emulate("gfx942") as chip:
    for tensor in tokens[::-1]:
        tensor.requires_grad_()
        torch_sdpa_rocm.varlen_attention(*tokens, offsets, offsets, 4, 4)[0].sum().backward()
    print(len(set(chip.launches)))
    torch_sdpa_rocm.varlen_attention(*tokens, offsets, offsets, 4, 4, dropout_p=0.5)
"""
    result = run_python(WITHOUT_TRITON + program, SDPA_ROCM_BUNDLE_DIR=tmp_path)
    assert result.stdout == "6\n" and "--dropout --varlen --dtype bf16" in result.stderr


def test_default_bundle(tmp_path):
    result = run_command("precompile", "--arch", "gfx942", "--output", tmp_path, "--json")
    assert result.returncode == 0 and "| 40/40 [" in result.stderr
    shapes = [f"{dtype}_d{dim}" for dtype in ("bf16", "fp16") for dim in (64, 128)]
    decode = "decode_{}_scaled_rows16", "decode_{}_scaled_rows64", "decode_combine_{}"
    decode += "decode_stream_{}_scaled_rows16", "decode_few_heads_{}_scaled_rows16"
    decode += ("decode_combine_rows_{}",)
    names = [f"fwd_{shape}" for shape in shapes]
    names += [name.format(shape) for shape in shapes for name in decode]
    names += [
        "order_by_length",
        "asm_prepare",
        "asm_finish_bf16_d128",
        "asm_finish_bf16_d192_dv128",
    ]
    names += [f"fwd_{kind}_{shape}" for kind in ("pingpong", "narrow") for shape in shapes]
    files = [f"{tmp_path}/gfx942/{name}.kernel" for name in names]
    assert sorted(json.loads(result.stdout)["kernels"]) == sorted(files)
    report = json.loads(run_command("info", "--json", SDPA_ROCM_BUNDLE_DIR=tmp_path).stdout)
    assert report["bundle"]["kernels"] == {"gfx942": 40}
