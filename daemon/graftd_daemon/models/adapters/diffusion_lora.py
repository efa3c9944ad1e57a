"""How a kohya or diffusers LoRA, which is one file, is matched to an image model."""

import json
from typing import Any

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.adapters import peft_config
from graftd_daemon.models.adapters.adapter_keys import PEFT_PREFIX, Adapter, Layer
from graftd_daemon.models.adapters.diffusion_names import (
    ADAPTER_PREFIXES,
    DENOISER,
    HOMES,
    flattened,
    modules_under,
)
from graftd_daemon.models.adapters.peft_config import Config
from graftd_daemon.models.adapters.placement import Placement, Update, checked_update
from graftd_daemon.models.hf.architecture import Shapes
from graftd_daemon.models.hf.loaded_weights import Weight
from graftd_protocol.errors import FormatError, NotFoundError, UsageError
from graftd_protocol.units import counted, listed

_SETTINGS = ("__metadata__", "lora_adapter_metadata")  # diffusers' copy of the PEFT configs


def _prefix_of(module: str) -> tuple[str, str]:
    """A module's component, and the beginning of its name that says so."""
    for component, prefixes in ADAPTER_PREFIXES.items():
        for prefix in prefixes:
            if module.startswith(prefix):
                return component, prefix
    return DENOISER, ""


def is_one(root: Node, adapter: Adapter, has_config: bool) -> bool:
    """Whether an adapter is such a file. A config beside it may be another file's."""
    if tree.find(root, _SETTINGS) or all(layer.alpha for layer in adapter.layers.values()):
        return True
    is_peft = keys.dotted(root, next(iter(adapter.layers.values())).a[0]).startswith(PEFT_PREFIX)
    return not is_peft and not has_config and all(_prefix_of(name)[1] for name in adapter.layers)


def _settings(root: Node) -> dict[str, Any]:
    node = tree.find(root, _SETTINGS)
    try:
        return dict(json.loads(str(keys.to_python(node)))) if node else {}
    except (ValueError, TypeError, RecursionError):
        raise FormatError(f"the adapter's {_SETTINGS[1]} is not a JSON object") from None


def _update(name: str, weight: Weight, layer: Layer, context: ReadContext) -> Update:
    """A layer without a config. Its alpha is its rank, unless it has one."""
    rank = layer.a[1].shape[0]
    if layer.alpha and layer.alpha[1].count != 1:
        raise FormatError(f"the alpha of {name} is {list(layer.alpha[1].shape)}, not one number")
    if not layer.alpha:
        progress.notice(
            "where the file states no alpha, it is taken to be the rank, as in diffusers"
        )
    alpha = float(to_array(layer.alpha[1], context).item()) if layer.alpha else rank
    return Update(name, weight, layer, rank, alpha / rank)


def _find(
    groups: dict[tuple[str, str], dict[str, Layer]], shapes: Shapes, folder: str, file: str
) -> dict[tuple[str, str], dict[str, set[Weight]]]:
    """The modules of each component that both the adapter and the checkpoint have."""
    homes = {
        component: [prefix for prefix in prefixes if any(key.startswith(prefix) for key in shapes)]
        for component, prefixes in HOMES.items()
    }
    found = {
        group: modules_under(homes[group[0]][0], shapes) for group in groups if homes[group[0]]
    }

    def fits(group: tuple[str, str], modules: dict[str, set[Weight]]) -> bool:
        return any(flattened(name) in modules for name in groups[group])

    if any(fits(group, modules) for group, modules in found.items()):
        return found
    alone = modules_under("", shapes)  # the checkpoint is one component, or none of them
    named = [component for component, prefixes in HOMES.items() if f"{folder}." in prefixes]
    fitting = [group for group in groups if fits(group, alone) and named in ([], [group[0]])]
    if len(components := {component for component, _ in fitting}) > 1:
        raise UsageError(
            f"this checkpoint could be the {' or the '.join(sorted(components))} of {file}; "
            "open the whole pipeline"
        )
    return dict.fromkeys(fitting, alone) or found or {group: {} for group in groups}


def place(
    root: Node, adapter: Adapter, shapes: Shapes, folder: str, file: str, context: ReadContext
) -> Placement:
    """Match the file to a pipeline, a single-file checkpoint, or the component named `folder`."""
    if adapter.whole or adapter.tokens:
        unused = listed([*adapter.whole, *adapter.tokens])
        raise UsageError(f"the adapter has keys that a merge would not use: {unused}")
    groups: dict[tuple[str, str], dict[str, Layer]] = {}
    for module, layer in adapter.layers.items():
        group = _prefix_of(module)
        groups.setdefault(group, {})[module.removeprefix(group[1])] = layer
    found, settings = _find(groups, shapes, folder, file), _settings(root)
    updates, config = list[Update](), None
    for (component, prefix), layers in groups.items():
        if (modules := found.get((component, prefix))) is None:
            progress.warn(
                f"this checkpoint has no {component}, so that part of the adapter is not merged: "
                f"{counted(len(layers), 'layer')} named {prefix}*"
            )
            continue
        matches = {name: modules.get(flattened(name), set()) for name in layers}
        if lacking := [prefix + name for name, weights in matches.items() if not weights]:
            raise NotFoundError(
                f"{file} adapts {listed(lacking)}, which this checkpoint does not have"
            )
        if vague := [prefix + name for name, weights in matches.items() if len(weights) > 1]:
            raise UsageError(f"{listed(vague)} of {file} could be any of several weights")
        weights = {name: next(iter(own)) for name, own in matches.items()}
        fields = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
        if fields:
            config = peft_config.parse(fields)
            updates += _configured(layers, weights, config)
        else:
            updates += [_update(prefix + n, weights[n], own, context) for n, own in layers.items()]
    return Placement(updates, config, {}, set(), {})


def _configured(
    layers: dict[str, Layer], weights: dict[str, Weight], config: Config
) -> list[Update]:
    scales = config.ranks_and_scales(list(layers))
    return [
        checked_update(name, weights[name], layer, config, rank, scale, False)
        for (name, layer), (rank, scale) in zip(layers.items(), scales, strict=True)
    ]
