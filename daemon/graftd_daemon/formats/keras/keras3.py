"""Keras 3 looks for a layer's weights under its class and a count: dense, dense_1, dense_2.

So a save names each layer's group as Keras will expect. A new name becomes the layer's own.
"""

import re
from collections import Counter
from collections.abc import Iterable

from graftd_daemon.core import progress, tree
from graftd_daemon.formats.hdf5.outline import Member
from graftd_daemon.formats.keras import config as keras_config
from graftd_daemon.formats.keras import succession, widths
from graftd_daemon.formats.keras.config import Json
from graftd_daemon.formats.keras.succession import Layers
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Moved = dict[Path, list[Path]]  # where each layer of the file is stored now, with its copies

_VARIABLES = "vars"
_ADVICE = "undo that edit, or keep only the weights with `save NAME.weights.h5`"


def _stem(name: str) -> str:
    return re.sub(r"_[0-9]+\Z", "", name)


def _numbered(stems: Iterable[str]) -> list[str]:
    seen, names = Counter[str](), []
    for stem in stems:
        names.append(f"{stem}_{seen[stem]}" if seen[stem] else stem)
        seen[stem] += 1
    return names


def _by_group(model: Json) -> dict[str, Json]:
    """The config of each layer, by the name of its group."""
    layers = [
        layer
        for layer in keras_config.layers_of(model)
        if not str(layer.get("module")).startswith("keras.src.ops")
        and not (layer["class_name"] == "InputLayer" and keras_config.is_sequential(model))
    ]
    boundary = r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])"
    stems = (re.sub(boundary, "_", re.sub(r"\W", "", x["class_name"])).lower() for x in layers)
    return dict(zip(_numbered(stems), layers, strict=True))


def _places_by_count(old: list[str], change: Layers) -> dict[str, str]:
    """Without a config: close the gaps, unless the user has numbered that class."""
    kept = change.kept
    numbered = {_stem(new) for was, new in change.renamed.items() if _stem(was) == _stem(new)}
    numbered |= set(map(_stem, change.added))
    gaps = set(map(_stem, change.removed)) - numbered
    places = {new: new if _stem(new) == _stem(was) else was for was, new in kept.items()}
    left = sorted((was for was in old if was in kept and _stem(was) in gaps), key=tree.natural)
    return places | dict(zip(map(kept.__getitem__, left), _numbered(map(_stem, left)), strict=True))


def _weights(layer: Member) -> list[Member]:
    found = layer.members[_VARIABLES].members if _VARIABLES in layer.members else {}
    return [found[name] for name in sorted(found, key=tree.natural)]


class _Settler:
    def __init__(self, root: Member) -> None:
        self.moved: Moved = {}
        self._has_optimizer = "optimizer" in root.members
        self._has_new_shapes = False
        self._stored_as: list[str] = []

    def _places_by_config(
        self, model: Json, described: dict[str, Json], change: Layers, names: dict[str, str]
    ) -> dict[str, str]:
        own = {group: keras_config.name_of(layer) for group, layer in described.items()}
        kept = {own[was]: names.get(new, own[was]) for was, new in change.kept.items()}
        added = {new: source and own[source] for new, source in change.added.items()}
        in_config = Layers(kept, [own[was] for was in change.removed], added)
        keras_config.follow(model, in_config, model.get("compile_config"))
        members = {kept[own[was]]: new for was, new in change.kept.items()}
        now = {keras_config.name_of(layer): group for group, layer in _by_group(model).items()}
        order = [kept[name] for name in own.values() if name in kept]
        if self._has_optimizer and order != [name for name in now if name in members]:
            raise keras_config.reordered("optimizer")
        return {members.get(name, name): group for name, group in now.items()}

    def layers(self, path: Path, holder: Member, model: Json) -> None:
        old = list(holder.known.members) if holder.known else []
        change, described = succession.layers(holder, old), _by_group(model)
        names = {new: new for was, new in change.kept.items() if _stem(new) != _stem(was)}
        if described and set(described) == set(old):
            places = self._places_by_config(model, described, change, names)
            names |= {new: new for new in change.added if new in places}
            described = _by_group(model)
        else:
            if described and (change.removed or change.added or names):
                raise keras_config.CannotFollowError("its layers do not match the groups")
            places, described = _places_by_count(old, change), {}
        self._has_new_shapes |= bool(change.removed or change.added)
        members: dict[str, Member] = {}
        for name, member in holder.members.items():
            if members.setdefault(place := places.get(name, name), member) is not member:
                raise UsageError(f"two layers would be stored as {'/'.join((*path, place))}")
            if place != name:
                self._stored_as.append(f"{name} as {place}")
            if name in names and (variables := member.members.get(_VARIABLES)):
                variables.attributes["name"] = name
        holder.members = members
        home = holder.origin.path if holder.origin else ()
        for was in old:
            heirs = [change.kept.get(was), *(n for n, of in change.added.items() if of == was)]
            self.moved.setdefault((*home, was), []).extend(
                (*path, places.get(n, n)) for n in heirs if n
            )
        for place, member in members.items():
            self.saveable((*path, place), member, described.get(place))
        if described and self._has_new_shapes:
            firsts = {
                keras_config.name_of(layer): succession.first_weight(_weights(members[place]))
                for place, layer in described.items()
                if place in members
            }
            widths.reconcile(model, firsts)

    def saveable(self, path: Path, group: Member, config: Json) -> None:
        variables = group.members.get(_VARIABLES)
        missing = set(group.known.members if group.known else ()) - {*group.members, "optimizer"}
        if variables and variables.known and all(map(str.isdecimal, variables.known.members)):
            numbers = set(map(str, range(len(variables.members)))) - variables.members.keys()
            missing |= {f"{_VARIABLES}/{number}" for number in numbers}
        if missing:
            names = listed(["/".join((*path, name)) for name in sorted(missing)])
            progress.warn(f"Keras looks for {names} by that name, and may not load this without it")
        if variables and variables.known and path[:1] != ("optimizer",):
            weights = _weights(group)
            shapes = succession.changed_shapes(variables, weights, len(variables.known.members))
            self._has_new_shapes |= shapes is not None
            if shapes is not None and config:
                keras_config.refit(config, shapes)
        for name, member in group.members.items():
            if member.known and member.value is None and name != _VARIABLES:
                if _VARIABLES in member.known.members:
                    self.saveable((*path, name), member, None)
                else:
                    self.layers((*path, name), member, config if name == "layers" else None)

    def report(self) -> None:
        if self._stored_as:
            progress.notice(
                f"Keras finds a layer by its class, so this stores {listed(self._stored_as)}"
            )
        if self._has_optimizer and self._has_new_shapes:
            progress.warn(
                "the optimizer's state goes by position, and is as it was; "
                "if the weights no longer match it, `rm /optimizer`"
            )


def settle(root: Member, config: Json) -> Moved:
    """Name the groups as Keras expects, and make the config fit. Both are changed in place."""
    settler = _Settler(root)
    if root.known and not root.known.origin.path and _VARIABLES in root.known.members:
        with keras_config.editing(_ADVICE):
            settler.saveable((), root, config)
        settler.report()
    return settler.moved


def asset_names(name: str, moved: Moved) -> list[str]:
    """List the new names of an asset, such as a vocabulary, which lies under its layer's path."""
    top, *rest = name.split("/")
    for depth in range(len(rest), 0, -1) if top == "assets" else ():
        if (places := moved.get(tuple(rest[:depth]))) is not None:
            return ["/".join((top, *place, *rest[depth:])) for place in places]
    return [name]
