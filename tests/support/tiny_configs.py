"""Small configurations for any transformers model, made from its default one."""

import re

from transformers import PreTrainedConfig

VOCABULARY = 128
# The first pattern that matches an integer setting's whole name gives its value.
SIZES = {
    r"(src_|tgt_|decoder_|text_|entity_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(intermediate_size\w*|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|d_inner|dff|n_inner)": 64,
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim)|d_model|n_embd|dim|emb_dim|embedding_(size|dim)": 64,
    r"projection_(dim|size)|word_embed_proj_dim|hidden_size_per_layer_input|\w+_lora_rank": 64,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|(linear_)?num_heads|n_heads?": 4,
    r"(v_|linear_)?head_dim|d_kv|kv_channels|(mamba_)?d_head": 16,
    r"lru_width|upsample_groups": 64,
    r"num_kv_shared_layers": 0,
    r"mamba_n_heads": 8,
    r"mamba_d_ssm": 128,
    r"num_frames|frames_per_clip": 4,
    r"max_source_positions|max_length": 48,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|n_groups|first_k_dense_replace": 1,
    r"sliding_window|attention_chunk_size": 6,
    r"(mamba_)?chunk_size|mamba_d_state|ssm_state_size|linear_(key|value)_head_dim": 8,
}
# Some defaults leave these out, though the model needs them.
REQUIRED = {"num_key_value_heads": 4, "pad_token_id": 1, "vocab_size": VOCABULARY, "head_dim": 16}
REQUIRED |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
REQUIRED |= {"attn_layer_indices": [1], "lru_width": 64}
DEPTHS = r"(\w+_)?(num_hidden_layers|num_layers)|(num_)?(en|de)coder_layers|n_layers?|depth"


def _small(name, value, config, has_sizes, layers):
    if name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
        is_special = name.startswith(("pad", "bos", "eos", "decoder_start"))
        return 1 if is_special else 3 if name.startswith("image_token") else 4
    if name in ("depths", "num_blocks") and isinstance(value, list | tuple):
        return [min(depth, 2) for depth in value]
    if type(value) is not int:
        return value
    if re.fullmatch(DEPTHS, name):
        return min(value, layers or value)
    if name == "num_key_value_heads" and value != getattr(config, "num_attention_heads", value):
        return 2 if has_sizes else value
    if name == "image_size" and type(patch := getattr(config, "patch_size", None)) is int:
        return value if hasattr(config, "depths") else min(value, 4 * patch)
    if name == "mm_tokens_per_image":
        return 4
    for pattern, size in SIZES.items():
        if re.fullmatch(pattern, name) and (has_sizes or size == VOCABULARY):
            return size if size == VOCABULARY else min(size, value)
    return value


def _fit_to_the_sizes(settings, config):
    settings |= {name: size for name, size in REQUIRED.items() if settings.get(name, 0) is None}
    rope = settings.get("rope_parameters") or {}
    if "mrope_section" in (*rope, *(config.ignore_keys_at_rope_validation or ())):
        half = int(8 * rope.get("partial_rotary_factor", 1))
        sections = [half - 2 * (half // 3), half // 3, half // 3]
        settings["rope_parameters"] = rope | {"mrope_section": sections}
    if settings.get("qk_rope_head_dim"):  # Latent attention derives its head sizes.
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
        settings.pop("qk_head_dim", None)


def shrunk(config, has_sizes, layers):
    """Made anew, so that what the class derives from its settings is derived again."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = shrunk(value, has_sizes, layers)
        elif not name.startswith(("_", "ignore_keys")):
            settings[name] = _small(name, value, config, has_sizes, layers)
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in settings.items():
        is_per_layer = isinstance(value, list) and len(value) == depth and name != "depths"
        if is_per_layer and layers and depth > layers:
            # Each kind of layer stays, and so does the last.
            rare = [kind for kind in value if kind != value[-1]][:1]
            settings[name] = [*rare, *value[-layers + len(rare) :]]
    if not layers and hasattr(config, "out_indices"):
        settings["out_indices"] = list(config.out_indices)
    if has_sizes:
        _fit_to_the_sizes(settings, config)
    return type(config)(**settings)
