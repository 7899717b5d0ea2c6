"""Trains a small causal transformer on padded batches, three times from the same weights.

With stock SDPA and a dense mask, with lengths, and with lengths under torch.compile. The three
loss curves must agree.
"""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

import torch_sdpa_rocm

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LONGEST = 32, 64, 2, 2, 8, 48
LARGEST_GAP = 0.01

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def with_a_dense_mask(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor) -> Tensor:
    places = torch.arange(query.shape[2], device=query.device)
    mask = (places < lengths[:, None, None, None]) & (places <= places[:, None])
    return nn.functional.scaled_dot_product_attention(query, key, value, mask)


def with_lengths(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor) -> Tensor:
    return torch_sdpa_rocm.attention(query, key, value, lengths, lengths, is_causal=True)[0]


class Layer(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        fused = self.project(states).view(BATCH, LONGEST, 3, HEADS, -1)
        query, key, value = fused.permute(2, 0, 3, 1, 4)
        return states + self.mix(self.attend(query, key, value, lengths).transpose(1, 2).flatten(2))


class Model(nn.Module):
    """Learns to name each sequence's first token, which takes attention."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.layers = nn.ModuleList(Layer(attend) for _ in range(LAYERS))
        self.read = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        states = self.tokens(tokens) + self.places
        for layer in self.layers:
            states = layer(states, lengths)
        is_live = torch.arange(LONGEST, device=tokens.device) < lengths[:, None]
        return nn.functional.cross_entropy(
            self.read(states).mT, torch.where(is_live, tokens[:, :1], -100)
        )


def train(attend: Attend, steps: int, compiled: bool = False) -> Tensor:
    torch.manual_seed(0)
    model = Model(attend)
    loss_of = torch.compile(model, fullgraph=True) if compiled else model
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    losses = []
    for _ in range(steps):
        loss = loss_of(
            torch.randint(VOCABULARY, (BATCH, LONGEST)), torch.randint(1, LONGEST + 1, (BATCH,))
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        stock = train(with_a_dense_mask, steps)
        ours = [train(with_lengths, steps, compiled) for compiled in (False, True)]

    print("step   stock SDPA      eager   compiled")
    for step in range(0, steps, max(steps // 10, 1)):
        print(f"{step:4}  ", *(f"{losses[step]:10.4f}" for losses in (stock, *ours)))
    gap = (torch.stack(ours) - stock).abs().max()
    print(f"The loss fell from {stock[0]:.2f} to {stock[-1]:.2f}. Largest gap: {gap:.1e}")
    if not gap < LARGEST_GAP:
        sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
