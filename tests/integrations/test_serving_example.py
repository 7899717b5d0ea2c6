"""examples/serve.py, run as a user runs it."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.processes import ROOT, run

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 10


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_text_is_that_of_eager_attention(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = run(ROOT / "examples/serve.py", "--tokens", TOKENS, **hidden)
    assert result.returncode == 0, result.stdout + result.stderr
    steps = [json.loads(step) for step in re.findall(r"^step .*(\[.*\])$", result.stdout, re.M)]
    # One prompt's last chunk meets another's first, and chunks meet single tokens.
    assert any(len(step) > 1 and min(step) > 1 for step in steps)
    assert any(1 in step and max(step) > 1 for step in steps)
    assert re.findall(r"^(\d+) +(\w+) +forward", result.stdout, re.M) == [(str(30 * len(steps)), "paged_attention")]  # fmt: skip

    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32)  # fmt: skip
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    questions = re.findall(r"^> (.*)$", result.stdout, re.M)
    assert len(questions) == 4
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0]
        answer = tokenizer.decode(tokens[inputs["input_ids"].numel() :], skip_special_tokens=True)
        assert f"> {question}\n{answer}\n\n" in result.stdout


def test_a_request_that_can_never_fit_is_an_error():
    result = run(ROOT / "examples/serve.py", "--tokens", 999, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "and the pool has 14" in result.stderr
