"""A dry run of transformers' loader, on tensors that have shapes and no values.

The loader decides what is wrong, in the names of the built model. This module then finds the stored
keys that are to blame, since the loader renames, fuses and splits keys as it goes.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from graftd_daemon.models.hf.architecture import Misfit, Misshapen, Shapes, UnknownArchitectureError
from graftd_daemon.models.hf.helper.description import stored_shapes
from graftd_daemon.models.hf.helper.meta_model import summary


class Routes:
    """The built tensors that the loader makes from each stored key."""

    def __init__(self, model: Any, state: dict[str, torch.Tensor], steps: list[Any]) -> None:
        self._prefix, self._state = model.base_model_prefix, state
        self._renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        self._targets = {
            source: step.target_patterns
            for step in self._converters
            for source in step.source_patterns
        }

    def of(self, keys: Shapes) -> dict[str, list[str]]:
        # Some renamings depend on the keys that came before, so keep to the loader's order.
        return {key: self._route(key) for key in sorted(keys, key=loading.dot_natural_key)}

    def _route(self, key: str) -> list[str]:
        name, source = loading.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self._state
        )
        if name not in self._state and key in self._state:
            return [key]
        if source is None:
            return [name]
        targets = self._targets[source]
        return [name.replace(targets[0], target) for target in targets]


def misfit(model: Any, shapes: Shapes) -> Misfit:
    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    routes = Routes(model, state, copy.deepcopy(steps))
    report = _load(model, shapes, steps)
    stored = routes.of(shapes) if report.unexpected_keys else {}
    found = Misfit(
        name=type(model).__name__,
        extra=[key for key, names in stored.items() if report.unexpected_keys.intersection(names)],
    )
    mismatched = {name: (tuple(a), tuple(b)) for name, a, b in report.mismatched_keys}
    if not (faulty := {*report.missing_keys, *mismatched}):
        return found
    expected = max(_spellings(model, state), key=lambda keys: len(keys.keys() & shapes.keys()))
    stored, explained = stored or routes.of(shapes), set()
    sources = {name: key for key, names in stored.items() for name in names}
    for key, names in routes.of(expected).items():
        if faulty.isdisjoint(names) or shapes.get(key) == expected[key]:
            continue
        if key in shapes:
            found.misshapen[key] = Misshapen(shapes[key], expected[key])
        elif sources.get(names[0]) in expected or names[0] not in sources:
            found.missing[key] = expected[key]
        else:  # it is stored, under another spelling
            continue
        explained.update(names)
    for name in sorted(faulty - explained):
        if name in mismatched:
            is_whole = shapes.get(sources.get(name, name)) == mismatched[name][0]
            found.misshapen[sources[name] if is_whole else name] = Misshapen(*mismatched[name])
        else:
            found.missing[name] = tuple(state[name].shape)
    for repeat, source in model.all_tied_weights_keys.items():
        if source in report.missing_keys:
            found.missing.pop(repeat, None)
    return found


def _load(model: Any, shapes: Shapes, steps: list[Any]) -> Any:
    """The loader's report, without the keys that it ties or ignores."""
    settings = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=steps)
    try:
        tensors = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        report, _ = loading.convert_and_load_state_dict_in_model(model, tensors, settings)
        model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
        model._adjust_missing_and_unexpected_keys(report)
    except Exception as error:
        raise UnknownArchitectureError(
            f"transformers cannot load it without values: {summary(error)}"
        ) from None
    return report


def _spellings(model: Any, state: dict[str, torch.Tensor]) -> Iterator[Shapes]:
    """The model's stored keys as a save writes them, as this load spelled them, and as built."""
    prefix = f"{model.base_model_prefix}."
    choices: list[Any] = [None, model._weight_conversions, []]
    for steps in choices:
        model._weight_conversions = steps
        try:
            shapes = stored_shapes(model, state)
        except Exception:  # not every conversion can be reversed
            continue
        yield shapes
        yield {key.removeprefix(prefix): shape for key, shape in shapes.items()}
        yield {prefix + key: shape for key, shape in shapes.items()}
