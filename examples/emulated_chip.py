"""Tries one shape on each AMD chip's machine code, with no GPU. Needs Triton and LLVM 22."""

import sys

import torch

from torch_sdpa_rocm import attention, reference, testing


def main() -> None:
    query, key, value = torch.randn(3, 2, 4, 300, 64, dtype=torch.bfloat16)
    lengths = torch.tensor([300, 77])
    expected, _ = reference.dense_attention_reference(query, key, value, lengths, is_causal=True)

    for arch in sys.argv[1:] or ["gfx942", "gfx950", "gfx1250"]:
        with testing.emulate(arch) as chip:
            output, _ = attention(query, key, value, lengths, is_causal=True)
        error = (output - expected).abs().max()
        print(f"emulated {arch}: ran {', '.join(chip.launches)}; largest error {error:.4f}")


if __name__ == "__main__":
    main()
