"""Hold the settings that a run saved against the config of the model that it is converted to.

Two models can have the same tensors and compute different things, and no shape shows it.
"""

from collections.abc import Mapping
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.models.layouts.table import LayoutError
from graftd_protocol.units import counted, listed

Settings = Mapping[str, Any]

# Megatron's options that no config of the families can express, with the values that are off.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_func_clamp_value": (),
    "apply_layernorm_1p": (),
    "attention_output_gate": (),
    "glu_linear_offset": (),
    "layernorm_zero_centered_gamma": (),
    "moe_apply_probs_on_input": (),
    "moe_router_group_topk": (),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
    "no_rope_freq": (),
    "normalization": ("RMSNorm",),
    "qk_l2_norm": (),
    "rotary_interleaved": (),
    "rotary_percent": (1,),
    "softmax_scale": (),
    "softmax_type": ("vanilla",),
}


def _flat(config: Settings) -> dict[str, Any]:
    """A config with its rotary settings at the top, where transformers 4 and 5 both put them."""
    found = dict(config)
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := found.pop(name, None), dict):
            found |= rope | {"rope_type": rope.get("rope_type") or rope.get("type")}
    return found | {"rope_type": found.get("rope_type") or "default"}


def is_rotary(config: Settings) -> bool:
    return "rope_theta" in _flat(config)


def head_counts(config: Settings) -> tuple[int, int]:
    """The numbers of query heads, and of the groups that share a key-value head."""
    heads = config.get("num_attention_heads")
    groups = config.get("num_key_value_heads") or heads
    if (
        type(heads) is not int
        or type(groups) is not int
        or not 0 < groups <= heads
        or heads % groups
    ):
        raise LayoutError("the config does not divide num_attention_heads by num_key_value_heads")
    return heads, groups


def _require(stated: Settings, expected: Settings) -> None:
    differing = [
        f"{name} is {stated[name]!r}, and the config calls for {value!r}"
        for name, value in expected.items()
        if None not in (value, stated.get(name)) and stated[name] != value
    ]
    if differing:
        raise LayoutError(
            f"the reference is another model than was trained: {'; '.join(differing)}"
        )


def _notice_unstated(config: Settings, action: str) -> None:
    heads, groups = head_counts(config)
    progress.notice(
        f"the checkpoint does not state its settings, so none is checked, and {action} by the "
        f"config: {counted(heads, 'head')} in {counted(groups, 'group')}"
    )


def hold_megatron(arguments: Settings, config: Settings) -> None:
    """Refuse a config that computes something other than a run with these `args` did."""
    if "num_attention_heads" not in arguments:
        return _notice_unstated(config, "QKV is split")
    used = {n: v for n, off in _UNSUPPORTED.items() if (v := arguments.get(n)) and v not in off}
    if used:
        said = listed([f"{name}={value}" for name, value in used.items()])
        raise LayoutError(f"it was trained with {said}, which the config cannot express")
    stated, flat, (heads, groups) = dict(arguments), _flat(config), head_counts(config)
    if stated.get("group_query_attention") is False:
        stated["num_query_groups"] = stated["num_attention_heads"]
    if stated.get(stretch := "rotary_seq_len_interpolation_factor", 1) is None:
        stated[stretch] = 1
    scaling, factor = flat["rope_type"], flat.get("factor")
    expected = {
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "norm_epsilon": flat.get("rms_norm_eps"),
        "layernorm_epsilon": flat.get("rms_norm_eps"),
        "swiglu": flat.get("hidden_act", "silu") in ("silu", "swish"),
        "position_embedding_type": "yarn" if scaling == "yarn" else "rope",
        "rotary_base": flat.get("rope_theta"),
        "use_rope_scaling": scaling == "llama3",
        "rope_scaling_factor": factor if scaling == "llama3" else None,
        stretch: factor if scaling == "linear" else 1,
    }
    if not (flat.get("sliding_window") and flat.get("use_sliding_window", True)):
        expected["window_size"] = "none"
    if stated.get("num_experts"):
        is_normalized = flat.get("norm_topk_prob", flat["model_type"] == "mixtral")
        expected["moe_router_topk"] = flat.get("num_experts_per_tok")
        expected["moe_router_pre_softmax"] = not is_normalized
    return _require(stated, expected)


def hold_meta(params: Settings, config: Settings) -> None:
    """Refuse a config that computes something other than the model of a `params.json` does."""
    if "n_heads" not in params:
        return _notice_unstated(config, "rotary pairs are found")
    flat, (heads, groups) = _flat(config), head_counts(config)
    expected = {
        "n_heads": heads,
        "n_kv_heads": groups,
        "norm_eps": flat.get("rms_norm_eps"),
        "rope_theta": flat.get("rope_theta"),
        "use_scaled_rope": flat["rope_type"] == "llama3",
    }
    return _require({"use_scaled_rope": False, **params}, expected)
