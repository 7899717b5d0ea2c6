"""vLLM's `MLAAttention` on SDPA_ROCM_MLA, on the emulator, against attention over expanded heads."""

import pytest
import torch
from transformers import DeepseekV3Config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ReplicatedLinear

from support.checks import NAN
from support.graphs import Graph
from support.vllm_layers import History, Runner, configured, storable
from torch_sdpa_rocm import record
from torch_sdpa_rocm.reference import dense_attention_reference
from torch_sdpa_rocm.testing._accuracy import _excess, plain_attention

MODEL = DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"])
HEADS, RANK, NOPE, ROPE, SCALE = 16, 512, 128, 64, 0.06
CAUSAL = {"is_causal": True, "alignment": "bottom_right", "scale": SCALE}
# vLLM puts the requests that decode first.
STEPS = [{1: 2, 0: 50, 2: 18}, {1: 1, 0: 20, 3: 17, 2: 17}, {0: 1, 1: 1, 3: 1}, {2: 3, 0: 2}]


def mla(tmp_path, **settings):
    return configured(MODEL, tmp_path, "SDPA_ROCM_MLA", **settings)


def layer_of(config, rope=ROPE, **arguments):
    expand = ReplicatedLinear(RANK, HEADS * 2 * NOPE, bias=False)
    expand.weight.normal_(std=RANK**-0.5)
    sizes = {"qk_nope_head_dim": NOPE, "qk_rope_head_dim": rope, "v_head_dim": NOPE}
    sizes |= {"q_lora_rank": None, "kv_lora_rank": RANK, "kv_b_proj": expand}
    layer = MLAAttention(
        HEADS, SCALE, **sizes, cache_config=config.cache_config, prefix="layers.0.attn", **arguments
    )
    layer.process_weights_after_loading(config.model_config.dtype)
    return layer


def inputs_of(layer, tokens, padding=0):
    rope = layer.qk_rope_head_dim
    latents = storable(tokens + padding, RANK + rope, scale=layer._k_scale)
    query = torch.randn(tokens + padding, HEADS, NOPE + rope)
    query[tokens:], latents[tokens:] = NAN, NAN
    return query, latents[:, :RANK], latents[:, None, RANK:]


def call(layer, inputs):
    return layer(*inputs, output_shape=(len(inputs[0]), HEADS * NOPE))


def check(layer, output, rows, history, query, *cached):
    for tokens, latents, rotated in history.add(rows, *cached):
        results = []
        for dtype, attend in ((query.dtype, plain_attention), (torch.float64, dense_attention_reference)):  # fmt: skip
            expanded = latents.to(dtype) @ layer.kv_b_proj.weight.T.to(dtype)
            nope, value = expanded.view(-1, HEADS, 2 * NOPE).chunk(2, -1)
            key = torch.cat([nope, rotated.to(dtype).expand(-1, HEADS, -1)], -1)
            inputs = (x.transpose(0, 1)[None] for x in (query[tokens].to(dtype), key, value))
            results.append(attend(*inputs, **CAUSAL)[0][0].transpose(0, 1).flatten(1))
        assert _excess("the output", output[tokens], *results, query.dtype) is None


def serve(runner, steps=STEPS):
    layer, history = runner.layer, History()
    with record() as passes:
        for padding, rows in enumerate(steps):
            inputs = inputs_of(layer, sum(rows.values()), padding)
            with runner.context(runner.schedule(rows)):
                check(layer, call(layer, inputs), rows, history, *inputs)
    return [run.operator for run in passes]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_prefill_and_decode(chip, kv_cache_dtype, tmp_path):
    with mla(tmp_path, kv_cache_dtype=kv_cache_dtype) as config:
        runner = Runner(config, layer_of(config))
        runner.layer._k_scale.fill_(0.5)
        runner.builder.chunked_prefill_workspace_size = 48  # The contexts take three rounds.
        operators = serve(runner)
    assert (operators.count("paged_attention"), operators.count("varlen_attention")) == (4, 5)


@pytest.mark.parametrize(("rope", "page_size"), [(ROPE, 528), (0, 32)])
def test_other_pages_and_no_rotated_part(rope, page_size, tmp_path):
    with mla(tmp_path, dtype="float32", block_size=page_size) as config:
        serve(Runner(config, layer_of(config, rope)))


@pytest.mark.parametrize("rows", [1, 3])
def test_one_captured_graph_serves_padded_steps(chip, rows, tmp_path):
    with mla(tmp_path) as config:
        runner, history = Runner(config, layer := layer_of(config)), History()
        layer.use_direct_call = True  # Or the graph would hold vLLM's operator, which is Python.
        inputs, dummy = inputs_of(layer, 3 * rows), runner.schedule(dict.fromkeys([2, 3, 4], rows))
        metadata = runner.builder.build_for_cudagraph_capture(dummy)
        with runner.context(dummy, metadata), Graph() as graph:
            runner.builder.update_draft_decode_metadata(metadata)
            output = call(layer, inputs)
        for requests in ([0, 1], [1], [1, 0]):
            live = runner.schedule(step := dict.fromkeys(requests, rows)).num_actual_tokens
            for buffer, new in zip(inputs, inputs_of(layer, live, 3 * rows - live), strict=True):
                buffer.copy_(new)
            graph.replay()
            check(layer, output, step, history, *inputs)
            assert not output[live:].any()


def test_the_run_that_measures_memory_gives_zeros(tmp_path):
    with mla(tmp_path) as config:
        layer = layer_of(config)
        slots = {layer.layer_name: torch.arange(5)}
        with set_forward_context(None, config, slot_mapping=slots):
            assert not call(layer, inputs_of(layer, 5)).any()


def test_a_prefill_backend_that_was_asked_for_stays(tmp_path):
    with mla(tmp_path, attention_config={"mla_prefill_backend": "CPU"}) as config:
        assert layer_of(config).prefill_backend.get_name() != "SDPA_ROCM"


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"kv_cache_dtype": "fp8_ds_mla"}, {}, "kv_cache_dtype not supported"),
        ({}, {"use_sparse": True}, "sparse not supported"),
        ({}, {"sliding_window": 64}, "takes no sliding_window"),
        ({}, {"sinks": torch.ones(HEADS)}, "takes no sinks"),
    ],
)
def test_refusals(settings, arguments, message, tmp_path):
    with (
        mla(tmp_path, **settings) as config,
        pytest.raises((ValueError, NotImplementedError), match=message),
    ):
        layer_of(config, **arguments)


def test_prefill_refuses_a_buffer(tmp_path):
    with mla(tmp_path) as config, pytest.raises(NotImplementedError, match="takes no `out`"):
        layer_of(config).prefill_backend.run_prefill_new_tokens(*[None] * 4, out=torch.ones(1))
