"""Hold a built model against the one that it should be: the old one, with its layers moved."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.helper import description, meta_model, traits
from graftd_daemon.models.hf.helper.traits import Traits, Weight
from graftd_daemon.models.hf.layer_settings import ABOUT_LAYERS, rearranged
from graftd_daemon.models.hf.restack import Moves

_ABSENT = "nothing"


class Built(NamedTuple):
    model: Any
    traits: Traits
    lengths: dict[str, int]  # of its stacks


class Difference(NamedTuple):
    module: str
    name: str
    wanted: Any
    found: Any

    @property
    def is_of_weights(self) -> bool:
        return isinstance(self.wanted, Weight) or isinstance(self.found, Weight)

    def __str__(self) -> str:
        wanted, found = _spelled(self.wanted), _spelled(self.found)
        if self.name == traits.CLASS:
            return f"{self.module} would be {found} instead of {wanted}"
        name = f"{self.name} in {self.module}" if "`" in self.name else f"{self.module}.{self.name}"
        return f"{name.lstrip('.')} would be {found} instead of {wanted}"


def _spelled(value: object) -> str:
    if isinstance(value, Weight):
        return f"a {'stored' if value.is_stored else 'tied'} {list(value.shape)}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:80]


@lru_cache(maxsize=6)
def built(config: str) -> Built:
    model = meta_model.build(config)
    stacks = (torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)
    lengths = {path: len(each) for path, each in model.named_modules() if isinstance(each, stacks)}
    return Built(model, traits.of(model), lengths)


def stack_path(old: Built, stored: str) -> str:
    """Find the module that is stored under this prefix, with or without the base model's."""
    base = f"{old.model.base_model_prefix}."
    spellings = (stored, base + stored, stored.removeprefix(base))
    if found := [path for path in spellings if path in old.lengths]:
        return found[0]
    for path, length in old.lengths.items():
        stack = old.model.get_submodule(path)
        if length and description.stored_prefix(old.model, path, stack) in spellings:
            return path
    raise UnknownArchitectureError(f"transformers builds no list of layers for {stored}")


def _layers(model: Traits, stack: str) -> dict[int, Traits]:
    layers: dict[int, Traits] = {}
    for path, own in model.items():
        number, dot, rest = path.removeprefix(f"{stack}.").partition(".")
        if path.startswith(f"{stack}.") and number.isdecimal():
            layers.setdefault(int(number), {})[dot + rest] = own
    return layers


def _restored(layer: Traits, original: Traits, siblings: list[Traits]) -> Traits:
    """Take what sets a layer apart from the saved model, since earlier edits may have lost it."""
    if layer.keys() != original.keys():
        return original
    return {
        path: own
        | {
            name: value
            for name, value in original[path].items()
            if any(each.get(path, {}).get(name) != value for each in siblings)
        }
        for path, own in layer.items()
    }


def expected(old: Built, saved: Built, moves: dict[str, Moves]) -> Traits:
    """Give the traits that the model should have after the moves."""
    result = old.traits
    for stack, move in moves.items():
        before, originals = _layers(old.traits, stack), _layers(saved.traits, stack)
        result = {path: own for path, own in result.items() if not path.startswith(f"{stack}.")}
        for number, source in enumerate(move.sources):
            layer = before.get(source, {})
            if saved is not old and (original := originals.get(move.saved.get(number, -1))):
                layer = _restored(layer, original, list(originals.values()))
            result |= {f"{stack}.{number}{path}": own for path, own in layer.items()}
    return result


def _is_same(name: str, wanted: Any, found: Any, moves: dict[str, Moves]) -> bool:
    if isinstance(wanted, float) and isinstance(found, float):
        return math.isclose(wanted, found, rel_tol=1e-12) or repr(wanted) == repr(found)
    if wanted != found and type(found) is int and "layer" in name and "`" not in name:
        # It counts the layers, or is the number of another layer.
        return any(
            (wanted, found) == (move.old_count, len(move.sources))
            or ("index" in name and move.sources[found : found + 1] == [wanted])
            for move in moves.values()
        )
    if wanted != found and isinstance(wanted, list) and "types" in name:  # an item for each layer
        fitting = (move for move in moves.values() if len(wanted) == move.old_count)
        return any(found == rearranged(wanted, move.sources) for move in fitting)
    return bool(wanted == found)


def differences(
    wanted: Traits, found: Traits, moves: dict[str, Moves], echoes: list[tuple[str, Any]]
) -> list[Difference]:
    """List what differs. `echoes` are changed settings, of which a module may keep a copy."""
    result = []
    for path in wanted | found:
        old, new = wanted.get(path, {}), found.get(path, {})
        for name in old | new if old != new else ():
            was, now = old.get(name, _ABSENT), new.get(name, _ABSENT)
            is_echo = "`" not in name and any(
                now == value and (name == setting or isinstance(value, list))
                for setting, value in echoes
                if ABOUT_LAYERS.search(setting)
            )
            if not is_echo and not _is_same(name, was, now, moves):
                result.append(Difference(path, name, was, now))
    return result


def in_brief(found: list[Difference]) -> list[str]:
    """Spell the differences, leaving out what lies in a module that is of another class."""
    classes = tuple(f"{each.module}." for each in found if each.name == traits.CLASS)
    return [
        str(each)
        for each in found
        if not (each.module if each.name == traits.CLASS else f"{each.module}.").startswith(classes)
    ]
