"""How PEFT saves an adapter of a model: which weights it can hold, their keys, and its config."""

import re
from collections import Counter
from math import prod
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.models import anatomy
from graftd_daemon.models.adapters.adapter_keys import PEFT_PREFIX
from graftd_daemon.models.adapters.base_model import BaseModel
from graftd_daemon.models.hf.loaded_weights import Weight

_LAYERS = ("linear", "embedding", "convolution")
_ROUTED = re.compile(r"\.(experts\.\w+_proj|(gate|router)\.weight)\Z")
_TABLE_ENDINGS = ("embedding", "embeddings", "embed", "emb", "wpe")


def _guessed(name: str, weight: Weight) -> Weight:
    """The kind of a weight whose module is unknown."""
    path = tuple(name.split("."))
    if len(path) < 2 or path[-1] != "weight":
        return weight
    if len(weight.shape) > 2:
        return replace(weight, kind="convolution")
    is_table = anatomy.is_token_table(path) or path[-2].endswith(_TABLE_ENDINGS)
    return replace(weight, kind="embedding" if is_table else "linear")


def _obstacle(name: str, weight: Weight, tensors: dict[str, AnyTensor]) -> str:
    """Why a LoRA cannot hold a weight, or nothing if it can."""
    stored = [tensors[piece.key] for piece in weight.pieces]
    if len(weight.shape) < 2 or not prod(weight.shape):
        return "not a matrix"
    if any(isinstance(each, Tensor) and each.dtype not in dtypes.FLOATS for each in stored):
        return "not floating-point"
    if weight.is_tied:
        return "tied to another weight"
    if weight.obstacle:
        return f"loaded by {weight.obstacle}"
    # PEFT adapts a bare parameter only if a module's call uses it, which routers and experts do.
    is_bare = weight.kind == "parameter" and len(weight.shape) < 4 and _ROUTED.search(name)
    return "" if is_bare or weight.kind in _LAYERS else "not a layer that PEFT adapts"


def choose(
    model: BaseModel, tensors: dict[str, AnyTensor]
) -> tuple[dict[str, Weight], dict[str, str]]:
    """The loaded weights that a LoRA can hold, and for each other stored key why it cannot."""
    chosen, reasons = {}, dict.fromkeys(tensors, "not a weight of the model")
    names = Counter(tensor.tie for tensor in tensors.values())
    for name, weight in model.weights.items():
        if weight.kind == "unknown":
            weight = replace(_guessed(name, weight), is_tied=names[tensors[name].tie] > 1)
        if reason := _obstacle(name, weight, tensors):
            reasons |= {piece.key: reason for piece in weight.pieces}
        else:
            chosen[name] = weight
    held = {piece.key for weight in chosen.values() for piece in weight.pieces}
    return chosen, {key: reason for key, reason in reasons.items() if key not in held}


def matrix_shape(weight: Weight) -> tuple[int, ...]:
    if weight.kind == "parameter":
        return weight.shape[-2:]
    return weight.shape[0], prod(weight.shape[1:])


def factor_keys(weights: dict[str, Weight]) -> dict[str, list[str]]:
    """The keys of each weight's A and B. A module's earlier parameters are wrapped more deeply."""
    keys, later = {}, Counter(name.rpartition(".")[0] for name in weights)
    for name, weight in weights.items():
        module = name.rpartition(".")[0]
        later[module] -= 1
        stem = PEFT_PREFIX + module + ".base_layer" * later[module]
        form = "lora_embedding_{}" if weight.kind == "embedding" else "lora_{}.weight"
        keys[name] = [f"{stem}.{form.format(side)}" for side in "AB"]
    return keys


def config(
    weights: dict[str, Weight], rank: int, base: str, model: dict[str, Any] | None
) -> dict[str, Any]:
    """The config of an adapter of these weights, whose scale is 1."""
    bare = [name for name, weight in weights.items() if weight.kind == "parameter"]
    fields = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "inference_mode": True,
        "fan_in_fan_out": any(w.is_transposed and w.kind == "linear" for w in weights.values()),
        "target_modules": [name.removesuffix(".weight") for name in weights if name not in bare],
    }
    if bare:  # the version tells a reader how the factors of a stack are laid out
        fields |= {"target_parameters": bare, "peft_version": "0.22.0"}
    if classes := (model or {}).get("architectures"):
        fields["auto_mapping"] = {"base_model_class": classes[0], "parent_library": "transformers"}
    return fields
