"""Which parameter each slot of a folder's optimizer file belongs to.

safetensors does not keep the order of the parameters, so the architecture is asked for it.
"""

from collections import Counter
from itertools import groupby, pairwise
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf import parameter_order
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.routers import EXPERTS
from graftd_daemon.models.torch import link_record
from graftd_daemon.models.torch.slot_matching import (
    Binding,
    OptimizerSlot,
    Shapes,
    by_order,
    parameters_in,
    shapes_of,
)
from graftd_protocol.paths import Path


class Lineup(NamedTuple):
    """A folder's parameters in order. One that is stored in pieces goes by its first piece."""

    name: str  # of the model's class; empty if the architecture is not known
    shapes: Shapes
    groups: dict[Path, int | None]  # those that the Trainer would give them
    pieces: tuple[list[Path], ...]
    reason: str = ""  # why the architecture is not known


def keeps_order(root: Node) -> bool:
    """Whether the weights are in torch files, whose keys are in the model's order."""
    return "__metadata__" not in root.children


def expert_of(path: Path) -> int | None:
    """The number of the expert that a tensor belongs to."""
    return next((int(n) for at, n in pairwise(path) if at == EXPERTS and is_number(n)), None)


def lineup(root: Node) -> Lineup:
    weights = anatomy.weights_of((), root)
    try:
        order = parameter_order.of(root)
    except UnknownArchitectureError as error:
        shapes = shapes_of(parameters_in(root, weights))
        if not keeps_order(root):
            names = sorted(shapes, key=lambda p: (tree.natural("/".join(p[:-1])), p[-1] == "bias"))
            shapes = {path: shapes[path] for path in names}
        return Lineup("", shapes, {}, (), f"the order of the parameters is unknown, as {error}")
    by_key = {".".join(path): path for path in weights}
    shapes, groups, pieces = {}, {}, []
    for parameter in order.parameters:
        first, *others = (by_key[key] for key in parameter.keys)
        stored, built = weights[first].shape, parameter.shape
        is_stack = built and len(built) > len(stored) and expert_of(first) is not None
        if built and is_stack:
            built = (len({expert_of(path) for path in (first, *others)}), *built[1:])
        is_pieced = is_stack or others
        # Midway through edits of shapes, the config is not yet true to the weights.
        is_as_built = is_pieced or sorted(built or ()) == sorted(stored)
        shapes[first] = built if built and is_as_built else stored
        groups[first] = parameter.group
        pieces += [[first, *others]] if is_pieced else []
    return Lineup(order.name, shapes, groups, tuple(pieces))


def _by_trainer_groups(slots: list[OptimizerSlot], known: Lineup) -> list[list[Path]] | None:
    choices: list[list[Path]] = []
    for group, members in groupby(slots, lambda slot: slot.group):
        own = {path: shape for path, shape in known.shapes.items() if known.groups[path] == group}
        if (found := by_order(list(members), own)) is None:
            return None
        choices += found
    return choices


def layer_of(path: Path) -> tuple[Path, int] | None:
    """The outermost stack that a tensor is in, and its layer's number."""
    return next(((path[:n], int(name)) for n, name in enumerate(path) if is_number(name)), None)


def _zones(slots: list[OptimizerSlot], shapes: Shapes) -> tuple[list[object], dict[Path, object]]:
    """The layer of each slot and parameter, where a stack's shapes fit the slots in one place."""
    of_slots: list[object] = [None] * len(slots)
    of_paths: dict[Path, object] = dict.fromkeys(shapes)
    if Counter(slot.shape for slot in slots) != Counter(shapes.values()):
        return of_slots, of_paths
    layered = sorted((layer, path) for path in shapes if (layer := layer_of(path)))
    for _, items in groupby(layered, lambda item: item[0][0]):
        members = list(items)
        wanted = Counter((layer, shapes[path]) for layer, path in members)
        layers = [layer for layer, _ in members]
        starts = [
            start
            for start in range(len(slots) - len(members) + 1)
            if Counter(zip(layers, (slot.shape for slot in slots[start:]), strict=False)) == wanted
        ]
        if len(starts) == 1 and not any(of_slots[starts[0] : starts[0] + len(members)]):
            of_slots[starts[0] : starts[0] + len(members)] = layers
            of_paths |= {path: layer for layer, path in members}
    return of_slots, of_paths


def _by_layers(binding: Binding, shapes: Shapes) -> Binding:
    """Bind without an order. Tensors of one shape, in one layer if that is known, are a bundle."""
    homes = {slot.shape: slot.group for slot in binding.slots}
    is_split = any(homes[slot.shape] != slot.group for slot in binding.slots)
    choices, bundles = [], dict[object, list[Path]]()
    for group, members in groupby(binding.slots, lambda slot: 0 if is_split else slot.group):
        slots = list(members)
        own = {p: s for p, s in shapes.items() if s in homes and (is_split or homes[s] == group)}
        of_slots, of_paths = _zones([] if is_split else slots, own)
        for path, shape in own.items():
            bundles.setdefault((of_paths[path], shape), []).append(path)
        free = {key: iter(bundle) for key, bundle in bundles.items()}
        for zone, slot in zip(of_slots or [None] * len(slots), slots, strict=True):
            if (taken := next(free.get((zone, slot.shape), iter(())), None)) is None:
                return binding
            choices.append([taken])
    return binding._replace(choices=choices, basis="layers", bundles=tuple(bundles.values()))


def bind(
    root: Node, at: Path, slots: list[OptimizerSlot], named: list[list[Path]] | None
) -> Binding:
    """Bind an optimizer file. `named` is what its own names give, if it stores any."""
    known = lineup(root)
    if linked := link_record.binding(root, at, slots, known.shapes):
        return linked._replace(bundles=known.pieces)
    weights = anatomy.weights_of((), root)
    unbound = Binding(at, slots, [], weights, bundles=known.pieces, reason=known.reason)
    if known.name:
        choices = _by_trainer_groups(slots, known) or by_order(slots, known.shapes)
        if choices and all(a[0] in b for a, b in zip(named or (), choices, strict=False)):
            return unbound._replace(choices=named or choices, basis="architecture")
    if named:
        return unbound._replace(choices=named, basis="link")
    if known.name:
        return unbound._replace(reason=f"they are not in the order of {known.name}'s parameters")
    if keeps_order(root):
        return unbound._replace(choices=by_order(slots, known.shapes) or [], reason="")
    return _by_layers(unbound, known.shapes)
