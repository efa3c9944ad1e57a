"""The description of a built model: its stored keys, and the settings of its layers."""

import os
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from graftd_daemon.models.hf.architecture import (
    Architecture,
    Layer,
    Shapes,
    Stack,
    UnknownArchitectureError,
)
from graftd_daemon.models.hf.helper.meta_model import summary


def describe(model: Any) -> Architecture:
    state, tied = model.state_dict(), model.all_tied_weights_keys
    try:
        shapes = stored_shapes(model, {key: state[key] for key in state if key not in tied})
    except Exception as error:
        raise UnknownArchitectureError(f"transformers cannot save it: {summary(error)}") from None
    return Architecture(
        name=type(model).__name__,
        prefix=model.base_model_prefix,
        shapes=shapes,
        tied={_stored_key(model, state, a): _stored_key(model, state, b) for a, b in tied.items()},
        optional=sorted(model._keys_to_ignore_on_load_missing or ()),
        ignored=sorted(model._keys_to_ignore_on_load_unexpected or ()),
        stacks=[
            Stack(path, stored_prefix(model, path, module), [_layer(each) for each in module])
            for path, module in model.named_modules()
            if isinstance(module, torch.nn.ModuleList) and len(module)
        ],
    )


def stored_shapes(model: Any, state: dict[str, torch.Tensor]) -> Shapes:
    """The keys and shapes under which `save_pretrained` would write these tensors."""
    return {key: tuple(each.shape) for key, each in revert_weight_conversion(model, state).items()}


def stored_names(model: Any) -> dict[str, str]:
    """The stored key of each tensor that `save_pretrained` renames and leaves as it is."""
    state = model.state_dict()
    loaded = {id(tensor): key for key, tensor in state.items()}
    try:
        stored = revert_weight_conversion(model, dict(state))
    except Exception as error:
        raise UnknownArchitectureError(f"transformers cannot save it: {summary(error)}") from None
    return {loaded[id(t)]: key for key, t in stored.items() if loaded.get(id(t), key) != key}


def _stored_key(model: Any, state: dict[str, torch.Tensor], key: str) -> str:
    try:
        [stored] = stored_shapes(model, {key: state[key]})
    except Exception:  # it is stored split, or fused with others
        return key
    return stored


def stored_prefix(model: Any, path: str, stack: torch.nn.ModuleList) -> str | None:
    """What precedes the layer number in the stack's stored keys, judged by its last layer."""
    number, layer = len(stack) - 1, stack[-1]
    try:
        keys = stored_shapes(model, layer.state_dict(prefix=f"{path}.{number}."))
    except Exception:  # it is stored fused with tensors of other layers
        return None
    shared = os.path.commonprefix(list(keys))  # noqa: RUF071
    if shared.startswith(f"{path}.{number}."):
        return path
    prefix, found, _ = shared.rpartition(f".{number}.")
    return prefix if found else None


def _layer(layer: torch.nn.Module | None) -> Layer:
    settings = {}
    for path, module in layer.named_modules() if layer is not None else ():
        if path:
            settings[path] = type(module).__name__
        for name, value in vars(module).items():
            if name != "training" and not name.startswith("_") and is_plain(value):
                settings[f"{path}.{name}".lstrip(".")] = repr(value)
    return Layer(type(layer).__name__, settings)


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str)
