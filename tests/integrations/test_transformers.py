"""`attn_implementation="sdpa_rocm"` in tiny random models."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, masking_utils

import torch_sdpa_rocm
from support import aiter
from support.mock_hip import skip_unless_buildable
from support.models import DECODERS, batch, check_generation, check_training, running_on, tiny
from support.processes import run_python
from torch_sdpa_rocm import integrations
from torch_sdpa_rocm.integrations._transformers_attention import attend
from torch_sdpa_rocm.integrations._transformers_mask_tensor import RangeMask
from torch_sdpa_rocm.integrations._transformers_masks import make_mask
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate


@pytest.fixture(autouse=True)
def _registered():
    integrations.transformers.register()


@pytest.mark.parametrize("side", ["right", "left", "gaps"])
@pytest.mark.parametrize("family", DECODERS)
def test_decoders_train(family, side):
    check_training(tiny(family), **batch(side))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["right", "left", "unpadded"])
@pytest.mark.parametrize("family", DECODERS)
def test_decoders_generate(family, side, cache):
    inputs = batch(lengths=[7, 7]) if side == "unpadded" else batch(side, (5, 4))
    if (family, side) == ("llama4_text", "right"):
        # Else the last padded row is alone in its chunk, and eager attention lets it see all keys.
        inputs = batch(side, (6, 5))
    check_generation(tiny(family), cache_implementation=cache, **inputs)


@pytest.mark.parametrize("side", ["right", "left", "gaps"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("bert", {}), ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2})],
    ids=["bert", "modernbert"],
)
def test_encoders_train(family, options, side):
    check_training(tiny(family, AutoModel, **options), **batch(side))


@pytest.mark.parametrize(("side", "given"), [("right", "key_lengths"), ("left", "key_starts")])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss", "bert"])
def test_ordinary_padding_reaches_the_operator_as_lengths(family, side, given):
    calls = check_training(tiny(family, AutoModel), **batch(side))
    expected = [13, 4, 9] if side == "right" else [0, 9, 4]
    assert [call[given].tolist() for call in calls.arguments] == [expected] * 2
    assert not any("bias" in call for call in calls.arguments)
    assert not any(shape[-2:] == (13, 13) for shape in calls.shapes)


@pytest.mark.parametrize("side", ["right", "left"])
def test_rows_within_one_chunk_need_no_dense_mask(side):
    model = tiny("llama4_text", attention_chunk_size=13)
    assert not any("bias" in call for call in check_training(model, **batch(side)).arguments)
    check_generation(model, **batch("left", (11, 4)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_so_it_does_in_generation(cache):
    calls = check_generation(tiny("llama"), cache_implementation=cache, **batch("left"))
    assert all(
        call["key_starts"].tolist() == [0, 9, 4] and "bias" not in call for call in calls.arguments
    )


def test_gaps_take_one_row_of_bias():
    calls = check_training(tiny("llama"), **batch("gaps"))
    assert {call["bias"].shape for call in calls.arguments} == {(3, 1, 1, 13)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_chunked_prefill(family, cache):
    check_generation(
        tiny(family), prefill_chunk_size=10, cache_implementation=cache, **batch("left")
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packing_by_position_ids(family):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 0, 1, 2]])
    inputs = {"input_ids": torch.randint(3, 99, (1, 13)), "position_ids": positions}
    calls = check_training(tiny(family), positions >= 0, use_cache=False, **inputs)
    assert [call["cu_seqlens_q"].tolist() for call in calls.arguments] == [[0, 3, 10, 13]] * 2


@pytest.mark.parametrize(
    "checkpointing", [{"use_reentrant": True}, {"use_reentrant": False}], ids=str
)
def test_gradient_checkpointing(checkpointing):
    model = tiny("bert", AutoModel, hidden_dropout_prob=0, attention_probs_dropout_prob=0).train()
    model.gradient_checkpointing_enable(checkpointing)
    calls = check_training(model, **batch())
    assert not any("bias" in call for call in calls.arguments)


def test_dropout_applies_in_training_alone():
    model, inputs = tiny("llama", attention_dropout=0.5), batch()
    for is_training in (True, False):
        with running_on(model.train(is_training), "sdpa_rocm") as calls:
            model(**inputs)
        assert {call["dropout_p"] for call in calls.arguments} == {0.5 * is_training}


def test_a_custom_4d_mask_passes_through():
    inputs = batch()
    live = inputs["attention_mask"].bool()
    mask = torch.randn(3, 1, 13, 13).masked_fill(~live[:, None, None], torch.finfo().min)
    check_training(tiny("llama"), live, input_ids=inputs["input_ids"], attention_mask=mask)


PATTERNS = {
    "causal": masking_utils.causal_mask_function,
    "bidirectional": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "two_sided_window": masking_utils.sliding_window_bidirectional_mask_function(2),
    "overlay": masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, k: k == 9),
    "narrowed": masking_utils.and_masks(lambda b, h, q, k: k != 5, masking_utils.causal_mask_function),
}  # fmt: skip


@pytest.mark.parametrize("offsets", [(0, 0), (6, 0), (4, 1), (torch.tensor(5), 2)], ids=str)
@pytest.mark.parametrize("side", ["right", "left", "gaps"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_model_that_computes_with_the_mask_sees_its_values(pattern, side, offsets):
    arguments = (
        3,
        4,
        10,
        *offsets,
        PATTERNS[pattern],
        batch(side, (10, 4, 9))["attention_mask"].bool(),
    )
    mask = make_mask(*arguments)
    expected = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
    assert isinstance(mask.to("cpu").contiguous(), RangeMask) == (
        pattern not in ("overlay", "narrowed")
    )
    for use in (
        lambda m: m,
        lambda m: ~m[:, 0],
        lambda m: m.to(torch.float32),
        lambda m: m.mT,
        lambda m: torch.cat([m, m]),
    ):
        assert torch.equal(use(mask), use(expected))


def test_a_model_that_is_not_written_for_sdpa_sees_eagers_mask():
    """DeepSeek-V4 extends the mask with `zeros_like` and -inf, which in bool means the opposite."""
    model, inputs = tiny("gpt_oss"), batch("left")
    arguments = model.config, torch.ones(3, 13, 32), inputs["attention_mask"], None
    masks = []
    for implementation in ("sdpa_rocm", "eager"):
        model.set_attn_implementation(implementation)
        masks.append(masking_utils.create_causal_mask(*arguments) + 0)
    torch.testing.assert_close(*masks, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["trace", "export", "strict export"])
def test_a_recorded_model_does_not_keep_its_examples_padding(tracer):
    class States(torch.nn.Sequential):
        def forward(self, tokens, mask):
            return self[0](tokens, mask)[0]

    model = States(tiny("bert", AutoModel))
    example, padded = (
        tuple(inputs.values()) for inputs in (batch(lengths=[13] * 3), batch("gaps"))
    )
    if tracer == "trace":
        recorded = torch.jit.trace(model, example, check_trace=False)
    else:
        recorded = torch.export.export(model, example, strict=tracer != "export").module()
    torch.testing.assert_close(recorded(*padded), model(*padded))


def test_what_cannot_be_served_is_refused():
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        make_mask(1, 4, 4)[0, 0, 0, 3] = True
    with pytest.raises(ValueError, match="Identity selects keys by `indices`"):
        attend(torch.nn.Identity(), *torch.ones(3, 1, 1, 1, 8), None, indices=torch.ones(1))
    with pytest.raises(ValueError, match="BloomForCausalLM computes attention by itself"):
        AutoModelForCausalLM.from_config(
            transformers.BloomConfig(n_layer=1, vocab_size=9), attn_implementation="sdpa_rocm"
        )


@pytest.mark.parametrize("queries", [1, 6])
def test_without_a_mask_the_flags_decide(queries):
    query, (key, value) = torch.randn(1, 2, queries, 8), torch.randn(2, 3, 2, 6, 8)
    window = make_mask(3, queries, 6, 6 - queries, 0, PATTERNS["window"])
    for flags, mask in [({"sliding_window": 3}, window.clone()), ({"is_causal": False}, None)]:
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)
        found, _ = attend(torch.nn.Identity(), query, key, value, None, **flags)
        torch.testing.assert_close(found.transpose(1, 2), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generation_with_a_compiled_step(device):
    torch.compiler.reset()
    settings = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        settings = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        settings._compile_all_devices = True
    with torch.device(device):
        model, inputs = tiny("llama"), batch("left") | {"max_new_tokens": 8, "min_new_tokens": 8}
    frames = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = model.generate(**inputs, cache_implementation="static", compile_config=settings)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == frames + 1
    assert torch.equal(found, model.generate(**inputs))


@pytest.mark.gpu
def test_the_host_waits_once_however_many_layers():
    with torch.device("cuda"):
        model, inputs = tiny("llama", num_hidden_layers=6), batch("left")
    model(**inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            model(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1


@pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
def test_training_and_generation_under_emulation(chip, monkeypatch):
    skip_unless_buildable(chip)
    monkeypatch.setenv("AITER_ASM_DIR", str(aiter.wheel_directory()))
    model = tiny("llama", head_dim=128, initializer_range=0.1).bfloat16()
    inputs = batch("left", (200, 70))
    with emulate(chip) as training:
        check_training(model, tolerance=0.03, **inputs)
    with emulate(chip) as generating, running_on(model, "sdpa_rocm"):
        result = model.generate(
            **inputs,
            max_new_tokens=3,
            min_new_tokens=3,
            return_dict_in_generate=True,
            output_logits=True,
        )
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    with running_on(model, "eager"):
        expected = model(result.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[
            :, -3:
        ]
    assert (torch.stack(result.logits, 1) - expected).norm() <= 0.03 * expected.float().norm()

    assert any("aiter" in name for name in generating.launches) == (chip != "gfx1250")
    assert generating.launches[-1].startswith("decode")
    assert any(name.startswith("bwd") for name in training.launches)


@pytest.mark.sampled
def test_sinks_are_fused(backend):
    model = tiny("gpt_oss", head_dim=64, initializer_range=0.1, num_local_experts=1).bfloat16()
    with torch_sdpa_rocm.record() as passes:
        calls = check_training(model, tolerance=0.03, **batch())
    assert [run.direction for run in passes] == ["forward"] * 2 + ["backward"] * 2
    assert all("sinks" in run.call and run.backend == backend.name for run in passes)
    assert all(call["sinks"].shape == (4,) for call in calls.arguments)


@pytest.mark.sampled
def test_heads_of_512(backend):
    options = {"layer_types": ["full_attention"], "num_hidden_layers": 1, "head_dim": 16}
    options |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    model = tiny("gemma4_text", hidden_size_per_layer_input=0, **options)
    with torch_sdpa_rocm.record() as passes:
        calls = check_training(model, **batch("left"))
    assert [call["query"].shape[3] for call in calls.arguments] == [512]
    assert [run.backend for run in passes] == [backend.name] * 2


def test_transformers_is_needed_only_to_register():
    result = run_python("""
        import sys
        sys.modules["transformers"] = None
        import torch_sdpa_rocm
        torch_sdpa_rocm.integrations.transformers.register()
    """)
    assert "pip install 'torch_sdpa_rocm[transformers]'" in result.stderr.splitlines()[-1]
