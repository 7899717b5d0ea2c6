"""Flattened batches, and the other keywords that transformers' layers pass to attention."""

import pytest
import torch
import transformers
from torch.nn import Identity
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModel, masking_utils

from support.models import (
    GROUPED,
    TINY,
    assert_near,
    batch,
    flattened,
    running_on,
    tiny,
    with_gradients,
)
from torch_sdpa_rocm import integrations
from torch_sdpa_rocm.integrations._transformers_attention import attend
from torch_sdpa_rocm.integrations._transformers_masks import make_mask

OFFSETS = [0, 5, 14, 18]


def check_documents(model, inputs, documents, tolerance=1e-4):
    def states(**inputs):
        result = model(**inputs)
        return result.logits if "logits" in result else result.last_hidden_state

    with running_on(model, "sdpa_rocm") as calls:
        output = states(**inputs).flatten(0, 1)
    found = with_gradients(model, output)
    with running_on(model, "eager"):
        output = torch.cat([states(input_ids=tokens)[0] for tokens in documents])
    for ours, alone in zip(found, with_gradients(model, output), strict=True):
        assert_near(ours, alone, tolerance)
    return calls.arguments


def offsets_in(calls):
    return [call["cu_seqlens_q"].tolist() for call in calls]


def test_a_flattened_batch_as_collated(backend):
    model = tiny("llama", head_dim=64, initializer_range=0.1).bfloat16()
    calls = check_documents(model, *flattened(), tolerance=0.03)
    assert offsets_in(calls) == [OFFSETS] * 2


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    "collating",
    [
        {},
        {"return_position_ids": False},
        {"return_flash_attn_kwargs": False},
        {"return_flash_attn_kwargs": False, "position_ids_start": 2},
        {"return_flash_attn_kwargs": False, "return_position_ids": False, "return_seq_idx": True},
    ],
    ids=["both", "offsets", "positions", "positions_from_2", "seq_idx"],
)
def test_whatever_marks_the_documents(collating, use_cache):
    inputs, documents = flattened(**collating)
    calls = check_documents(tiny("mistral"), inputs | {"use_cache": use_cache}, documents)
    assert offsets_in(calls) == [OFFSETS] * 2
    assert {(call["max_seqlen_q"], call["window_left"]) for call in calls} == {(9, 4)}


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3", "bert", "modernbert"])
def test_documents_keep_caps_sinks_and_two_sided_windows(family):
    options = {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}
    model = tiny(family, AutoModel, **options if family == "modernbert" else {})
    inputs, documents = flattened()
    del inputs["labels"]
    assert offsets_in(check_documents(model, inputs, documents)) == [OFFSETS] * 2


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama4_text"])
def test_positions_that_the_layers_are_not_given(family):
    options = {"attention_chunk_size": 64} if family == "llama4_text" else {}
    inputs, documents = flattened(return_flash_attn_kwargs=False)
    assert offsets_in(check_documents(tiny(family, **options), inputs, documents)) == [OFFSETS] * 2


@pytest.mark.parametrize("use_cache", [True, False])
def test_documents_in_several_rows(use_cache):
    inputs, documents = flattened((5, 4, 2, 7), return_flash_attn_kwargs=False)
    inputs = {name: tensor.view(2, 9) for name, tensor in inputs.items()}
    calls = check_documents(tiny("llama"), inputs | {"use_cache": use_cache}, documents)
    assert offsets_in(calls) == [[0, 5, 9, 11, 18]] * 2


@pytest.mark.parametrize(
    ("positions", "offsets"),
    [
        ([[5, 6, 7, 0, 1, 0]], [0, 3, 5, 6]),
        ([[0, 1, 0, 1, 2, 1]], [0, 2, 5, 6]),
        ([[0, 1, 0, 1, 2, 3], [0, 1, 1, 0, 4, 5]], [0, 2, 6, 12]),
    ],
    ids=["begun_earlier", "filled_with_ones", "beside_an_image"],
)
def test_each_row_starts_again_by_itself(positions, offsets):
    model, positions = tiny("llama"), torch.tensor(positions)
    with running_on(model, "sdpa_rocm") as calls:
        model(torch.randint(3, 99, positions.shape), position_ids=positions)
    assert offsets_in(calls.arguments) == [offsets] * 2


def test_a_short_max_length_changes_nothing():
    inputs, documents = flattened()
    check_documents(tiny("llama"), inputs | {"max_length_q": 2, "max_length_k": None}, documents)


@pytest.mark.parametrize("extra", ["padding", "own_mask", "position_bias"])
def test_documents_with_what_varlen_attention_cannot_take(extra):
    query, key, value = torch.randn(3, 1, 2, 18, 8)
    offsets, document = torch.tensor(OFFSETS), torch.tensor([0] * 5 + [1] * 9 + [2] * 4)
    kept = (document[:, None] == document).tril()
    mask, bias = make_mask(1, 18, 18), torch.zeros(1, 2, 18, 18)
    if extra == "position_bias":
        bias.normal_()
    else:
        padding = torch.arange(18)[None] != 7
        kept, mask = kept & padding, make_mask(1, 18, 18, attention_mask=padding)
        mask = torch.where(mask, 0.0, -torch.inf) if extra == "own_mask" else mask
    keywords = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    keywords["position_bias"] = bias if extra == "position_bias" else None
    found, _ = attend(Identity(), query, key, value, mask, **keywords)
    expected = scaled_dot_product_attention(query, key, value, bias.masked_fill(~kept, -torch.inf))
    torch.testing.assert_close(found.transpose(1, 2), expected)


@pytest.mark.parametrize("position_bias", [None, torch.zeros(1, 1, 4, 9)], ids=["varlen", "dense"])
def test_documents_with_more_keys_than_queries(position_bias):
    query, (key, value) = torch.randn(1, 2, 4, 8), torch.randn(2, 1, 2, 9, 8)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 1, 4]), "cu_seq_lens_k": torch.tensor([0, 4, 9])}
    found, _ = attend(Identity(), query, key, value, None, position_bias=position_bias, **offsets)
    kept = torch.block_diag(torch.ones(1, 4), torch.ones(3, 5).tril(2)).bool()
    expected = scaled_dot_product_attention(query, key, value, kept)
    torch.testing.assert_close(found.transpose(1, 2), expected)


def test_positions_that_mark_no_documents():
    """An image's, and any that come with a mask."""
    model, tokens = tiny("llama"), torch.randint(3, 99, (1, 6))
    for positions, mask in [([0, 1, 1, 0, 4, 5], None), ([0, 1, 2] * 2, torch.ones(1, 6))]:
        logits = []
        for implementation in ("sdpa_rocm", "eager"):
            with running_on(model, implementation):
                logits.append(model(tokens, mask, torch.tensor([positions])).logits)
        assert_near(*logits)


def test_an_image_encoder_does_not_take_the_texts_documents():
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2} | TINY
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=TINY | GROUPED, image_token_index=98
    )
    integrations.transformers.register()
    model = AutoModel.from_config(config, attn_implementation="sdpa_rocm").eval()
    inputs, _ = flattened()
    keywords = {name: inputs[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    pixels = torch.randn(1, 3, 4, 4)
    assert torch.equal(model.vision_tower(pixels, **keywords)[0], model.vision_tower(pixels)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seq_lens_q": [0, 5, 14, 17]}, "cu_seq_lens_q must rise .* 18; got"),
        ({"cu_seq_lens_k": [1, 5, 14, 18]}, "cu_seq_lens_k must rise from 0"),
        ({"cu_seq_lens_k": [0, 14, 5, 18]}, "cu_seq_lens_k must rise from 0"),
        ({"cu_seq_lens_k": [0, 18]}, "the same documents, got 3 and 1"),
        ({"cu_seq_lens_k": None}, "needs cu_seq_lens_k as a tensor"),
    ],
)
def test_offsets_that_do_not_fit_are_refused(change, message):
    change = {name: offsets and torch.tensor(offsets) for name, offsets in change.items()}
    with pytest.raises(ValueError, match=message):
        tiny("llama")(**flattened()[0] | change)


def test_documents_in_chunked_attention_are_refused():
    with pytest.raises(ValueError, match="attends in chunks of 4"):
        tiny("llama4_text")(**flattened()[0])


@pytest.mark.parametrize("name", ["block_indices", "block_table", "read_index", "head_mask"])
def test_keywords_that_are_not_served_are_refused(name):
    with pytest.raises(ValueError, match=f"LlamaAttention .* `{name}`"):
        tiny("llama")(**batch(), **{name: torch.ones(1)})


@pytest.mark.parametrize("is_additive", [False, True])
def test_keys_that_are_selected_by_index(is_additive):
    tensors, mask = torch.randn(3, 1, 2, 4, 8), make_mask(1, 4, 4)
    mask = torch.where(mask, 0.0, torch.finfo().min) if is_additive else mask
    indices = torch.tensor([[[0, 3], [1, -1], [0, 2], [4, 1]]], dtype=torch.int32)
    kept = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0]]).bool()
    found, _ = attend(Identity(), *tensors, mask, indices=indices)
    torch.testing.assert_close(found.transpose(1, 2), scaled_dot_product_attention(*tensors, kept))


def eager_attention_forward(module, query, key, value, mask, gate=1, **kwargs):
    scale = kwargs.get("temperature")
    return gate * scaled_dot_product_attention(query, key, value, mask, scale=scale), None


class GatedAttention(torch.nn.Module):
    """A layer of this file, and so of the eager function above."""


@pytest.mark.filterwarnings("error")
def test_an_unknown_keyword_is_refused_if_eager_attention_reads_it():
    arguments = *torch.randn(3, 1, 1, 4, 8), None
    for name in ("gate", "temperature"):
        with pytest.raises(
            ValueError, match=f"GatedAttention computes its attention with `{name}`"
        ):
            attend(GatedAttention(), *arguments, **{name: 2.0})
    found, _ = attend(GatedAttention(), *arguments, gate=None, document_names=["a"])
    assert torch.equal(found, attend(GatedAttention(), *arguments)[0])
    with pytest.warns(UserWarning, match=r"Identity passes \['gate'\]"):
        attend(Identity(), *arguments, gate=2.0, use_cache=True)


@pytest.mark.parametrize(("window", "left", "right"), [(3, 2, 2), ((1, 2), 1, 2), ((-1, 1), 6, 1)])
def test_a_two_sided_window_without_a_mask(window, left, right):
    tensors = torch.randn(3, 1, 2, 6, 8)
    found, _ = attend(Identity(), *tensors, None, is_causal=False, sliding_window=window)
    kept = torch.ones(6, 6, dtype=torch.bool).triu(-left).tril(right)
    torch.testing.assert_close(found.transpose(1, 2), scaled_dot_product_attention(*tensors, kept))


def test_a_layer_outside_training_drops_nothing():
    arguments = Identity().eval(), *torch.randn(3, 1, 2, 6, 8), None
    assert torch.equal(attend(*arguments, dropout=0.5)[0], attend(*arguments)[0])


def test_sinks_go_by_either_name():
    arguments, sinks = (Identity(), *torch.randn(3, 1, 2, 6, 8), None), torch.ones(2)
    found, _ = attend(*arguments, s_aux=None, sinks=sinks)
    assert torch.equal(found, attend(*arguments, s_aux=sinks)[0])
    assert not torch.allclose(found, attend(*arguments)[0])


def test_a_sink_for_each_row():
    (query, key, value), sinks = torch.randn(3, 2, 2, 6, 8), torch.randn(2, 2, 6, 1)
    found, _ = attend(Identity(), query, key, value, None, is_causal=False, scaling=1, sinks=sinks)
    weights = torch.cat([query @ key.mT, sinks], -1).softmax(-1)[..., :-1]
    torch.testing.assert_close(found.transpose(1, 2), weights @ value)


def test_a_sink_for_each_row_of_a_flattened_batch():
    tensors, sinks, offsets = (
        torch.randn(3, 2, 2, 6, 8),
        torch.randn(2, 2, 6, 1),
        torch.arange(3) * 6,
    )
    keywords = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    found, _ = attend(Identity(), *tensors, None, sinks=sinks, **keywords)
    torch.testing.assert_close(found, attend(Identity(), *tensors, None, sinks=sinks)[0])


def test_a_mask_with_documents_holds_transformers_values():
    model, positions = tiny("mistral"), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6], [*range(10)]])
    arguments = model.config, torch.ones(2, 10, 32), None, None, positions
    found = masking_utils.create_sliding_window_causal_mask(*arguments)
    model.set_attn_implementation("sdpa")
    assert torch.equal(found, masking_utils.create_sliding_window_causal_mask(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("offsets", [True, False])
def test_the_host_waits_as_often_however_many_layers(offsets):
    waits = []
    for layers in (1, 4):
        with torch.device("cuda"):
            model = tiny("llama", num_hidden_layers=layers)
            inputs, _ = flattened(return_flash_attn_kwargs=offsets)
        model(**inputs)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                model(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert waits[0] == waits[1] > 0
