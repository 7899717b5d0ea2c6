"""The table of tiers in docs/backends.md says what the selector does."""

import pytest
import torch

from support.checks import random_inputs
from support.mock_hip import device_of
from support.processes import ROOT
from torch_sdpa_rocm import explain
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES

CHIPS = [*AMD_ARCHITECTURES, "sm_90"]
SQUARE = torch.zeros(600, 600)
# By the first cell of each row: calls at its corners.
CALLS = {
    "D = Dv from 32 to 256 in steps of 8, or 192 / 128": [{"dim": dim} for dim in range(32, 257, 8)]
    + [{"dim": 192, "value_dim": 128}],
    "Any other head size": [{"dim": 24}, {"dim": 100}, {"dim": 576}, {"value_dim": 128}],
    "Lengths, a causal mask or a window": [
        {"key_lengths": torch.tensor([5]), "key_starts": torch.tensor([1])},
        {"is_causal": True, "window_left": 3},
    ],
    "A bias or mask, sinks, ALiBi, dropout, any sign of scale": [
        {"bias": SQUARE},
        {"bias": SQUARE.bool().T},
        {"sinks": torch.zeros(1)},
        {"alibi_slopes": torch.ones(1)},
        {"dropout_p": 0.1},
        {"scale": -1.0},
    ],
    "A soft cap from 1/128 to 128": [{"softcap": 1 / 128}, {"softcap": 128.0}],
    "Any other soft cap": [{"softcap": 0.007}, {"softcap": 129.0}],
    "A bias whose copy exceeds both 256 MiB and Q, K and V": [
        {"queries": 9000, "bias": torch.empty(9000, 9000)}
    ],
    "fp32": [{"dtype": torch.float32}],
    "Sk from 33 to 128, D up to 128": [{"keys": 33}, {"keys": 128, "dim": 128}],
    "Sk up to 32": [{"keys": 1}, {"keys": 32}],
    "Sq from 65 to 128, Sk from 33 to 128, D up to 128": [{"queries": 65}, {"queries": 128}],
    "Sq from 65 to 128, more keys, D up to 128": [{"queries": 65, "keys": 129}],
    "Sq from 17 to 64": [{"queries": 17}, {"queries": 64, "keys": 600}],
    "Sq up to 16, Sk over 64 (decode)": [{"queries": 16, "keys": 65}],
}  # fmt: skip


def documented():
    text = (ROOT / "docs/backends.md").read_text().partition("## Tiers")[2].partition("\n## ")[0]
    heading, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines() if line[:1] == "|")
    assert heading[1:] == ["gfx942, gfx950, gfx1250", "Hopper"]
    return {call: [amd] * 3 + [hopper] for call, amd, hopper in rows}


@pytest.mark.skipif(triton_version() < (3, 7), reason="AMD's tuned kernels need Triton 3.7")
def test_each_row(hip):
    def tiers(chip, call):
        call = {"queries": 600} | call
        sizes = {
            n: call.pop(n) for n in ("queries", "keys", "dim", "value_dim", "dtype") if n in call
        }
        inputs = [tensor.requires_grad_() for tensor in random_inputs(**sizes)]
        with hip.standing_in(device_of(chip)):
            forward = explain(*inputs, **call)
        return f"{forward.tier} / {forward.backward.tier}"

    found = {
        name: [" or ".join({tiers(chip, call) for call in calls}) for chip in CHIPS]
        for name, calls in CALLS.items()
    }
    assert found == documented()


@pytest.mark.parametrize(
    ("heads", "dim", "trains", "tier"),
    [(2, 64, False, "portable"), (2, 64, True, "tuned"), (1, 64, False, "tuned"),
     (2, 128, False, "tuned")],
)  # fmt: skip
def test_a_floating_bias_on_hopper(hip, heads, dim, trains, tier):
    inputs = [t.requires_grad_(trains) for t in random_inputs(1, 2, 600, dim=dim)]
    with hip.standing_in(device_of("sm_90")):
        assert explain(*inputs, bias=SQUARE.repeat(heads, 1, 1)).tier == tier
