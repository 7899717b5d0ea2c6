"""What a model is timed at: a training step, inference, prefill or decode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..workloads import padded_lengths
from .networks import Network, is_live

DECODED_TOKENS = 16


@dataclass(frozen=True)
class Task:
    """One for all contenders, which so share the weights, the optimizer and the batch."""

    model: Any
    step: Callable[[], object]
    results: Callable[[], dict[str, list[Tensor]]]  # on which the contenders must agree
    repeats: int = 1  # The time of a step is divided by it.


def _training(model: Any, loss: Callable[[], Tensor], has_dropout: bool) -> Task:
    # At a rate of 0 the optimizer does all its work, and each step starts from the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    def results() -> dict[str, list[Tensor]]:
        model.train(not has_dropout)
        value = loss()
        value.backward()
        model.train()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        optimizer.zero_grad()
        return {"loss": [value.detach()], "gradients": gradients}

    model.train()
    return Task(model, step, results)


def _inference(model: Any, run: Callable[[], Tensor], repeats: int = 1) -> Task:
    step = torch.no_grad()(run)
    return Task(model.eval(), step, lambda: {"output": [step()]}, repeats)


def _whole(function: Callable[[], Any]) -> Callable[[], Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _text(model: Any, batch: int, length: int, padded: bool) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return tokens, is_live(batch, length).long() if padded else torch.ones_like(tokens)


def inference(network: Network) -> Task:
    return _inference(network.model, network.run)


def regression(network: Network) -> Task:
    """A training step towards random targets."""
    with torch.no_grad():
        targets = torch.randn_like(network.run(), dtype=torch.float32)

    def loss() -> Tensor:
        return torch.nn.functional.mse_loss(network.run().float(), targets)

    return _training(network.model, loss, has_dropout=True)


def masked_training(model: Any, batch: int, length: int) -> Task:
    """fp32 weights, bf16 autocast and the model's own dropout of 0.1."""
    tokens, mask = _text(model, batch, length, padded=True)
    labels = tokens.masked_fill(mask == 0, -100)

    def loss() -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(tokens, mask, labels=labels).loss

    return _training(model, loss, has_dropout=True)


def causal_training(
    model: Any, batch: int, length: int, padded: bool = True, compiled: bool = False
) -> Task:
    tokens, mask = _text(model, batch, length, padded)
    labels = tokens.masked_fill(mask == 0, -100)

    def loss() -> Tensor:
        return model(tokens, mask, labels=labels, use_cache=False).loss

    return _training(model, _whole(loss) if compiled else loss, has_dropout=False)


def packed_training(model: Any, documents: int, longest: int) -> Task:
    """Most documents are short and a few are long, as in fine-tuning data."""
    from transformers import DataCollatorWithFlattening

    with torch.device("cpu"):
        lengths = padded_lengths(documents, longest, "long-tail").long().clamp(min=2).tolist()
        texts = [torch.randint(model.config.vocab_size, [length]).tolist() for length in lengths]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": text} for text in texts])
    return _training(model, lambda: model(**batch, use_cache=False).loss, has_dropout=False)


def _prompt(model: Any, tokens: Tensor, mask: Tensor) -> Callable[[], Any]:
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return lambda: model(tokens, mask, positions, logits_to_keep=1)


def prefill(
    model: Any, batch: int, length: int, padded: bool = True, compiled: bool = False
) -> Task:
    tokens, mask = _text(model, batch, length, padded)
    read = _prompt(model, tokens, mask.flip(1))
    # The cache is a result too, so that the compiler cannot leave it out.
    read = _whole(read) if compiled else read
    return _inference(model, lambda: read().logits)


def decode(model: Any, batch: int, length: int) -> Task:
    tokens, mask = _text(model, batch, length, padded=True)
    mask = mask.flip(1)
    with torch.no_grad():
        cache = _prompt(model.eval(), tokens, mask)().past_key_values

    def run() -> Tensor:
        for index in range(DECODED_TOKENS):
            longer = torch.nn.functional.pad(mask, (0, index + 1), value=1)
            positions = longer.sum(1, keepdim=True) - 1
            logits = model(tokens[:, index, None], longer, positions, cache).logits
        cache.crop(-DECODED_TOKENS)
        return logits

    return _inference(model, run, DECODED_TOKENS)
