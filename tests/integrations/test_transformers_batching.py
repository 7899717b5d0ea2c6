"""transformers' continuous batching on "sdpa_rocm", against each request alone on eager attention."""

import contextlib

import pytest
import torch
import transformers
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.model_runner import ModelRunner

from support.mock_hip import skip_unless_buildable
from support.models import tiny
from torch_sdpa_rocm import record
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate

TOKENS = 7
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
layers_update_the_cache = pytest.mark.skipif(VERSION < (5, 25), reason="needs transformers 5.25")


def prompts_of(lengths=(21, 3, 9, 14, 1)):
    prompts = [torch.randint(3, 99, [length]).tolist() for length in lengths]
    return [*prompts, prompts[0][:17] + prompts[1]]  # It finds its first pages in the cache.


def generate(model, prompts, **options):
    options = {"num_blocks": 40, "max_batch_tokens": 12, "max_requests_per_batch": 4} | options
    fields = ContinuousBatchingConfig.__dataclass_fields__
    options["page_size" if "page_size" in fields else "block_size"] = 8
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(return_logprobs=True, **options),
        progress_bar=False,
    )
    return list(results.values())


def check(model, tolerance=1e-4, **options):
    """Gives the operators that ran."""
    prompts = prompts_of()
    with record() as passes:
        results = generate(model, prompts, **options)
    assert model.config._attn_implementation == "sdpa_rocm"
    assert sorted(result.prompt_ids for result in results) == sorted(prompts)
    model.set_attn_implementation("eager")
    for result in results:
        assert result.error is None and len(result.generated_tokens) == TOKENS
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=model.device)
        expected = model(tokens[:, :-1]).logits[0, -TOKENS:].log_softmax(-1).max(-1)
        assert result.generated_tokens == expected.indices.tolist()
        assert result.logprobs == pytest.approx(expected.values.tolist(), abs=tolerance)
    return passes


def operators_of(passes):
    return {run.operator for run in passes}


@pytest.mark.parametrize("has_table", [False, True])
def test_full_attention_reads_the_cache_in_place(has_table, monkeypatch):
    def refuse(*arguments, **keywords):
        raise AssertionError("the cache was gathered")

    monkeypatch.setattr(torch, "index_select", refuse)
    passes = check(tiny("llama"), **({} if has_table else {"max_blocks_per_request": 0}))
    assert "paged_attention" in operators_of(passes)
    # transformers' table has a fixed width. Otherwise it is as wide as the step needs.
    widths = {run.sizes[2] for run in passes if run.operator == "paged_attention"}
    assert (max(widths) > 32) == has_table


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_windows_soft_caps_and_sinks(family):
    assert ("paged_attention" in operators_of(check(tiny(family)))) == (family != "mistral")


@layers_update_the_cache
def test_latents_are_expanded_by_the_model():
    assert "paged_attention" not in operators_of(check(tiny("deepseek_v3")))


def pytest_generate_tests(metafunc):
    if "is_compiled" in metafunc.fixturenames:
        metafunc.parametrize("is_compiled", [False, True][: 1 + metafunc.config.getoption("full")])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_padded_steps(family, is_compiled, monkeypatch):
    options = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32}
    if is_compiled:
        torch.compiler.reset()
        compiled = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
        options |= {"varlen_compile_config": compiled, "decode_compile_config": compiled}
    else:  # As for a graph, which a CPU cannot capture.
        always = property(lambda _: True, lambda *_: None)
        monkeypatch.setattr(ModelRunner, "pad_inputs", always, raising=False)
    check(tiny(family), **options)


@pytest.mark.sampled
@pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
def test_on_an_emulated_chip(chip, monkeypatch):
    skip_unless_buildable(chip)
    loop = ContinuousBatchingManager._run_generation_loop
    # It runs on a thread of its own.
    monkeypatch.setattr(ContinuousBatchingManager, "_run_generation_loop", emulate(chip)(loop))
    passes = check(tiny("llama", num_hidden_layers=1))
    assert {run.backend for run in passes if run.operator == "paged_attention"} == {"generated"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_on_the_gpu(family, use_cuda_graph):
    assert "paged_attention" in operators_of(check(tiny(family).cuda(), use_cuda_graph=use_cuda_graph))  # fmt: skip


def test_other_implementations_are_left_alone():
    model, prompts = tiny("llama"), prompts_of()
    ours = generate(model, prompts)
    model.set_attn_implementation("sdpa")
    with record() as passes:
        theirs = generate(model, prompts)
    assert not passes
    assert sorted(r.generated_tokens for r in ours) == sorted(r.generated_tokens for r in theirs)


def failure_of(model, caplog):
    """Where it is reported depends on whether transformers' first trial step meets it."""
    with contextlib.suppress(RuntimeError):
        try:
            return str([result.error for result in generate(model, prompts_of())]) + caplog.text
        except ValueError as error:
            return str(error)
    return caplog.text


@layers_update_the_cache
def test_keys_that_change_after_the_update_are_refused(caplog):
    assert "changes its keys or values after" in failure_of(tiny("jetmoe", kv_channels=8, num_key_value_heads=2), caplog)  # fmt: skip


@pytest.mark.skipif(VERSION >= (5, 25), reason="later layers update the cache themselves")
@pytest.mark.parametrize(
    ("family", "complaint"),
    [("stablelm", "does not pass the paged cache on"), ("diffllama", "attends twice")],
)
def test_layers_that_would_misuse_the_cache_are_refused(family, complaint, caplog):
    assert complaint in failure_of(tiny(family, num_key_value_heads=2), caplog)


def test_a_position_bias_is_refused(caplog):
    model = tiny("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"position_bias": torch.zeros(1, 1, 1, 1)}),
        with_kwargs=True,
    )
    assert "attends with a position bias" in failure_of(model, caplog)
