"""Other libraries' models under `enable()`, and PyTorch's inference fast path."""

import pytest
import torch
from torch import nn

from benchmarks.whole_models.networks import is_live, tiny
from support.routing import (
    EVERY_CHIP,
    ONE_CHIP,
    assert_as_accurate,
    assert_ours,
    assert_stock,
    on,
    routed,
    with_gradients,
)
from torch_sdpa_rocm import record

# Each has more than 128 tokens at this size.
SIZES = {"encoder": 136, "unet": 12, "dit": 24, "vae": 24, "vit": 192, "llama": 136}


@pytest.mark.sampled
@pytest.mark.parametrize("chip", EVERY_CHIP)
@pytest.mark.parametrize("name", SIZES)
def test_a_model_matches_stock_pytorch(chip, name):
    def step(is_mixed=True):
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            output = network.run()
        output, *gradients = with_gradients(output, list(network.model.parameters()))
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    with on(chip) as device:
        with torch.device(device):
            network = tiny(name, torch.float32, SIZES[name])
        stock = step()
        found, passes = routed(step)
        with record() as afterwards:
            assert step()[0].equal(stock[0]) and not afterwards
    # The middle of the UNet has 36 tokens, whose cross-attention is left to PyTorch.
    assert_ours([run for run in passes if run.sizes[1] > 128], "forward", "backward")
    assert_as_accurate(found, stock, step(is_mixed=False))


def masks_of(kind, device):
    padding = ~is_live(3, 136).to(device)
    causal = torch.ones(136, 136, dtype=torch.bool, device=device).triu(1)
    return (padding if "padding" in kind else None), (causal if "causal" in kind else None)


def infer(model, run):
    """Gives ours, and what it ran, after holding it to stock PyTorch."""
    tokens = torch.randn(3, 136, 128, device=next(model.parameters()).device)
    with torch.no_grad():
        exact = run(model.eval().bfloat16().float(), tokens.bfloat16().float())
        stock = run(model.bfloat16(), tokens.bfloat16())
        found, passes = routed(lambda: run(model, tokens.bfloat16()))
    assert_as_accurate([found], [stock], [exact])
    return found, passes


@pytest.mark.parametrize("chip", ONE_CHIP)
@pytest.mark.parametrize("kind", ["padding", "causal", "causal padding"])
def test_the_fast_path_of_multi_head_attention(chip, kind):
    def run(model, x, need_weights=False):
        return model(x, x, x, padding, need_weights, causal)[0]

    with on(chip) as device:
        padding, causal = masks_of(kind, device)
        model = nn.MultiheadAttention(128, 2, batch_first=True, device=device)
        nn.init.normal_(model.in_proj_bias)
        assert_ours(infer(model, run)[1], "forward")
        assert_stock(infer(model, lambda *given: run(*given, True))[1], "need_weights")


@pytest.mark.parametrize("chip", ONE_CHIP)
@pytest.mark.parametrize("is_nested", [True, False])
def test_the_fast_path_of_the_encoder(chip, is_nested):
    with on(chip) as device:
        padding, _ = masks_of("padding", device)
        layer = nn.TransformerEncoderLayer(128, 2, 64, batch_first=True, device=device)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=is_nested)
        found, passes = infer(model, lambda model, x: model(x, src_key_padding_mask=padding))
    assert_ours(passes, "forward")
    assert [run.operator for run in passes] == ["varlen_" * is_nested + "attention"] * 2
    assert found[padding].any() != is_nested
