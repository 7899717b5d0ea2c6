"""Models that transformers runs on "sdpa" through attention layers of their own."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import AutoModel

import torch_sdpa_rocm
from support.models import TINY, assert_near, with_gradients

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
IMAGES = TINY | {"image_size": 8, "patch_size": 2}
CONFIGS = {
    "data2vec": lambda: transformers.Data2VecVisionConfig(
        use_relative_position_bias=True, drop_path_rate=0.0, **IMAGES
    ),
    "sam": lambda: transformers.SamVisionConfig(
        window_size=2, global_attn_indexes=[1], mlp_dim=32, output_channels=8, **IMAGES
    ),
}


def built(family, implementation):
    torch_sdpa_rocm.integrations.transformers.register()
    model = AutoModel.from_config(CONFIGS[family](), attn_implementation=implementation).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():  # Position biases start at 0.
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def passes_of(model):
    with torch_sdpa_rocm.record() as passes:
        model(torch.randn(2, 3, 8, 8))
    return len(passes)


@DEVICES
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("family", CONFIGS)
def test_their_calls_reach_the_operator(family, is_compiled, device):
    torch.compiler.reset()
    with torch.device(device):
        model, reference = built(family, "sdpa_rocm"), built(family, "eager")
        pixels = torch.randn(2, 3, 8, 8)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    with torch.backends.cudnn.flags(allow_tf32=False):
        with torch_sdpa_rocm.record() as passes:
            found = with_gradients(model, run(pixels)[0])
        expected = with_gradients(reference, reference(pixels)[0])
    assert [each.direction for each in passes] == ["forward"] * 2 + ["backward"] * 2
    for ours, eager in zip(found, expected, strict=True):
        assert_near(ours, eager)


def test_only_while_the_model_is_on_sdpa_rocm():
    ours, stock = built("sam", "sdpa_rocm"), built("sam", "sdpa")
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    assert [passes_of(model) for model in (ours, stock, *copies)] == [2, 0, 2, 2]
    ours.set_attn_implementation("sdpa")
    stock.set_attn_implementation("sdpa_rocm")
    assert [passes_of(model) for model in (ours, stock, *copies)] == [0, 2, 2, 2]
    with pytest.warns(UserWarning, match="built with layers for eager attention, and keeps them"):
        built("sam", "eager").set_attn_implementation("sdpa_rocm")


class OwnAttention(torch.nn.Module):
    def forward(self, config, states):
        if config._attn_implementation == "sdpa":
            return torch.nn.functional.scaled_dot_product_attention(states, states, states)
        raise NotImplementedError


class OwnModel(transformers.PreTrainedModel):
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.attention = OwnAttention()
        self.post_init()

    def forward(self, states):
        return self.attention(self.config, states)


OWN_ATTENTION_CLASSES = {"sdpa": OwnAttention}


def test_a_model_that_asks_for_sdpa_by_name_gets_it_and_says_so():
    torch_sdpa_rocm.integrations.transformers.register()
    with pytest.warns(
        UserWarning, match=r"OwnModel .* torch_sdpa_rocm.integrations.pytorch.enable"
    ):
        model = OwnModel(transformers.PreTrainedConfig(attn_implementation="sdpa_rocm"))
    assert model.config._attn_implementation == "sdpa"
    stock = OwnModel(transformers.PreTrainedConfig(attn_implementation="sdpa"))
    torch.testing.assert_close(model(states := torch.randn(1, 1, 3, 8)), stock(states))
    assert (passes_of(model), passes_of(stock)) == (1, 0)
