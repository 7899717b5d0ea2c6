"""vLLM's `Attention` layers on SDPA_ROCM, on the emulator, held to the oracle at every step."""

import pytest
import torch
from transformers import LlamaConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
    PrefillPrefixLMAttention,
)

from support.checks import NAN, assert_accurate
from support.graphs import Graph
from support.vllm_layers import History, Runner, configured, storable
from torch_sdpa_rocm import record
from torch_sdpa_rocm.reference import dense_attention_reference

MODEL = LlamaConfig(architectures=["LlamaForCausalLM"])
HEADS, KEY_HEADS, DIM, SCALE = 4, 2, 128, 0.11
CAUSAL = {"is_causal": True, "alignment": "bottom_right"}
# Prompts in chunks, single tokens, drafted tokens, and a request that rests.
STEPS = [{0: 150, 1: 5}, {1: 1, 0: 40, 2: 17}, {0: 1, 1: 1, 2: 1}, {2: 3, 0: 3}]
SLOPES, SINKS = [0.01, 0.02, 0.05, 0.1], torch.tensor([-1, 0, 2, 5], dtype=torch.bfloat16)
# vLLM's arguments, and what they mean to the oracle.
FEATURES = {
    "plain": ({"logits_soft_cap": 0}, {}),
    "window_and_sinks": ({"per_layer_sliding_window": 20, "sinks": SINKS}, {"window_left": 19, "sinks": SINKS}),
    "alibi_and_cap": ({"alibi_slopes": SLOPES, "logits_soft_cap": 2.0}, {"alibi_slopes": torch.tensor(SLOPES), "softcap": 2.0}),
}  # fmt: skip


def layer_of(config, kind=Attention, name="layers.0.attn", dim=DIM, **arguments):
    common = {"num_kv_heads": KEY_HEADS, "cache_config": config.cache_config, "prefix": name}
    layer = kind(HEADS, dim, SCALE, **common, **arguments)
    layer.process_weights_after_loading(config.model_config.dtype)
    return layer


def inputs_of(layer, tokens, padding=0):
    """Views of one projection's result, as a model's are."""
    query = torch.randn(tokens, HEADS, layer.head_size)
    key = storable(tokens, KEY_HEADS, layer.head_size, scale=layer._k_scale)
    value = storable(tokens, KEY_HEADS, layer.head_size_v, scale=layer._v_scale)
    parts = [tensor.flatten(1) for tensor in (query, key, value)]
    joined = torch.nn.functional.pad(torch.cat(parts, 1), [0, 0, 0, padding], value=NAN)
    return joined.split([part.shape[1] for part in parts], 1)


def check(output, rows, history, query, key, value, meaning):
    assert not output[sum(rows.values()) :].any()
    for tokens, keys, values in history.add(rows, key, value):
        found, q, k, v = (
            tensor.unflatten(1, (heads, -1)).transpose(0, 1)[None]
            for tensor, heads in zip(
                (output[tokens], query[tokens], keys, values),
                (HEADS, HEADS, KEY_HEADS, KEY_HEADS),
                strict=True,
            )
        )
        options = meaning(q, k) if callable(meaning) else meaning
        # A layer gives no logsumexp.
        logsumexp = dense_attention_reference(q, k, v, scale=SCALE, **options)[1].float()
        assert_accurate((found, logsumexp), q, k, v, scale=SCALE, **options)


def serve(runner, meaning, steps=STEPS):
    history = History()
    for padding, rows in enumerate(steps):  # A piecewise graph pads the tokens, but not the step.
        inputs = inputs_of(runner.layer, sum(rows.values()), padding)
        with runner.context(runner.schedule(rows)):
            check(runner.layer(*inputs), rows, history, *inputs, meaning)
    return history


@pytest.mark.parametrize("feature", FEATURES)
def test_steps(chip, feature, tmp_path):
    arguments, meaning = FEATURES[feature]
    with configured(MODEL, tmp_path) as config:
        serve(Runner(config, layer_of(config, **arguments)), CAUSAL | meaning)


@pytest.mark.parametrize(
    ("page_size", "layout"), [(528, "LBHNC"), (48, "LBNHC"), (16, "BLHNC"), (32, "BHLNC")]
)
def test_page_sizes_and_layouts(chip, page_size, layout, tmp_path):
    with configured(MODEL, tmp_path, block_size=page_size) as config:
        runner = Runner(config, layer_of(config), layout)
        assert runner.layer.kv_cache.shape[2] == page_size
        serve(runner, CAUSAL, STEPS[1:])


def test_fp16_and_values_of_another_size(chip, tmp_path):
    with configured(MODEL, tmp_path, dtype="float16") as config:
        serve(Runner(config, layer_of(config, dim=192, head_size_v=128)), CAUSAL, STEPS[1:])


@pytest.mark.parametrize("scales", [(0.5, 4.0), ([0.5, 2.0], [4.0, 0.25])], ids=["one", "by_head"])
def test_an_fp8_cache_has_the_chips_own_format(chip, scales, tmp_path):
    with configured(MODEL, tmp_path, kv_cache_dtype="fp8") as config:
        runner = Runner(config, layer := layer_of(config))
        layer._k_scale, layer._v_scale = (torch.tensor(x, dtype=torch.float32) for x in scales)
        history = serve(runner, CAUSAL, STEPS[1:])
        assert layer.kv_cache.dtype == torch.uint8
        native = torch.float8_e4m3fnuz if chip == "gfx942" else torch.float8_e4m3fn
        stored = layer.kv_cache[runner.pages[0, 0], :, 0, :DIM].view(native).float()
        first_key = history.seen[0][0][0][0].view(KEY_HEADS, DIM)
        assert torch.equal(stored * layer._k_scale.view(-1, 1), first_key.float())


def test_only_an_fp8_cache_gets_scales(tmp_path):
    with configured(MODEL, tmp_path) as config:
        runner = Runner(config, layer := layer_of(config))
        inputs = inputs_of(layer, 3)
        layer._k_scale.fill_(NAN), layer._v_scale.fill_(NAN)
        with runner.context(runner.schedule({0: 3})):
            check(layer(*inputs), {0: 3}, History(), *inputs, CAUSAL)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_layer_that_shares_anothers_cache(chip, kv_cache_dtype, tmp_path):
    with configured(MODEL, tmp_path, kv_cache_dtype=kv_cache_dtype) as config:
        runner, history = Runner(config, first := layer_of(config)), History()
        second = layer_of(config, name="layers.1.attn", kv_sharing_target_layer_name=first.layer_name)  # fmt: skip
        second.bind_kv_cache(first.kv_cache)
        first._k_scale.fill_(0.5), first._v_scale.fill_(2)
        for rows in STEPS[1:]:
            (_, key, value), (query, *unused) = (inputs_of(first, sum(rows.values())) for _ in "ab")
            with runner.context(runner.schedule(rows)):
                first(query, key, value)
                check(second(query, *unused), rows, history, query, key, value, CAUSAL)


@pytest.mark.parametrize(
    ("tokens", "longest", "steps"),
    [
        (48, 48, [{0: 40, 1: 5}, {1: 1, 0: 1}, {0: 1, 2: 47}, {0: 3, 1: 3, 2: 3, 3: 20}]),
        (4, 1, [{0: 1, 1: 1, 2: 1, 3: 1}, {2: 1}, {0: 1, 2: 1, 4: 1}]),
    ],
    ids=["mixed", "decode"],
)
def test_one_captured_graph_serves_padded_steps(chip, tokens, longest, steps, tmp_path):
    arguments, meaning = FEATURES["alibi_and_cap"]
    with configured(MODEL, tmp_path) as config:
        runner, history = Runner(config, layer := layer_of(config, **arguments)), History()
        layer.use_direct_call = True  # Or the graph would hold vLLM's operator, which is Python.
        inputs, dummy = inputs_of(layer, tokens), runner.schedule({}, 4, tokens, longest)
        metadata = runner.builder.build_for_cudagraph_capture(dummy)
        with runner.context(dummy, metadata):
            layer(*inputs)
            with Graph() as graph:
                runner.builder.update_draft_decode_metadata(metadata)
                output = layer(*inputs)
        for rows in steps:
            live = runner.schedule(rows).num_actual_tokens
            for buffer, new in zip(inputs, inputs_of(layer, live, tokens - live), strict=True):
                buffer.copy_(new)
            graph.replay()
            check(output, rows, history, *inputs, CAUSAL | meaning)


@pytest.mark.parametrize("window", [None, 9])
def test_an_encoder(chip, window, tmp_path):
    meaning = {"window_left": 8, "window_right": 8} if window else {}
    with configured(MODEL, tmp_path) as config:
        layer = layer_of(config, EncoderOnlyAttention, per_layer_sliding_window=window)
        serve(Runner(config, layer), meaning, [{0: 70, 1: 5}, {2: 1, 3: 33}])


def test_attention_in_chunks(chip, tmp_path):
    def meaning(query, key):
        chunks = torch.arange(key.shape[2]) // 32
        return CAUSAL | {"bias": chunks[-query.shape[2] :, None] == chunks}

    with configured(MODEL, tmp_path) as config:
        layer = layer_of(config, ChunkedLocalAttention, attention_chunk_size=32)
        serve(Runner(config, layer), meaning, STEPS[1:])


def test_the_run_that_measures_memory_gives_zeros(tmp_path):
    with configured(MODEL, tmp_path) as config, record() as passes:
        layer = layer_of(config)
        with set_forward_context(None, config):
            assert not layer(*inputs_of(layer, 5)).any()
    assert not passes


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, {}, "kv_cache_dtype not supported"),
        ({"block_size": 24}, {}, "block_size not supported"),
        ({"attention_config": {"use_non_causal": True}}, {}, "non-causal attention not supported"),
        ({"backend": "SDPA_ROCM_MLA"}, {}, "non-MLA not supported"),
        ({}, {"dim": 640}, "head_size not supported"),
        ({}, {"kind": CrossAttention}, "attention type .* not supported"),
        ({}, {"use_alibi_sqrt": True}, "use_alibi_sqrt is not supported"),
        ({}, {"dual_chunk_attention_config": {}}, "takes no dual_chunk_attention_config"),
    ],
)
def test_refusals_when_a_model_is_built(settings, arguments, message, tmp_path):
    with (
        configured(MODEL, tmp_path, **settings) as config,
        pytest.raises((ValueError, NotImplementedError), match=message),
    ):
        layer_of(config, **arguments)


def test_refusals_of_a_step(tmp_path):
    with configured(MODEL, tmp_path) as config:
        runner = Runner(config, layer := layer_of(config, PrefillPrefixLMAttention))
        inputs = inputs_of(layer, 3)
        with runner.context(runner.schedule({0: 3})), pytest.raises(NotImplementedError, match="both ways"):  # fmt: skip
            layer(*inputs)
        with pytest.raises(NotImplementedError, match="does not quantise its output"):
            layer.impl.forward(layer, *inputs, layer.kv_cache, None, inputs[0], torch.ones(()))
