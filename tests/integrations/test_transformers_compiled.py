"""Models that are compiled whole or captured, where nothing knows a batch's padding beforehand."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from transformers import AutoModel, masking_utils

import torch_sdpa_rocm
from support.mock_hip import skip_unless_buildable
from support.models import assert_near, batch, flattened, tiny, with_gradients
from torch_sdpa_rocm.integrations import _transformers_deferred, _transformers_tracing
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
POSITIONS = {"return_flash_attn_kwargs": False}
COLLATING = {
    "offsets": {},
    "positions": POSITIONS,
    "seq_idx": POSITIONS | {"return_position_ids": False, "return_seq_idx": True},
}
# Each has 19 tokens, which is no other size of the models.
LENGTHS = [(5, 10, 4), (19,), (1,) * 19, (2, 17)]


class Compiler:
    """Counts Dynamo's graphs, and notes the shape of each plain tensor in both passes."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs, self.shapes = 0, set()

    def __call__(self, graph, inputs):
        self.graphs += 1
        return aot_autograd(fw_compiler=self.note)(graph, inputs)

    def note(self, graph, inputs):
        values = (node.meta.get("val") for node in graph.graph.nodes)
        self.shapes |= {str(list(v.shape)[-2:]) for v in values if isinstance(v, torch.Tensor)}
        return make_boxed_func(graph)


def on_eager(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    return model


def with_plain_experts(family, **options):
    """The default way of running experts compiles in bf16 alone."""
    options |= {"experts_implementation": "batched_mm"} if family == "gpt_oss" else {}
    return tiny(family, AutoModel, **options)


def packed(lengths, marking, **options):
    inputs, documents = flattened(lengths, **COLLATING[marking])
    del inputs["labels"]
    return inputs | options, documents


def check(model, found, expected, tolerance=1e-4):
    """`found` and `expected` compute from the model, and from its copy on eager attention."""
    reference = on_eager(model)
    with torch_sdpa_rocm.record() as passes:
        outcome = with_gradients(model, found())
    for ours, eager in zip(outcome, with_gradients(reference, expected(reference)), strict=True):
        assert_near(ours, eager, tolerance)
    assert {run.direction for run in passes} == {"forward", "backward"}
    return passes


def check_padded(model, run, inputs, tolerance=1e-4):
    live = inputs.get("attention_mask", inputs["input_ids"]).bool()
    return check(model, lambda: run(**inputs)[0][live], lambda m: m(**inputs)[0][live], tolerance)


def check_packed(model, run, inputs, documents, tolerance=1e-4):
    def apart(reference):
        return torch.cat([reference(input_ids=tokens)[0][0] for tokens in documents])

    return check(model, lambda: run(**inputs)[0].flatten(0, 1), apart, tolerance)


def check_sequences(passes, lengths):
    """The kernels got no empty sequence, and the longest's own length."""
    assert {(run.operator, run.sizes) for run in passes} == {
        ("varlen_attention", (len(lengths), max(lengths), max(lengths)))
    }


@DEVICES
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_padding_needs_one_graph_and_no_dense_mask(family, device):
    with torch.device(device):
        model, compiler = with_plain_experts(family), Compiler()
        batches = {side: batch(side) for side in ("left", "right", "gaps")}
        batches["none"] = batch(lengths=[13] * 3)
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for side, inputs in batches.items():
        passes = check_padded(model, compiled, inputs)
        with_bias = {run.direction for run in passes if "bias" in run.call}
        assert with_bias == {"gaps": {"forward", "backward"}, "right": {"backward"}}.get(
            side, set()
        )
        assert any("window" in run.call for run in passes)
    assert compiler.graphs == 1 and "[13, 13]" not in compiler.shapes


@DEVICES
@pytest.mark.parametrize(("family", "use_cache"), [("mistral", False), ("gemma2", True)])
def test_no_mask_at_all_is_no_flattened_batch(family, use_cache, device):
    with torch.device(device):
        model, compiler, tokens = tiny(family, AutoModel), Compiler(), torch.randint(3, 99, (3, 13))
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    passes = check_padded(model, compiled, {"input_ids": tokens, "use_cache": use_cache})
    assert all(run.operator == "attention" and "bias" not in run.call for run in passes)
    assert "[13, 13]" not in compiler.shapes


@DEVICES
@pytest.mark.parametrize(
    ("family", "marking", "use_cache"),
    [
        ("gpt_oss", "positions", False),
        ("gemma2", "positions", True),
        ("mistral", "seq_idx", False),
        ("llama", "seq_idx", True),
    ],
)
def test_any_documents_need_one_graph_and_one_wait(family, marking, use_cache, device, monkeypatch):
    with torch.device(device):
        model, compiler = with_plain_experts(family), Compiler()
        batches = [packed(lengths, marking, use_cache=use_cache) for lengths in LENGTHS]
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    waits, read = [], _transformers_deferred.read_offsets
    monkeypatch.setattr(
        _transformers_deferred, "read_offsets", lambda x: waits.append(x) or read(x)
    )
    for lengths, (inputs, documents) in zip(LENGTHS, batches, strict=True):
        check_sequences(check_packed(model, compiled, inputs, documents), lengths)
    assert compiler.graphs == 1 and "[19, 19]" not in compiler.shapes
    # GPT-OSS has a mask for each kind of layer.
    assert 1 <= len(waits) / len(LENGTHS) <= (2 if family == "gpt_oss" else 1)


@DEVICES
@pytest.mark.parametrize("marking", ["offsets", "positions", "padding"])
def test_new_sizes_need_no_third_graph(marking, device):
    with torch.device(device):
        model, compiler = tiny("mistral", AutoModel, num_hidden_layers=1), Compiler()
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for lengths in [(5, 10, 4), (12, 9), (7, 3, 3, 14), (2, 40)]:
        if marking == "padding":
            with torch.device(device):
                inputs = batch("left", lengths) | {"use_cache": False}
            check_padded(model, compiled, inputs)
        else:
            with torch.device(device):
                inputs, documents = packed(lengths, marking, use_cache=False)
            check_sequences(check_packed(model, compiled, inputs, documents), lengths)
    assert compiler.graphs == 2 and "[19, 19]" not in compiler.shapes


def test_offsets_that_do_not_fit_fail_an_assertion():
    model, (inputs, _) = tiny("llama", num_hidden_layers=1), packed(LENGTHS[0], "offsets")
    compiled = torch.compile(model, fullgraph=True, backend=Compiler())
    with pytest.raises(RuntimeError, match="cu_seq_lens_k must rise from 0"):
        compiled(**inputs | {"cu_seq_lens_k": inputs["cu_seq_lens_k"] - 1})


def test_chunked_attention_compiles_and_refuses_documents():
    model = tiny("llama4_text", AutoModel, num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend=Compiler())
    check_packed(model, compiled, *packed((19,), "positions"))
    with pytest.raises(RuntimeError, match="attends in chunks of 4"):
        compiled(**packed((2, 17), "positions")[0])


def test_an_encoders_two_sided_window():
    options = {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}
    model, compiler = tiny("modernbert", AutoModel, **options), Compiler()
    check_padded(model, torch.compile(model, fullgraph=True, backend=compiler), batch())
    assert "[13, 13]" not in compiler.shapes


def test_two_models_with_other_windows():
    compiler = Compiler()
    for window in (5, 3):
        model = tiny("mistral", AutoModel, num_hidden_layers=1, sliding_window=window)
        compiled = torch.compile(model, fullgraph=True, backend=compiler)
        check_padded(model, compiled, batch() | {"use_cache": False})


def test_documents_in_rows_under_checkpointing():
    model = tiny("gpt_neox", AutoModel).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    inputs, documents = packed((5, 4, 2, 7), "positions")
    inputs = {name: tensor.view(2, 9) for name, tensor in inputs.items()} | {"use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    check_sequences(check_packed(model, compiled, inputs, documents), (5, 4, 2, 7))


def test_layers_compiled_one_by_one_never_wait(monkeypatch):
    model, compiler = tiny("llama", AutoModel), Compiler()
    for layer in model.layers:
        layer.self_attn.compile(fullgraph=True, backend=compiler)
    monkeypatch.delattr(_transformers_deferred, "read_offsets")
    inputs, _ = packed(LENGTHS[0], "positions", use_cache=False)
    with torch_sdpa_rocm.record() as passes:
        model(**inputs)
    check_sequences(passes, LENGTHS[0])
    with torch_sdpa_rocm.record() as passes:
        model(inputs["input_ids"], use_cache=False)
    assert [run.operator for run in passes] == ["attention"] * 2


@DEVICES
def test_a_static_cache_with_a_window(device):
    with torch.device(device):
        model, compiler = tiny("gemma2", AutoModel), Compiler()
        inputs, steps = batch("left"), torch.randint(3, 99, (3, 3, 1))
    outputs = []
    for run in (torch.compile(model, fullgraph=True, backend=compiler), on_eager(model)):
        cache = transformers.StaticCache(model.config, max_cache_len=17)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
        with torch.no_grad():
            states = [
                run(tokens, mask, past_key_values=cache)[0][:, -1]
                for tokens in (inputs["input_ids"], *steps)
            ]
        outputs.append(torch.stack(states))
    assert_near(*outputs)
    assert not compiler.shapes & {"[13, 13]", "[13, 17]"}


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", None),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("marking", ["positions", "padding"])
def test_inductor(marking, device, mode, request):
    """In bf16 and over 128 tokens, forward keeps a residual for the tuned backward kernels."""
    torch.compiler.reset()
    with torch.device(device):
        model = tiny("mistral", AutoModel, num_hidden_layers=1, head_dim=64, initializer_range=0.1)
    model, options = model.bfloat16(), {"use_cache": False}
    is_thorough = device == "cuda" or request.config.getoption("full")
    backend = "inductor" if is_thorough else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend, mode=mode)
    reference = on_eager(model)
    for side, lengths in [("left", (300, 20)), ("gaps", (150, 170)), ("right", (1, 200, 119))] * 2:
        with torch.device(device):
            inputs = (
                packed(lengths, marking)[0] if marking != "padding" else batch(side, (300, 140))
            )
        live = inputs.get("attention_mask", inputs["input_ids"]).bool()
        model.zero_grad()  # A replay overwrites the last gradients.
        found = with_gradients(model, compiled(**inputs, **options)[0][live])
        expected = with_gradients(reference, reference(**inputs, **options)[0][live])
        for ours, eager in zip(found, expected, strict=True):
            assert_near(ours, eager, 0.03)


@pytest.mark.parametrize(
    "device", [AMD_ARCHITECTURES[0], pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_tuned_kernels_run_both_passes(device):
    with torch.device("cuda" if device == "cuda" else "cpu"):
        model = tiny("llama", AutoModel, num_hidden_layers=1, head_dim=128, initializer_range=0.1)
        padded, flat = batch("left", (300, 70)), packed((290, 30), "positions")
    compiled = torch.compile(model.bfloat16(), fullgraph=True, backend=Compiler())
    if device != "cuda":
        skip_unless_buildable(device)
    with contextlib.nullcontext() if device == "cuda" else emulate(device):
        passes = check_padded(model, compiled, padded, 0.03)
        passes += check_packed(model, compiled, *flat, 0.03)
    assert [run.tier for run in passes] == ["tuned"] * 4


def test_an_exported_program_needs_only_the_public_operators():
    class States(torch.nn.Sequential):
        def forward(self, tokens, positions):
            return self[0](tokens, position_ids=positions, use_cache=False)[0]

    model = States(tiny("mistral", AutoModel, num_hidden_layers=1))
    example, other = (tuple(packed(lengths, "positions")[0].values()) for lengths in LENGTHS[1::2])
    program = torch.export.export(model, example, strict=True)
    assert "sdpa_rocm.varlen_attention" in str(program.graph)
    assert "_sdpa_rocm_transformers" not in str(program.graph)
    torch.testing.assert_close(program.module()(*other), model(*other))


def captured(run, inputs, monkeypatch):
    """Gives a function that replays `run`. On the CPU it only behaves as during a capture."""
    if inputs["input_ids"].is_cpu:
        for module in (_transformers_tracing, _transformers_deferred):
            monkeypatch.setattr(module, "is_captured", lambda tensor: True)
        monkeypatch.setattr(masking_utils, "is_tracing", lambda tensor=None: True)
        return lambda **others: run(**others)[0]
    run(**inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        states = run(**inputs)[0]

    def replay(**others):
        for name, tensor in others.items():
            if isinstance(tensor, torch.Tensor):
                inputs[name].copy_(tensor)
        graph.replay()
        return states

    return replay


@torch.no_grad()
@DEVICES
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("marking", [*COLLATING, "compiled positions"])
def test_a_captured_model_follows_the_documents(marking, use_cache, device, monkeypatch):
    kind = marking.split()[-1]
    all_lengths = [(7, 6, 6), (1, 1, 17), (5, 10, 4)] if kind == "offsets" else LENGTHS
    with torch.device(device):
        # A cache with a window copies from the host, which no capture allows.
        model = tiny("llama" if use_cache else "mistral", AutoModel, num_hidden_layers=1)
        batches = [packed(lengths, kind, use_cache=use_cache) for lengths in all_lengths]
    reference = on_eager(model)
    run = model if kind == marking else torch.compile(model, fullgraph=True, backend=Compiler())
    with torch_sdpa_rocm.record() as passes:
        replay = captured(run, copy.deepcopy(batches[0][0]), monkeypatch)
        for inputs, documents in batches:
            expected = torch.cat([reference(tokens)[0] for tokens in documents], 1)
            assert_near(replay(**inputs), expected)
    assert {run.operator for run in passes} == {"varlen_attention"}


@torch.no_grad()
@DEVICES
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_model_follows_the_padding(is_compiled, device, monkeypatch):
    with torch.device(device):
        model = tiny("mistral", AutoModel, num_hidden_layers=1, use_cache=False)
        batches = [batch(lengths=[13] * 3), batch("left"), batch("gaps"), batch("right")]
    reference = on_eager(model)
    run = torch.compile(model, fullgraph=True, backend=Compiler()) if is_compiled else model
    replay = captured(run, copy.deepcopy(batches[0]), monkeypatch)
    for inputs in batches:
        live = inputs["attention_mask"].bool()
        assert_near(replay(**inputs)[live], reference(**inputs)[0][live])


@torch.no_grad()
@DEVICES
def test_a_captured_model_without_a_mask(device, monkeypatch):
    with torch.device(device):
        model, (example, tokens) = tiny("mistral", AutoModel), torch.randint(3, 99, (2, 3, 13))
    expected = on_eager(model)(tokens)[0]
    with torch_sdpa_rocm.record() as passes:
        replay = captured(model, {"input_ids": example, "use_cache": False}, monkeypatch)
        assert_near(replay(input_ids=tokens, use_cache=False), expected)
    assert passes and all(run.operator == "attention" and "bias" not in run.call for run in passes)
