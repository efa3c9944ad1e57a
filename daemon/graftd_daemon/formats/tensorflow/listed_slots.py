"""Since TensorFlow 2.11 a Keras optimizer keeps its slots in one list, restored by position.

Only the object graph tells whose they are: the slot of `dense/kernel` is `Adam/m/dense/kernel`.
"""

from collections.abc import Callable
from itertools import takewhile

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import conventions, rename
from graftd_daemon.core.edits.change import Change, Remove
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.edits.reshape import Resize, Shaping
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.tensorflow import variable_names
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

Shapes = dict[Path, Shape]
Owners = dict[Path, Path | None]  # each slot's weight, in the list's order; None if it is gone

_LIST = "_variables"


def _is_listed(path: Path) -> bool:
    return path[-2:-1] == (_LIST,) and is_number(path[-1]) and "opt" in "/".join(path[:-2]).lower()


def _shapes(root: Node) -> tuple[dict[Path, Shapes], Shapes]:
    """The slots of each optimizer in order, and all other variables."""
    lists, weights = dict[Path, Shapes](), Shapes()
    found = [(path, tensor.shape) for path, tensor in tree.tensors(root) if tensor.shape]
    for path, shape in sorted(found, key=lambda item: tree.natural(item[0][-1])):
        (lists.setdefault(path[:-2], {}) if _is_listed(path) else weights)[path] = shape
    return lists, weights


def _owners(root: Node, slots: Shapes, weights: Shapes) -> Owners | None:
    """Find each slot's variable. Returns None unless every slot is named after exactly one."""
    known = conventions.of(root)
    assert isinstance(known, variable_names.TensorFlowNames)
    stored, owners = known.variable_names(), Owners()
    names = {
        at: stored.get(known.origin(name)) for at, name, _ in variable_names.named_tensors(root)
    }
    holders: dict[str | None, list[Path]] = {name: [] for name in stored.values()}
    for path in weights:
        holders.setdefault(names[path], []).append(path)
    for slot in slots:
        parts = (names[slot] or "").split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
        found = next((holders[tail] for tail in tails if tail in holders), None)
        if found is None or found[1:]:
            return None
        owners[slot] = found[0] if found else None
    return owners


def _is_in_order(owners: Owners) -> bool:
    stacks = variable_names.keras_layers("/".join(path) for path in owners.values() if path)
    return all(numbers == sorted(numbers) for numbers in stacks.values())


def _has_gaps(weights: Shapes) -> bool:
    stacks = variable_names.keras_layers(map("/".join, weights))
    return any(max(numbers) >= len(numbers) for numbers in stacks.values())


class _Follower:
    def __init__(self, at: Path, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
        self.trail, self.root, self.apply = trail, root, apply
        (old_lists, self.old), (lists, self.new) = _shapes(trail.before), _shapes(root)
        self.slots, self.label = lists[at], paths.spell(at)
        self.owners = _owners(root, self.slots, self.new)
        self.former = _owners(trail.before, old_lists[at], self.old) or {}

    def _reshape(self, owners: Owners) -> int:
        targets: dict[Shaping, list[Path]] = {}
        for slot, weight in owners.items():
            was = self.former.get(slot)
            for heir in self.trail.heirs(was) if was and self.old[was] == self.slots[slot] else ():
                if isinstance(heir.by, Shaping) and heir.path == weight:
                    targets.setdefault(heir.by, []).append(slot)
                    self.slots[slot] = self.new[heir.path]
        for by, slots in targets.items():
            by = replace(by, init="zeros") if isinstance(by, Resize) else by
            self.root = self.apply(replace(by, targets=tuple(slots)))
        return sum(map(len, targets.values()))

    def _remove(self, owners: Owners) -> int:
        """Remove and count the slots of removed weights, but not while the layers have a gap."""
        gone = [slot for slot, weight in owners.items() if weight is None]
        if not gone or len(gone) == len(owners) or _has_gaps(self.new):
            return 0
        shifts = rename.closing_gaps(self.root, gone)
        self.root = self.apply(Remove(tuple(gone)))
        for shift in shifts:
            renamed = variable_names.renamed(self.root, shift)
            self.apply(shift)
            self.root = self.apply(renamed)
        return len(gone)

    def _is_stale(self, owners: Owners) -> bool:
        trained = [path for path in owners.values() if path]
        levels = zip(*(path[:-1] for path in trained), strict=False)
        model = tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
        known = {h.path for path in self.old for h in self.trail.heirs(path)[:1]} | set(self.old)
        has_new = any(path[: len(model)] == model for path in self.new.keys() - known)
        misfits = any(
            path and self.slots[slot] != self.new[path] != self.old.get(path)
            for slot, path in owners.items()
        )
        is_reordered = _is_in_order(self.former) and not _is_in_order(owners)
        return bool(trained) and (has_new or misfits or is_reordered)

    def run(self) -> None:
        if self.owners is None:
            is_stale = bool(self.new) and sorted(self.old.values()) != sorted(self.new.values())
        else:
            counts = {"reshaped": self._reshape(self.owners), "removed": self._remove(self.owners)}
            if report := [f"{counted(n, 'slot')} {what}" for what, n in counts.items() if n]:
                progress.notice(f"{self.label} follows: {', '.join(report)}")
            is_stale = self._is_stale(self.owners)
        if is_stale:
            progress.warn(
                f"{self.label} no longer lines up with the weights. Its state goes by position, so "
                "it may be restored onto the wrong ones, or not at all"
            )


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    def keep(change: Change) -> Node:
        nonlocal root
        return (root := apply(change))

    for at in _shapes(trail.before)[0]:
        if tree.find(root, (*at, _LIST)) is tree.get(trail.before, (*at, _LIST)):
            _Follower(at, trail, root, keep).run()
