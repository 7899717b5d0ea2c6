"""`output_attentions=True` gives eager attention's weights."""

import copy

import pytest
import torch
import transformers
from torch.nn import Identity
from transformers import AutoModel, AutoModelForCausalLM

import torch_sdpa_rocm
from support.models import assert_near, batch, flattened, tiny, with_gradients
from torch_sdpa_rocm.integrations._transformers_attention import attend

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on_eager(model):
    model = copy.deepcopy(model)
    for module in model.modules():  # T5's stacks hold copies of the configuration.
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    return model


def check_weights(model, inputs, live, run=None, names=("attentions",)):
    """Compares the `live` rows' weights and outputs, and the gradients of a loss on both."""
    outcomes, reference = [], on_eager(model)
    for each, call in ((model, model if run is None else run), (reference, reference)):
        result = call(**inputs)
        weights = [layer.transpose(1, 2)[live] for name in names for layer in result[name]]
        assert len(weights) == 2 * len(names)
        parts = [part.flatten() for part in (*weights, result[0][live])]
        outcomes.append((torch.cat(parts[:-1]), *with_gradients(each, torch.cat(parts))))
    for found, expected in zip(*outcomes, strict=True):
        assert_near(found, expected)


@DEVICES
@pytest.mark.parametrize("side", ["right", "left", "gaps"])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "llama4_text", "bert"])
def test_masks_windows_caps_sinks_and_groups(family, side, device):
    with torch.device(device):
        model, inputs = tiny(family, AutoModel), batch(side) | {"output_attentions": True}
    check_weights(model, inputs, inputs["attention_mask"].bool())


def test_weights_that_leave_out_the_sinks():
    model, inputs = tiny("granite_swa", AutoModel, num_key_value_heads=2), batch()
    check_weights(model, inputs | {"output_attentions": True}, inputs["attention_mask"].bool())


def test_position_bias_and_cross_attention():
    model = tiny("t5", AutoModel, d_kv=8, d_ff=32, num_decoder_layers=2)
    inputs = batch() | {"decoder_input_ids": torch.randint(3, 99, (3, 13))}
    names = "encoder_attentions", "decoder_attentions", "cross_attentions"
    live = inputs["attention_mask"].bool()
    check_weights(model, inputs | {"output_attentions": True}, live, names=names)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("offsets", [True, False])
def test_a_flattened_batch(offsets, use_cache):
    model, (inputs, documents) = tiny("gpt_oss"), flattened(return_flash_attn_kwargs=offsets)
    found = model(**inputs, use_cache=use_cache, output_attentions=True).attentions
    apart = [on_eager(model)(tokens, output_attentions=True).attentions for tokens in documents]
    for weights, *blocks in zip(found, *apart, strict=True):
        heads = zip(*(block[0] for block in blocks), strict=True)
        assert_near(weights[0], torch.stack([torch.block_diag(*head) for head in heads]))


def test_the_weights_made_the_output():
    query, key, value = torch.randn(3, 2, 2, 16, 8, requires_grad=True)
    arguments = Identity(), query, key, value, None
    output, weights = attend(*arguments, dropout=0.5, output_attentions=True)
    _, whole = attend(*arguments, output_attentions=True)
    torch.testing.assert_close(output.transpose(1, 2), weights @ value)
    torch.testing.assert_close(weights, 2 * whole * (weights != 0))
    assert 0.35 < weights.count_nonzero() / whole.count_nonzero() < 0.65
    (gradient,) = torch.autograd.grad(output.sum(), weights)
    torch.testing.assert_close(gradient, value.sum(-1)[:, :, None].expand_as(weights))


def test_a_row_without_keys_has_no_weights():
    model, inputs = tiny("llama"), batch("left")
    result = model(**inputs, output_attentions=True)
    assert_near(result.attentions[0].sum(-1)[:, 0], inputs["attention_mask"].float())
    assert_near(result.logits, model(**inputs).logits)
    assert with_gradients(model, result.logits)[1].isfinite().all()


def test_by_the_configuration(tmp_path):
    model, inputs = tiny("llama"), batch()
    model.config.output_attentions = True
    model.save_pretrained(tmp_path)
    options = {"attn_implementation": "sdpa_rocm"}
    for each in (
        model,
        AutoModelForCausalLM.from_pretrained(tmp_path, **options),
        AutoModelForCausalLM.from_pretrained(tmp_path, output_attentions=True, **options),
    ):
        assert each.config._attn_implementation == "sdpa_rocm"
        check_weights(each, inputs, inputs["attention_mask"].bool())
    with torch_sdpa_rocm.record() as passes:
        assert model(**inputs, output_attentions=False).attentions is None
    assert len(passes) == 2
    with pytest.raises(ValueError, match="not supported when using"):
        transformers.LlamaConfig(attn_implementation="sdpa").output_attentions = True


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_in_generation(cache):
    model, inputs = tiny("gemma2"), batch("left")
    inputs |= {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache}
    inputs |= {"output_attentions": True, "return_dict_in_generate": True}
    found, expected = (each.generate(**inputs).attentions for each in (model, on_eager(model)))
    assert [len(step) for step in found] == [2] * 3
    for ours, eager in zip(sum(found, ()), sum(expected, ()), strict=True):
        assert_near(ours[:, :, -1], eager[:, :, -1])


@pytest.mark.parametrize("family", ["llama", "stablelm"])
@pytest.mark.parametrize("by_keyword", [True, False])
def test_under_checkpointing(family, by_keyword):
    """StableLM's layers keep the keyword to themselves."""
    model, inputs = tiny(family, num_key_value_heads=2).train(), batch() | {"use_cache": False}
    model.config.output_attentions = not by_keyword
    inputs |= {"output_attentions": True} if by_keyword else {}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check_weights(model, inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("asks", [True, False])
def test_a_checkpoint_goes_by_its_own_pass(use_reentrant, asks):
    """GPT-2 only collects, and another pass comes between its forward and backward."""

    def gradients():
        torch.manual_seed(1)
        logits = model(tokens, output_attentions=asks, use_cache=False).logits
        with torch.no_grad():
            model(tokens, output_attentions=not asks, use_cache=False)
        model.zero_grad()
        logits.square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model, tokens = tiny("gpt2", attn_pdrop=0.5).train(), torch.randint(3, 99, (2, 9))
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(gradients(), expected)


def test_compiled_whole():
    torch.compiler.reset()
    model, inputs = tiny("mistral", AutoModel), batch("gaps") | {"output_attentions": True}
    model(**inputs)  # transformers installs its hooks under a lock, which does not compile.
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    check_weights(model, inputs, inputs["attention_mask"].bool(), compiled)
