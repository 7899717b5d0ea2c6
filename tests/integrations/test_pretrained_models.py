"""Pretrained models on padded batches: "sdpa_rocm" against eager attention, in fp32."""

import functools

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from support.models import check_generation, check_training
from torch_sdpa_rocm import integrations

PROMPTS = [
    "translate English to German: The lighthouse keeper wrote the tide down twice a day.",
    "The capital of France is",
    "summarize: Short sentences do not wait.",
]


@functools.lru_cache(maxsize=1)
def pretrained(kind, name):
    integrations.transformers.register()
    model = kind.from_pretrained(name, attn_implementation="sdpa_rocm", dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def load(kind, name, side):
    model, tokenizer = pretrained(kind, name)
    tokens = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")
    assert len(set(tokens["attention_mask"].sum(1).tolist())) == len(PROMPTS)
    return model, {name: tokens[name] for name in ("input_ids", "attention_mask")}


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("full")
    usual = "left" if metafunc.function is test_a_decoder else "right"
    metafunc.parametrize("side", ["right", "left"] if is_full else [usual])


def test_an_encoder(side):
    model, inputs = load(AutoModel, "sentence-transformers/all-MiniLM-L6-v2", side)
    check_training(model, **inputs)


def test_a_decoder(side):
    model, inputs = load(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", side)
    check_training(model, **inputs)
    for cache in ("dynamic", "static"):
        check_generation(model, cache_implementation=cache, **inputs)


def test_an_encoder_decoder(side):
    model, inputs = load(AutoModelForSeq2SeqLM, "google-t5/t5-small", side)
    # Targets as long as the sources: cross-attention must not take the keys' padding for its own.
    targets = {"decoder_" + name: tensor.flip(0) for name, tensor in inputs.items()}
    check_training(model, targets["decoder_attention_mask"].bool(), **inputs, **targets)
    assert model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad.any()
    for cache in ("dynamic", "static"):
        check_generation(model, cache_implementation=cache, **inputs)
