"""Serves a small pretrained language model from a paged cache, on the GPU if there is one.

Requests arrive while others run. Each step packs single tokens and chunks of prompts into one row,
and each layer makes two calls. Needs transformers, which fetches the model on first use.
"""

import argparse
import dataclasses
import itertools
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import torch_sdpa_rocm

PAGES, PAGE_SIZE, STEP_TOKENS = 14, 16, 32
# Each question, and the step in which it arrives.
QUESTIONS = {
    "What is the capital of France?": 0,
    "The ferry to Marrow Island leaves at seven, unless the fog bell rings twice. Bicycles ride "
    "free, and goats pay half fare. The last ferry returns at dusk. When does the ferry leave?": 1,
    "Name three colours.": 6,
    "Write a sentence about a lighthouse that was painted green by mistake.": 7,
}


@dataclasses.dataclass(eq=False)
class Request:
    arrival: int
    prompt: list[int]
    answer: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # how many of its tokens
    pages: list[int] = dataclasses.field(default_factory=list)


def attend(layer: Any, query: Any, key: Any, value: Any, mask: None, **step: Any) -> Any:
    """The inputs are `[1, H, T, D]`. The model hands down the keywords that `run_step` gave it."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    keys, values = step["pool"][layer.layer_idx]
    torch_sdpa_rocm.write_cache(key, value, keys, values, step["slots"])
    output, _ = torch_sdpa_rocm.paged_attention(
        query, keys, values, scale=step["scaling"], **step["sequences"]
    )
    return output[None], None


def run_step(model: Any, pool: torch.Tensor, chunks: list[tuple[Request, range]]) -> list[int]:
    """Gives the likeliest token after each request's chunk of positions."""
    offsets = torch.tensor([0, *itertools.accumulate(len(chunk) for _, chunk in chunks)])
    table = torch.tensor([r.pages + [-1] * (PAGES - len(r.pages)) for r, _ in chunks])
    places = [(request, position) for request, chunk in chunks for position in chunk]
    logits = model(
        torch.tensor([[(r.prompt + r.answer)[i] for r, i in places]]),
        position_ids=torch.tensor([[i for _, i in places]]),
        logits_to_keep=offsets[1:] - 1,
        use_cache=False,
        pool=pool,
        slots=torch.tensor(
            [r.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for r, i in places]
        ),
        sequences={
            "block_table": table,
            "key_lengths": torch.tensor([chunk.stop for _, chunk in chunks]),
            "cu_seqlens_q": offsets,
            "max_seqlen_q": max(len(chunk) for _, chunk in chunks),
        },
    ).logits
    return logits[0].argmax(-1).tolist()


def serve(model: Any, requests: list[Request], longest_answer: int, end_token: int) -> None:
    config = model.config
    shape = config.num_hidden_layers, 2, PAGES, config.num_key_value_heads, PAGE_SIZE
    pool = torch.full([*shape, config.head_dim], torch.nan)  # What no row sees is never used.
    free, waiting, running = list(range(PAGES)), list(requests), []
    for step in itertools.count():
        while waiting and waiting[0].arrival <= step:
            needed = -(-(len(waiting[0].prompt) + longest_answer) // PAGE_SIZE)
            if needed > PAGES:
                sys.exit(f"A request needs {needed} pages, and the pool has {PAGES}.")
            if needed > len(free):
                break
            waiting[0].pages = [free.pop() for _ in range(needed)]
            running.append(waiting.pop(0))
        if not running and not waiting:
            return

        chunks, budget = [], STEP_TOKENS
        for request in running:  # The oldest come first, so decoding never waits for a prompt.
            chunk = range(request.cached, len(request.prompt + request.answer))[:budget]
            chunks += [(request, chunk)] if chunk else []
            budget -= len(chunk)
        if not chunks:
            continue
        print(f"step {step:3}  tokens {[len(chunk) for _, chunk in chunks]}")
        for (request, chunk), token in zip(chunks, run_step(model, pool, chunks), strict=True):
            request.cached = chunk.stop
            if request.cached >= len(request.prompt):
                request.answer.append(token)
                if token == end_token or len(request.answer) == longest_answer:
                    running.remove(request)
                    free += request.pages


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one of Llama's kind")
    add("--tokens", type=int, default=24, help="of the longest answer")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    AttentionInterface.register("served", attend)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="served", dtype=torch.float32
    )
    if model.config.model_type != "llama":  # Others may have windows, sinks or a soft cap.
        parser.error(f"--model must be of Llama's kind, got {model.config.model_type}")
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(torch.get_default_device())

    requests = []
    for question, arrival in QUESTIONS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        requests.append(Request(arrival, prompt))
    with torch_sdpa_rocm.record() as passes:
        serve(model, requests, arguments.tokens, tokenizer.eos_token_id)
    print(f"Attention ran as:\n{passes}")

    model.set_attn_implementation("eager")
    for question, request in zip(QUESTIONS, requests, strict=True):
        print(f"\n> {question}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}")
        # The answer is eager attention's if each of its tokens is the likeliest after the others.
        tokens = torch.tensor([request.prompt + request.answer[:-1]])
        logits = model(tokens, logits_to_keep=len(request.answer)).logits
        if logits[0].argmax(-1).tolist() != request.answer:
            sys.exit("Eager attention gives another text.")
    print(f"\nAll {len(requests)} answers are eager attention's.")


if __name__ == "__main__":
    main()
