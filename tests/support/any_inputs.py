"""Padded batches for any transformers model, guessed from its signature and configuration."""

import inspect

import torch

from support.tiny_configs import VOCABULARY

BATCH, TOKENS, FIRST_WORD = 3, 13, 5
SOUND_MASKS = {"attention_mask", "input_features_mask", "padding_mask"}


def padding(length, side):
    """Row 0 is full and row 1 is padded on the right. Row 2 is padded on `side`."""
    mask = (
        torch.arange(length) < torch.tensor([length, length // 2, length * 3 // 4])[:, None]
    ).long()
    if side == "left":
        mask[2] = mask[2].flip(0)
    return mask


def _setting(config, *names, default=None):
    found = (getattr(config, name, None) for name in names)
    return next((value for value in found if value), default)


def _words(length):
    return torch.randint(FIRST_WORD, VOCABULARY, (BATCH, length))


def _images(config, takes):
    config = _setting(config, "vision_config", "backbone_config", default=config)
    size = _setting(config, "image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = _setting(config, "num_channels", default=3)
    if type(patch := getattr(config, "patch_size", None)) is int:  # Some take 4 x 4 cut patches.
        width = channels * _setting(config, "temporal_patch_size", default=1) * patch**2
        for grid in takes & {"grid_thw", "image_grid_thw"}:
            name = "pixel_values" if "pixel_values" in takes else "hidden_states"
            yield {name: torch.randn(BATCH * 16, width), grid: torch.tensor([[1, 4, 4]] * BATCH)}
        if "spatial_shapes" in takes:
            yield {
                "pixel_values": torch.randn(BATCH, 16, width),
                "pixel_attention_mask": padding(16, "right"),
                "spatial_shapes": torch.tensor([[4, 4], [2, 4], [3, 4]]),
            }
    if max(size) > 256:
        size = (64, 64)
    if "pixel_values" in takes:
        images = {"pixel_values": torch.randn(BATCH, channels, *size)}
        yield images
        if "image_sizes" in takes:
            yield images | {"image_sizes": torch.tensor([size] * BATCH)}
    if frames := _setting(config, "num_frames", "frames_per_clip"):
        name = "pixel_values" if "pixel_values" in takes else "pixel_values_videos"
        yield {name: torch.randn(BATCH, frames, channels, *size)}


def _sounds(config, takes):
    config = _setting(config, "audio_config", "encoder_config", default=config)
    names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim"
    bins = _setting(config, *names, default=80)
    shapes = {
        "input_values": [(4000,), (1, 8000), (_setting(config, "max_length", default=64), bins)],
        "input_features": [
            (96, bins),
            (bins, 2 * _setting(config, "max_source_positions", default=48)),
        ],
    }
    for name in shapes.keys() & takes:
        for shape in shapes[name]:
            sound = {name: torch.randn(BATCH, *shape)}
            for mask in sorted(takes & SOUND_MASKS) if "input_ids" not in takes else ():
                yield sound | {mask: padding(max(shape), "right")}
            yield sound


def _with_placeholders(model, text, images):
    """Language models take each image as a run of tokens, whose count only the encoder knows."""
    features = model.get_image_features(**images, return_dict=True).pooler_output
    count = sum(map(torch.numel, features)) // BATCH // model.get_input_embeddings().embedding_dim
    mask, words = text["attention_mask"], text["input_ids"]

    def inserted(tensor, value):  # where each row is live
        return torch.cat([tensor[:, :5], tensor.new_full((BATCH, count), value), tensor[:, 5:]], 1)

    inputs = {
        "input_ids": inserted(words, model.config.image_token_id),
        "attention_mask": inserted(mask, 1),
    }
    for name in {"mm_token_type_ids", "token_type_ids"} & inspect.signature(
        model.forward
    ).parameters.keys():
        inputs[name] = inserted(torch.zeros_like(words), 1)
    return text | inputs | images


def guesses(model, side):
    """Pairs of a kind of model and a function that gives a batch, the fullest first."""
    config, takes = model.config, inspect.signature(model.forward).parameters.keys()
    rest = {"use_cache": False} if "use_cache" in takes else {}
    if "decoder_input_ids" in takes:
        rest["decoder_input_ids"] = _words(TOKENS)
        rest["decoder_attention_mask"] = padding(TOKENS, side).flip(0)
    has_images = takes & {"pixel_values", "pixel_values_videos", "grid_thw"}
    images, sounds = (
        list(_images(config, takes)) if has_images else [],
        list(_sounds(config, takes)),
    )
    if "input_ids" not in takes:
        yield from (("vision", (rest | inputs).copy) for inputs in images)
        yield from (("audio", (rest | inputs).copy) for inputs in sounds)
        return
    text = rest | {"input_ids": _words(TOKENS), "attention_mask": padding(TOKENS, side)}
    for inputs in images:
        if getattr(config, "image_token_id", None) is not None:
            yield "multimodal", lambda inputs=inputs: _with_placeholders(model, text, inputs)
        else:
            yield "multimodal", (text | inputs).copy
    if not hasattr(config, "audio_token_id"):
        yield from (("multimodal", (text | inputs).copy) for inputs in sounds)
    yield "text", text.copy
