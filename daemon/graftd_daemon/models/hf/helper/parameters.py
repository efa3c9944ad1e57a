"""A built model's parameters in order, each with the stored keys that it is loaded from."""

import copy
import os
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.trainer import Trainer

from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.helper.dry_load import Routes
from graftd_daemon.models.hf.parameter_order import Order, Parameter

# What a PEFT layer holds, in the order in which it registers them.
_LORA_PARTS = (
    *("base_layer", "lora_A", "lora_B"),
    *("lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
)


def _routes(model: Any, keys: list[str]) -> dict[str, list[str]]:
    steps = copy.deepcopy(get_model_conversion_mapping(model))
    return Routes(model, model.state_dict(), steps).of(dict.fromkeys(keys, ()))


def of_model(model: Any, keys: tuple[str, ...]) -> Order:
    sources: dict[str, list[str]] = {}
    for key, names in _routes(model, list(keys)).items():
        if names[1:]:
            raise UnknownArchitectureError(f"transformers makes several parameters of {key}")
        sources.setdefault(names[0], []).append(key)
    model.tie_weights()
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    trainer: Any = Trainer
    decayed, found = set(trainer.get_decay_parameter_names(None, model)), []
    for name, parameter in model.named_parameters():
        if stored := next(filter(None, map(sources.get, aliases[id(parameter)])), None):
            found.append(Parameter(stored, tuple(parameter.shape), 0 if name in decayed else 1))
    return Order(type(model).__name__, found)


def config_at(base: str) -> str:
    """The text of a base model's config, from a folder or the cache. Nothing is downloaded."""
    try:
        is_folder = os.path.isabs(base)
        file = f"{base}/config.json" if is_folder else try_to_load_from_cache(base, "config.json")
        if isinstance(file, str) and os.path.isfile(file):
            return Path(file).read_text("utf-8-sig")
    except (OSError, ValueError):
        pass
    raise UnknownArchitectureError(
        f"the base model {base} is neither a folder's absolute path nor in the Hugging Face cache"
    )


def of_adapter(model: Any, keys: tuple[str, ...]) -> Order:
    """Order a LoRA's tensors by the modules that they adapt. A new head comes last."""
    ranks = {name: rank for rank, (name, _) in enumerate(model.named_modules())}
    prefix, places = f"{model.base_model_prefix}.", {}
    for key in keys:
        names = key.removeprefix("base_model.model.").split(".")
        depth = next((n for n, name in enumerate(names) if name in _LORA_PARTS), len(names) - 1)
        module, part = ".".join(names[:depth]), names[depth]
        spellings = (module, prefix + module, module.removeprefix(prefix))
        rank = next((ranks[name] for name in spellings if name in ranks), None)
        if rank is None and depth > 1:
            raise UnknownArchitectureError(f"the base model has no {module}")
        inner = _LORA_PARTS.index(part) if part in _LORA_PARTS else 0
        places[key] = (len(ranks) if rank is None else rank, module, inner, names[-1] == "bias")
    ordered = sorted(keys, key=places.__getitem__)
    return Order(type(model).__name__, [Parameter([key], None, None) for key in ordered])
