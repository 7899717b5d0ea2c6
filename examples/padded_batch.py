"""Causal attention over a padded batch, checked against the float64 oracle."""

import sys

import torch

import torch_sdpa_rocm
from torch_sdpa_rocm.reference import dense_attention_reference


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"  # ROCm's GPUs are "cuda" too
    query, key, value = torch.randn(3, 4, 8, 256, 64, dtype=torch.bfloat16, device=device)
    lengths = torch.tensor([256, 100, 17, 1], device=device)
    # Whatever the padding holds, it changes no result.
    for sequence, length in enumerate(lengths.tolist()):
        value[sequence, :, length:] = torch.nan

    arguments = query, key, value, lengths, lengths
    output, logsumexp = torch_sdpa_rocm.attention(*arguments, is_causal=True)

    expected, _ = dense_attention_reference(*arguments, is_causal=True)
    error = (output - expected).abs().max().item()
    print(torch_sdpa_rocm.explain(query, key, value, key_lengths=lengths, is_causal=True))
    print(f"output {list(output.shape)} and logsumexp {list(logsumexp.shape)} on {output.device}")
    print(f"largest error against float64: {error:.4f}")
    if not error < 0.03:
        sys.exit("That is more than bfloat16 explains.")


if __name__ == "__main__":
    main()
