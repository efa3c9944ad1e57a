"""Keras 2 hands out weights by their place in `layer_names` and `weight_names`, not by name."""

import json
from itertools import count, takewhile

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.formats.hdf5.outline import Member
from graftd_daemon.formats.keras import config as keras_config
from graftd_daemon.formats.keras import succession, widths
from graftd_daemon.formats.keras.config import Json
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

_LAYERS, _WEIGHTS = "layer_names", "weight_names"
_UNREADABLE = {"bfloat16", *dtypes.FLOAT8}
_ADVICE = "undo that edit, or keep only the weights with `rm /.attrs/model_config`"


def _pieces(group: Member, attribute: str) -> list[str]:
    """A long list is split over attributes that are numbered from 0."""
    if attribute in group.attributes:
        return [attribute]
    return list(takewhile(group.attributes.__contains__, (f"{attribute}{n}" for n in count())))


def _list(group: Member, attribute: str) -> list[str] | None:
    pieces = [group.attributes[name] for name in _pieces(group, attribute)]
    names = [name for piece in pieces for name in (piece if isinstance(piece, list) else [None])]
    is_list = pieces and group.value is None and all(isinstance(name, str) for name in names)
    return list(map(str, names)) if is_list else None


def _set_list(group: Member, attribute: str, names: list[str]) -> None:
    if names != _list(group, attribute):
        pieces = _pieces(group, attribute) or [attribute]
        size = -(-len(names) // len(pieces))
        group.attributes |= {name: names[n * size :][:size] for n, name in enumerate(pieces)}


def _settle_weights(group: Member) -> None:
    old, members = _list(group, _WEIGHTS) or [], dict(group.walk())
    paths = {"/".join(at): at for at, m in members.items() if isinstance(m.value, AnyTensor)}
    weights = {name: members[at] for name, at in paths.items()}
    for member in weights.values():
        if isinstance(member.value, AnyTensor) and member.value.dtype in _UNREADABLE:
            progress.warn(
                f"Keras cannot load {member.value.dtype} weights from an .h5 file; float16 works"
            )
    by_leaf = {name.rpartition("/")[2]: name for name in old}

    def in_moved_group(name: str, _: Member) -> str | None:
        parent = members[paths[name][:-1]]
        former = succession.former_name(group, parent) if parent.is_original else None
        return former and f"{former}/{paths[name][-1]}"

    kept = succession.heirs(
        old,
        weights,
        in_moved_group,
        lambda name, _: name,
        lambda _, member: succession.former_name(group, member),
        lambda name, _: by_leaf.get(paths[name][-1]),
    )
    taken, was_listed = set(kept.values()), set(old)
    new = [
        name
        for name, member in weights.items()
        if name not in taken
        and (name in was_listed or succession.former_name(group, member) != name)
    ]
    if new:
        progress.warn(f"Keras takes a layer's weights in order, and these come last: {listed(new)}")
    _set_list(group, _WEIGHTS, [kept[name] for name in old if name in kept] + new)


def _settle_nested(layer: Member, model: Json, old_weights: list[str]) -> None:
    """A model within a model has one list of weights, in which its layers are name scopes."""
    scopes, prefix, holder = {name.partition("/")[0] for name in old_weights}, "", layer
    order = list(map(keras_config.name_of, keras_config.layers_of(model)))
    if len(scopes) == 1 and scopes.isdisjoint(order) and (top := min(scopes)) in layer.members:
        prefix, holder = f"{top}/", layer.members[top]  # Keras 3 starts with the model's own name
        old_weights = [name.removeprefix(prefix) for name in old_weights]
        scopes = {name.partition("/")[0] for name in old_weights}
    change = succession.layers(holder, [name for name in order if name in scopes])
    keras_config.follow(model, change._replace(added=dict.fromkeys(change.added)))
    inner = {keras_config.name_of(each): each for each in keras_config.layers_of(model)}
    places = {name: number for number, name in enumerate(inner)}
    now = [places[change.kept[name]] for name in order if name in change.kept]
    if now != sorted(now):
        raise keras_config.CannotFollowError("it would reorder the layers of a nested model")
    for old, name in change.kept.items():
        count = sum(weight.startswith(f"{old}/") for weight in old_weights)
        if not keras_config.layers_of(inner[name]):
            _refit(layer, inner[name], count, f"{prefix}{name}/")
    widths.reconcile(
        model, {n: succession.first_weight(_weights(layer, f"{prefix}{n}/")) for n in inner}
    )


def _weights(layer: Member, scope: str = "") -> list[Member]:
    names = [name for name in _list(layer, _WEIGHTS) or () if name.startswith(scope)]
    return [weight for name in names if (weight := layer.find(tuple(name.split("/"))))]


def _refit(layer: Member, config: Json, count: int, scope: str = "") -> None:
    if (shapes := succession.changed_shapes(layer, _weights(layer, scope), count)) is not None:
        keras_config.refit(config, shapes)
        progress.warn("if Keras finds that the optimizer's state no longer fits, it starts afresh")


def _parsed(root: Member, attribute: str) -> Json:
    try:
        return json.loads(str(root.attributes[attribute]))
    except (KeyError, ValueError, RecursionError):
        return None


def _refuse_shifted_slots(root: Member, holder: Member, weighted: list[str]) -> None:
    """A new layer has no slots, and would be given those of the next one that does."""
    optimizer = root.members.get("optimizer_weights")
    slots = ["/".join(at) for at, member in optimizer.walk() if member.value] if optimizer else []

    def has_slots(name: str) -> bool:
        layer = holder.members[name]
        name = succession.former_name(holder, layer) or name if layer.is_original else name
        return any(f"/{name}/" in f"/{slot}" or f"/{name}_" in f"/{slot}" for slot in slots)

    new = [n for n, name in enumerate(weighted) if not holder.members[name].is_original]
    bare = [n for n in new if not has_slots(weighted[n])]
    if bare and any(map(has_slots, weighted[bare[0] :])):
        raise UsageError(
            f"the optimizer has no state for {weighted[bare[0]]}, so Keras would give it that of "
            "the next layer; `rm /optimizer_weights`, then save"
        )


def _settle_layers(root: Member, holder: Member, old: list[str]) -> None:
    change = succession.layers(holder, old)
    names = []
    for name in old:
        names += [change.kept[name]] if name in change.kept else []
        names += [new for new, source in change.added.items() if source == name]
    names += [new for new, source in change.added.items() if source is None]
    old_weights = {name: _list(holder.members[name], _WEIGHTS) or [] for name in names}
    for name in names:
        _settle_weights(holder.members[name])
    configs = {name: _parsed(root, name) for name in ("model_config", "training_config")}
    model = configs["model_config"]
    if keras_config.layers_of(model):
        with keras_config.editing(_ADVICE):
            keras_config.follow(model, change, configs["training_config"])
            described = {keras_config.name_of(each): each for each in keras_config.layers_of(model)}
            for name in filter(described.__contains__, names):
                if keras_config.layers_of(described[name]):
                    _settle_nested(holder.members[name], described[name], old_weights[name])
                else:
                    _refit(holder.members[name], described[name], len(old_weights[name]))
            firsts = {n: succession.first_weight(_weights(holder.members[n])) for n in names}
            widths.reconcile(model, firsts)
        if change.removed:
            places = {name: number for number, name in enumerate(described)}
            was, names = names, sorted(names, key=lambda name: places.get(name, len(places)))
            weighted = [[name for name in each if old_weights[name]] for each in (was, names)]
            if weighted[0] != weighted[1] and "optimizer_weights" in root.members:
                raise keras_config.reordered("optimizer_weights")
    _refuse_shifted_slots(root, holder, [name for name in names if old_weights[name]])
    _set_list(holder, _LAYERS, names)
    for attribute, config in configs.items():
        if config != _parsed(root, attribute):
            root.attributes[attribute] = json.dumps(config)
            progress.notice(f"{attribute} follows the edits")


def settle(root: Member) -> None:
    layers = set()
    for holder in filter(None, (root, root.members.get("model_weights"))):
        if (old := _list(holder, _LAYERS)) is not None:
            _settle_layers(root, holder, old)
            layers |= {holder.members[name] for name in _list(holder, _LAYERS) or ()}
    for _, group in root.walk():
        if group not in layers and _list(group, _WEIGHTS) is not None:
            _settle_weights(group)
