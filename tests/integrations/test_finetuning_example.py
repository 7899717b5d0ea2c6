"""examples/finetune_packed.py, run as a user runs it."""

import re

import pytest

from support.processes import ROOT, run

EXAMPLE = ROOT / "examples/finetune_packed.py"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_loss_falls_and_both_passes_are_packed(device, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Goats pay half fare.\n\nThe fog bell rings twice,\nand the ferry waits.\n")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = run(EXAMPLE, "--steps", 4, "--text", text, **hidden)
    assert result.returncode == 0, result.stdout + result.stderr
    first, last = map(float, re.search(r"from (\S+) to (\S+)\. ", result.stdout).groups())
    assert last < 0.8 * first
    # Each of 30 layers in each step, on a batch of two documents.
    passes = re.findall(r"^(\d+) +(\w+) +(forward|backward) .*  (\d+)  +\d+  +\d+  ", result.stdout, re.M)  # fmt: skip
    assert passes == [("120", "varlen_attention", name, "2") for name in ("forward", "backward")]
