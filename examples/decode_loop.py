"""Decodes over a paged fp8 cache. On a GPU every step replays one graph, as the lengths grow."""

import sys

import torch

from torch_sdpa_rocm import paged_attention, reference

HEADS, KEY_HEADS, DIM = 8, 2, 128
PAGE_SIZE, PAGES_PER_SEQUENCE, STEPS = 16, 40, 50
PROMPT_LENGTHS = (500, 3, 127)
CACHE_SCALE = 1 / 32  # a stored number times this is the real one


def quantised(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor / CACHE_SCALE).to(torch.float8_e4m3fn)


@torch.inference_mode()
def main() -> None:
    batch = len(PROMPT_LENGTHS)
    lengths = torch.tensor(PROMPT_LENGTHS)
    table = torch.randperm(batch * PAGES_PER_SEQUENCE).view(batch, -1)
    # Random numbers stand in for the prompts' keys and values, and for each step's projections.
    caches = quantised(torch.randn(2, table.numel(), KEY_HEADS, PAGE_SIZE, DIM))
    key_cache, value_cache = caches
    query = torch.zeros(batch, HEADS, 1, DIM, dtype=torch.bfloat16)
    new_tokens = torch.zeros(batch, 2, KEY_HEADS, DIM)
    scale = torch.tensor(CACHE_SCALE)

    def step() -> torch.Tensor:
        pages = table.gather(1, lengths[:, None] // PAGE_SIZE)[:, 0]
        caches[:, pages, :, lengths % PAGE_SIZE] = quantised(new_tokens)
        lengths.add_(1)
        return paged_attention(
            query, key_cache, value_cache, table, lengths, key_scale=scale, value_scale=scale
        )[0]

    output = step()  # The first call loads the kernels, which a capture cannot do.
    graph = torch.cuda.CUDAGraph() if query.is_cuda else None
    if graph:
        with torch.cuda.graph(graph):
            output = step()

    worst = 0.0
    for _ in range(STEPS):
        query.normal_()
        new_tokens.normal_()
        if graph:
            graph.replay()
        else:
            output = step()
        key, value = (caches.float() * CACHE_SCALE)[:, table].transpose(2, 3).flatten(3, 4)
        expected, _ = reference.dense_attention_reference(query, key, value, lengths)
        worst = max(worst, float((output - expected).norm() / expected.norm()))

    how = "from one captured graph" if graph else "on the CPU, which has no graphs"
    print(
        f"{STEPS} steps {how}. The lengths grew from {list(PROMPT_LENGTHS)} to {lengths.tolist()}."
    )
    print(f"Largest relative error: {worst:.4f}")
    sys.exit(0 if worst < 0.01 else 1)


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        main()
