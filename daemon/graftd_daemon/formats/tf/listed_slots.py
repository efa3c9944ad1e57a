"""Since TensorFlow 2.11 a Keras optimizer keeps its slots in one list, restored by position.

Only the object graph tells whose they are: the slot of `dense/kernel` is `Adam/m/dense/kernel`.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from graftd_daemon.core import renaming, task, tree
from graftd_daemon.core.changes import Change, Move, Remove
from graftd_daemon.core.follow.trail import Trail
from graftd_daemon.core.ordering import is_number
from graftd_daemon.core.shaping import Resize, Shaping
from graftd_daemon.core.tensors import AnyTensor
from graftd_daemon.core.tree import Node
from graftd_daemon.formats.tf import naming
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

_LIST = "_variables"


def _is_listed(path: Path) -> bool:
    return path[-2:-1] == (_LIST,) and is_number(path[-1]) and "opt" in "/".join(path[:-2]).lower()


def _weights(root: Node, optimizers: set[Path]) -> dict[Path, AnyTensor]:
    return {
        path: tensor
        for path, tensor in tree.tensors(root)
        if tensor.shape and not any(path[: len(at)] == at for at in optimizers)
    }


def _keeps_order(heirs: dict[Path, list[Path]]) -> bool:
    """Whether numbered layers still count up as they did. Other names do not show an order."""

    def pattern(path: Path) -> str:
        return re.sub("[0-9]+", "", "/".join(path))

    groups: dict[str, list[str]] = {}
    for old in sorted(heirs, key=lambda path: tree.natural("/".join(path))):
        if heirs[old] and pattern(heirs[old][0]) == pattern(old):
            groups.setdefault(pattern(old), []).append("/".join(heirs[old][0]))
    return all(names == sorted(names, key=tree.natural) for names in groups.values())


def _owners(slots: list[Path], weights: list[Path], names: dict[Path, str]) -> list[Path] | None:
    """The weight of each slot, or None unless every slot has exactly one."""
    by_name: dict[str, list[Path]] = {}
    for path in weights:
        by_name.setdefault(names.get(path, ""), []).append(path)
    owners = []
    for slot in slots:
        parts = names.get(slot, "").split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
        found = next(filter(None, map(by_name.get, tails)), [])
        if len(found) != 1:
            return None
        owners += found
    return owners


def _follow_list(
    owners: dict[Path, Path], trail: Trail, root: Node, apply: Callable[[Change], Node]
) -> list[str]:
    reshaped: dict[Shaping, list[Path]] = {}
    gone = [slot for slot, weight in owners.items() if not trail.heirs(weight)]
    for slot, weight in owners.items():
        for heir in trail.heirs(weight):
            if isinstance(heir.by, Shaping):
                reshaped.setdefault(heir.by, []).append(slot)
    for by, slots in reshaped.items():
        by = replace(by, init="zeros") if isinstance(by, Resize) else by
        root = apply(replace(by, targets=tuple(slots)))
    if gone:
        shifts = renaming.closing_gaps(root, gone)
        root = apply(Remove(tuple(gone)))
        for shift in shifts:
            assert isinstance(shift, Move)
            renamed = naming.renamed(root, shift)
            apply(shift)
            root = apply(renamed)
    counts = {"removed": len(gone), "reshaped": sum(map(len, reshaped.values()))}
    return [f"{counted(count, 'slot')} {what}" for what, count in counts.items() if count]


def follow(
    known: naming.TensorFlowNames, trail: Trail, root: Node, apply: Callable[[Change], Node]
) -> None:
    lists: dict[Path, dict[Path, AnyTensor]] = {}
    for path, tensor in tree.tensors(trail.before):
        if _is_listed(path) and tensor.shape:
            lists.setdefault(path[:-2], {})[path] = tensor
    if not lists or any(tree.find(root, at) is not tree.get(trail.before, at) for at in lists):
        return  # the command has edited an optimizer itself
    old, new = _weights(trail.before, set(lists)), _weights(root, set(lists))
    heirs = {path: [h.path for h in trail.heirs(path) if h.path in new] for path in old}
    ways = {path: [heir.by for heir in trail.heirs(path)] for path in old}
    fits = all(
        new[heir].shape == old[path].shape or isinstance(by, Shaping)
        for path in old
        for heir, by in zip(heirs[path], ways[path], strict=False)
    )
    is_plain = fits and len(new) == sum(map(bool, heirs.values())) and _keeps_order(heirs)
    if not new or (is_plain and all(way == [None] for way in ways.values())):
        return
    names = known.variable_names(trail.before) if is_plain else {}
    for at, slots in lists.items():
        owners = dict(zip(slots, _owners(list(slots), list(old), names) or (), strict=False))
        if not owners or any(slots[slot].shape != old[path].shape for slot, path in owners.items()):
            task.notice(
                f"{paths.spell(at)} is left as it is. Its state goes by position, so it may be "
                "restored onto the wrong weights; `rm` it to start afresh"
            )
        elif report := _follow_list(owners, trail, root, apply):
            task.notice(f"{paths.spell(at)} follows: {', '.join(report)}")
