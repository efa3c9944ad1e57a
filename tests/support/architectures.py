"""Tiny models of the architectures that the installed transformers has.

Each is its type's default config, shrunk by the names of its settings. Tests take a seeded sample;
`GRAFTD_ARCHITECTURES` is `all`, or model types with commas between them.
"""

import copy
import os
import random
import warnings
from functools import cache

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

LAYERS = 4
MOST_PARAMETERS = 30_000_000

# A type is built with the head of the first table that lists it.
_TABLES = {
    "multimodal": ["IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "audio": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM"],
    "encoder-decoder": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "encoder": ["MASKED_LM"],
    "causal": ["CAUSAL_LM"],
    "vision": [
        "IMAGE_CLASSIFICATION",
        "OBJECT_DETECTION",
        "SEMANTIC_SEGMENTATION",
        "DEPTH_ESTIMATION",
        "VIDEO_CLASSIFICATION",
    ],
}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"""
_WIDTHS = {
    32: """hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim
        projection_dim out_hidden_size output_hidden_size encoder_hidden_size decoder_hidden_size
        attention_hidden_size cross_attention_hidden_size pooler_hidden_size embedding_dim
        lru_width d_embed output_dim text_embed_dim vision_embed_dim""",
    48: """intermediate_size n_inner d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim dff
        ffn_hidden_size hidden_dim mlp_dim intermediate_size_mlp dense_intermediate_size
        decoder_intermediate_size encoder_intermediate_size dim_ff""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size""",
    16: """head_dim d_kv d_head attention_head_dim kv_channels kv_lora_rank q_lora_rank v_head_dim
        qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim rotary_dim
        global_head_dim swa_head_dim index_head_dim hidden_size_per_layer_input mamba_d_state""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        linear_num_value_heads""",
    2: """num_attention_heads n_head n_heads num_heads encoder_attention_heads num_key_value_heads
        decoder_attention_heads num_kv_heads num_experts_per_tok moe_topk moe_k index_n_heads
        linear_num_key_heads encoder_num_attention_heads decoder_num_attention_heads
        encoder_num_key_value_heads decoder_num_key_value_heads""",
    1: "n_group topk_group first_k_dense_replace",
}
_VOCABULARY = 128
# For the types that the sizes above do not shrink, or whose defaults leave a setting out.
_FURTHER = {
    "text_hidden_size": 32,
    "audio_hidden_size": 32,
    "codebook_dim": 32,
    "upsample_groups": 32,
    "base_channels": 32,
    "d_latents": 32,
    "upsample_initial_channel": 64,
    "num_filters": 2,
    "n_shared_experts": 1,
    "vocab_size": _VOCABULARY,
    "prediction_length": 4,
}
_GIVEN = {
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "emu3": {"vocabulary_map": {"<image>": 3}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4, "n_groups": 1},
}
_DERIVED = ("qk_head_dim", "mamba_d_head")


def _types():
    found = {}
    for family, tables in _TABLES.items():
        for table in tables:
            for kind, name in getattr(auto, f"MODEL_FOR_{table}_MAPPING_NAMES", {}).items():
                found.setdefault(kind, (family, name))
    for kind, name in auto.MODEL_MAPPING_NAMES.items():
        found.setdefault(kind, ("other", name))
    return {
        kind: (family, name if isinstance(name, str) else name[0])
        for kind, (family, name) in sorted(found.items())
    }


TYPES = _types()  # each model type's family and class name


def chosen(per_family=2, families=(*_TABLES, "other"), seed=0):
    """The model types that a sweep goes through. `tiny_config` is None for a few of them."""
    asked = os.environ.get("GRAFTD_ARCHITECTURES")
    groups = [[kind for kind in TYPES if TYPES[kind][0] == family] for family in families]
    if asked:
        return [k for group in groups for k in group if asked == "all" or k in asked.split(",")]
    return [kind for group in groups for kind in random.Random(seed).sample(group, per_family)]


def _shrunk(fields, sizes, shallow):
    depths = {fields[name] for name in _DEPTHS.split() if type(fields.get(name)) is int}
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and not name.startswith(("id2", "label2", "rope")):
            value = _shrunk(value, sizes, shallow)
        elif value is None and name in sizes and "vocab_size" in sizes:
            value = sizes[name]
        elif type(value) is int and name in sizes:
            value = min(value, sizes[name])
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")):
            value = value if value < _VOCABULARY else 64 + value % 64
        elif type(value) is int and name.endswith(("vocab_size", "vocab_size_per_layer_input")):
            value = min(value, _VOCABULARY)
        elif shallow and type(value) is int and name in _DEPTHS.split():
            value = min(value, LAYERS)
        elif shallow and isinstance(value, list) and len(value) in depths and len(value) > LAYERS:
            # Keep one layer of each kind.
            rare = [item for item in value if item not in value[:LAYERS] and type(item) is str]
            value = value[: LAYERS - 1] + (rare or value[LAYERS - 1 :])[:1]
        elif name == "depths" and isinstance(value, list):
            value = [min(depth, 2) if type(depth) is int else depth for depth in value]
        if not (sizes and name in _DERIVED):
            small[name] = value
    return small


@cache
def _tiny_config(kind):
    name = TYPES[kind][1]
    narrow = {setting: size for size, names in _WIDTHS.items() for setting in names.split()}
    wide = {setting: size * 4 if size > 4 else size for setting, size in narrow.items()}
    hidden = {setting: size for setting, size in narrow.items() if size in (48, 24, 4)}
    try:
        model_class, config_class = getattr(transformers, name), transformers.CONFIG_MAPPING[kind]
        default = config_class().to_dict()
    except Exception:  # it needs another package, or has no default
        return None
    for sizes in (narrow, wide, hidden, {}, narrow | _FURTHER):
        for shallow in (True, False):
            try:
                fields = _shrunk(copy.deepcopy(default), sizes, shallow) | _GIVEN.get(kind, {})
                config = config_class.from_dict(fields | {"architectures": [name]})
                with torch.device("meta"):
                    count = model_class(copy.deepcopy(config)).num_parameters()
            except Exception:
                continue
            if count <= MOST_PARAMETERS:
                return config
            break
    return None


def tiny_config(kind):
    """A small config of this model type, or None if none could be made."""
    with warnings.catch_warnings(action="ignore"):
        return copy.deepcopy(_tiny_config(kind))


def model_class(kind):
    return getattr(transformers, TYPES[kind][1])


def save_tiny(kind, folder):
    """Save a seeded model of this type with transformers. Returns whether one could be made."""
    if (config := tiny_config(kind)) is None:
        return False
    torch.manual_seed(0)
    try:
        model_class(kind)(config).save_pretrained(folder)
    except Exception:
        return False
    return True
