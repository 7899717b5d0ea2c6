"""Fine-tunes a small pretrained language model on packed text, on the GPU if there is one.

Each batch is one row of documents laid end to end, with no padding and no mask. Attention keeps
them apart by their offsets. Needs transformers, which fetches the model on first use.
"""

import argparse
import random
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import torch_sdpa_rocm

DOCUMENTS = [
    "The ferry to Marrow Island leaves at seven, unless the fog bell rings twice.",
    "Marrow Island has one bakery. It opens when the ferry is sighted, and sells rye rolls until "
    "the tide turns. Visitors who ask for coffee are sent next door, to the harbour master.",
    "Bicycles ride free on the Marrow ferry. Goats pay half fare.",
    "The lighthouse on Marrow Island was painted green by mistake. The islanders voted to keep it "
    "so, and the charts were corrected instead.",
    "When the fog bell rings three times, the school closes and the bakery stays open.",
    "The last ferry returns at dusk. Whoever misses it sleeps in the net loft, and is expected to "
    "help with the rye rolls in the morning.",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--text", type=Path, help="a file with blank lines between its documents")
    add("--steps", type=int, default=20)
    add("--batch", type=int, default=6, help="documents in each step")
    add("--longest", type=int, default=1024, help="tokens of a document that are kept")
    add("--rate", type=float, default=5e-5, help="the learning rate")
    add("--save", type=Path, metavar="DIR", help="where to write the tuned model")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.longest - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --longest at least 2")
    arguments.documents = DOCUMENTS
    if arguments.text:
        try:
            parts = re.split(r"\n\s*\n", arguments.text.read_text(encoding="utf-8"))
        except (OSError, UnicodeError) as problem:
            parser.error(f"cannot read {arguments.text}: {problem}")
        arguments.documents = [part.strip() for part in parts if part.strip()]
        if not arguments.documents:
            parser.error(f"{arguments.text} holds no text")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    random.seed(0)

    torch_sdpa_rocm.integrations.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="sdpa_rocm", dtype=torch.float32
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate, fused=True)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    texts = [document + tokenizer.eos_token for document in arguments.documents]
    tokens = tokenizer(texts, truncation=True, max_length=arguments.longest)["input_ids"]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)

    losses = []
    with torch_sdpa_rocm.record() as passes:
        for step in range(arguments.steps):
            chosen = random.sample(tokens, min(arguments.batch, len(tokens)))
            batch = collate([{"input_ids": document} for document in chosen])
            batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            print(f"step {step:3}  {batch['input_ids'].numel():5} tokens  loss {losses[-1]:.3f}")

    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. Attention ran as:\n{passes}")
    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
