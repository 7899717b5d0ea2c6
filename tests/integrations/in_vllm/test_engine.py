"""vLLM's `LLM`, from its plugin loader to its sampler, against transformers' eager attention."""

import contextlib

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from vllm import LLM, SamplingParams

from support.graphs import Graph
from support.vllm_platform import IS_V2, EmulatedPlatform, capture_graphs
from torch_sdpa_rocm import record

TOKENS = 5
TINY = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "bloom": {},  # ALiBi
    "deepseek_v3": LATENT | {"intermediate_size": 64, "num_key_value_heads": 4, "q_lora_rank": 16, "first_k_dense_replace": 2},
}  # fmt: skip


def saved(family, folder):
    config = AutoConfig.for_model(family, **TINY | MODELS[family])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    for module in model.modules():
        if hasattr(module, "gelu_impl"):  # vLLM's BLOOM has the exact one.
            module.gelu_impl = torch.nn.GELU()
    return model


@contextlib.contextmanager
def engine(path, backend="SDPA_ROCM", mode="NONE", sizes=(), **arguments):
    arguments = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4} | arguments
    compilation = {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": list(sizes)}
    llm = LLM(
        str(path),
        attention_backend=backend,
        dtype="float32",
        skip_tokenizer_init=not isinstance(path, str),
        compilation_config=compilation,
        enforce_eager=mode == "NONE",
        kv_cache_memory_bytes=32 << 20,
        **arguments,
    )
    try:
        if mode != "NONE":
            llm.collective_rpc(capture_graphs)
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def check(llm, model):
    """The prompts are longer than a step, and more than run at once. The last shares a prefix."""
    prompts = [torch.randint(3, 128, [length]).tolist() for length in (70, 3, 21, 9)]
    prompts.append(prompts[0][:50] + prompts[1])
    sampling = [
        SamplingParams(temperature=0, max_tokens=TOKENS + index % 3, ignore_eos=True, logprobs=0, detokenize=False)
        for index in range(len(prompts))
    ]  # fmt: skip
    with record() as passes:
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    # Behind a window, vLLM has freed the prefix's pages.
    assert results[-1].num_cached_tokens > 0 or model.config.model_type == "gemma2"
    for prompt, result in zip(prompts, results, strict=True):
        (found,) = result.outputs
        tokens = list(found.token_ids)
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(-1).max(-1)
        assert len(tokens) >= TOKENS and tokens == expected.indices.tolist()
        logprobs = [each[token].logprob for each, token in zip(found.logprobs, tokens, strict=True)]
        assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert "paged_attention" in {run.operator for run in passes}
    return passes


@pytest.fixture
def graphs(monkeypatch):
    made = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(Graph()) or made[-1])
    # Or a graph would hold vLLM's operator, which is Python.
    monkeypatch.setattr(EmulatedPlatform, "opaque_attention_op", lambda _: False)
    return made


def backend_for(family):
    return "SDPA_ROCM_MLA" if family == "deepseek_v3" else "SDPA_ROCM"


@pytest.mark.parametrize("family", MODELS)
def test_tiny_models_on_the_emulator(chip, family, tmp_path):
    model = saved(family, tmp_path)
    with engine(tmp_path, backend_for(family)) as llm:
        assert {run.backend for run in check(llm, model)} == {"generated"}


@pytest.mark.parametrize(
    ("family", "mode"),
    [("llama", "FULL"), ("gemma2", "FULL_DECODE_ONLY"), ("deepseek_v3", "FULL_DECODE_ONLY")],
)
def test_the_runner_captures_and_replays_graphs(chip, family, mode, graphs, tmp_path):
    model, sizes = saved(family, tmp_path), [4, 32] if mode == "FULL" else [4]
    with engine(tmp_path, backend_for(family), mode, sizes) as llm:
        check(llm, model)
    assert len(graphs) == len(sizes) and all(graph.replays for graph in graphs)


if IS_V2:  # The other runner verifies drafts with compiled code.

    @pytest.mark.parametrize("mode", ["NONE", "FULL"])
    def test_a_model_accepts_all_its_own_drafts(chip, mode, graphs, tmp_path):
        model = saved("llama", tmp_path)
        drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
        options = {"speculative_config": drafts | {"attention_backend": "SDPA_ROCM"}}
        with engine(tmp_path, mode=mode, sizes=[4, 16], disable_log_stats=False, **options) as llm:
            check(llm, model)
            counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
        accepted, drafted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("accepted", "draft"))  # fmt: skip
        assert accepted == drafted > 0
        assert any(graph.replays for graph in graphs) == (mode == "FULL")


def test_a_pretrained_encoder_on_the_cpu_backend():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, attn_implementation="eager")
    texts = [
        "Goats pay half fare.",
        "Fog",
        "The last ferry returns at dusk, if the bell is silent.",
    ]
    with engine(name, max_num_batched_tokens=128) as llm, record() as passes:
        results = llm.embed(texts, use_tqdm=False)
    assert {run.operator for run in passes} == {"varlen_attention"}
    for result in results:
        mean = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm())


def test_a_pretrained_model_on_the_cpu_backend():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)  # fmt: skip
    with engine(name) as llm:
        check(llm, model)
