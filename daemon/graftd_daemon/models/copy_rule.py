"""A change of a model's structure is made in the copies of its weights too."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Remove, Retag
from graftd_daemon.core.edits.graft import Graft
from graftd_daemon.core.edits.reshape import Shaping
from graftd_daemon.core.edits.split_concat import Regroup
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, weight_copies
from graftd_daemon.models.weight_copies import (
    TRAINED,
    bare,
    differences,
    is_below_any,
    is_within,
    layout,
    locate,
)
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Apply = Callable[[Change], Node]
STRUCTURAL = Remove | Move | Copy | Shaping | Regroup


def restructured(trail: Trail, root: Node, home: Path, other: Path) -> set[Path]:
    """The names in a directory that an edit removed, added, reshaped or gave to another tensor."""
    old, new = differences(trail.before, root, home, other)
    if not (old or new):
        return set()
    own = Trail(trail.before, trail.saved)
    own.applied = list(trail.applied)  # a trail that has been asked for heirs cannot grow
    places = {tensor.identity: name for name, (_, tensor) in old.items()}
    found = old.keys() ^ new.keys()
    for name in old.keys() & new.keys():
        (path, was), (_, now) = old[name], new[name]
        is_moved = was.identity != now.identity and now.identity in places
        if was.shape != now.shape or is_moved or any(heir.by for heir in own.heirs(path)):
            found.add(name)
    copies = (change for change in trail.changes if isinstance(change, Copy))
    targets = {to for change in copies for at, to in change.pairs if is_within(at, home)}
    return found | {name for name, (path, _) in new.items() if is_below_any(path, targets)}


class _Mirror:
    """Turns changes of one directory into the same changes of another."""

    def __init__(self, source: Path, target: Path, root: Node) -> None:
        self.source, self.target, self.root = source, target, root

    def _image(self, path: Path) -> Path | None:
        is_own = is_within(self.target, self.source) and is_within(path, self.target)
        names = bare(path[len(self.source) :])
        if not is_within(path, self.source) or is_own or not names:
            return None
        return locate(self.root, self.target, names)

    def _present(self, sources: tuple[Path, ...]) -> tuple[Path, ...]:
        images = (image for path in sources if (image := self._image(path)))
        return tuple(dict.fromkeys(image for image in images if tree.find(self.root, image)))

    def _routes(self, before: Node, old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
        if old[-1] in anatomy.WRAPPERS:
            for name in tree.listing(tree.get(before, old)):
                yield from self._routes(before, (*old, name), (*new, name))
        elif (found := self._present((old,))) and (image := self._image(new)):
            yield from [(found[0], image)] if found[0] != image else []

    def of(self, before: Node, change: Change) -> Change | None:
        if isinstance(change, Remove | Shaping):
            targets = self._present(change.targets)
            return replace(change, targets=targets) if targets else None
        if isinstance(change, Move | Copy):
            pairs = tuple(route for pair in change.pairs for route in self._routes(before, *pair))
            return replace(change, pairs=pairs) if pairs else None
        if isinstance(change, Regroup):
            batches = tuple(
                (found, made)
                for sources, targets in change.batches
                if len(found := self._present(sources)) == len(sources)
                if len(made := tuple(filter(None, map(self._image, targets)))) == len(targets)
            )
            return replace(change, batches=batches) if batches else None
        return None


def _spread(trail: Trail, root: Node, source: Path, target: Path, apply: Apply) -> Node:
    old, new = differences(trail.before, root, source, target)
    mirror, had = _Mirror(source, target, root), layout(root, target, source)
    start = root
    for before, change in trail.applied:
        if image := mirror.of(before, change):
            mirror.root = root = apply(image)
    # What no change of the copy's own tensors can give: those that came or went by another way.
    now = layout(root, target, source)
    if gone := tuple(now[name][0] for name in old if name in now and name not in new):
        root = apply(Remove(gone))
    unheld = {heir.path for name in old if name not in had for heir in trail.heirs(old[name][0])}
    # A program that assigns a tensor of another shape may go on to read the copy's own.
    is_assigned = not any(isinstance(change, STRUCTURAL | Graft) for change in trail.changes)
    fresh = [
        (path, locate(root, target, name))
        for name, (path, tensor) in new.items()
        if path not in unheld
        if name not in now or (now[name][1].shape != tensor.shape and not is_assigned)
    ]
    if fresh:
        root = apply(Copy(tuple(fresh), overwrite=True))
    if root is not start:
        rest = f"; {counted(len(fresh), 'new tensor')} taken from the model" if fresh else ""
        progress.notice(f"{paths.spell(target)} follows, as a copy of {paths.spell(source)}{rest}")
    return root


def _has_caught_up(trail: Trail, root: Node, source: Path, target: Path) -> bool:
    """Whether a removal gave the model the names of a copy that was saved without those tensors."""
    model, copy = layout(root, source, target), layout(root, target, source)
    gone = differences(trail.before, root, source, target)[0].keys() - model.keys()
    return bool(gone) and copy.keys().isdisjoint(gone) and model.keys() <= copy.keys()


def follow(trail: Trail, root: Node, apply: Apply) -> None:
    own = Trail(trail.before, trail.saved)
    own.applied = list(trail.applied)  # the trail grows by what is applied here
    for pair in weight_copies.copies_in(trail.before).pairs:
        sides = (pair.model, pair.copy), (pair.copy, pair.model)
        edited = [a for a, b in sides if pair.follows and restructured(own, root, a, b)]
        for source, target in pair.directions:
            if edited != [source] or target in trail.held_back or not layout(root, source, target):
                continue
            start = root
            if _has_caught_up(own, root, source, target):
                progress.notice(
                    f"{paths.spell(target)} has these names already, and is left as it is"
                )
            elif (root := _spread(own, root, source, target, apply)) is not start:
                trail.followers.append((source, target))


def _notice_pair(
    trail: Trail, root: Node, source: Path, target: Path, rewritten: set[Path]
) -> None:
    label, held = paths.spell(target), layout(root, target, source)
    changed = differences(trail.before, root, target, source)[1]
    if any(
        name in held and name not in changed and is_below_any(path, rewritten)
        for name, (path, _) in differences(trail.before, root, source, target)[1].items()
    ):
        harm = ", and Lightning resumes training from it" if target[-1:] == (TRAINED,) else ""
        progress.warn(
            f"{label} is a copy of {paths.spell(source)} that keeps its old values{harm}; "
            "make the same edit there if it should change too"
        )


def review(trail: Trail, root: Node) -> None:
    """Name the copies that an edit has left as they were."""
    copies = weight_copies.copies_in(trail.before)
    rewrites = (change for change in trail.changes if not isinstance(change, STRUCTURAL | Retag))
    rewritten = {path for change in rewrites for path in change.touched()}
    overwrites = (c for c in trail.changes if isinstance(c, Move | Copy) and c.overwrite)
    rewritten |= {target for change in overwrites for _, target in change.pairs}
    for pair in copies.pairs:
        model, copy = layout(root, pair.model, pair.copy), layout(root, pair.copy)
        had = layout(trail.before, pair.model, pair.copy), layout(trail.before, pair.copy)
        if not model or not copy or (model is had[0] and copy is had[1]):
            continue
        is_short = not model.keys() <= copy.keys() and had[0].keys() <= had[1].keys()
        if is_short or not weight_copies.is_copy(copy, model):
            progress.warn(
                f"{paths.spell(pair.copy)} had the keys and shapes of {paths.spell(pair.model)}, "
                "and no longer has"
            )
            continue
        for source, target in pair.directions:
            _notice_pair(trail, root, source, target, rewritten)
    if copies.unmatched:
        _notice_unmatched(trail, root, copies.unmatched)


def _notice_unmatched(trail: Trail, root: Node, unmatched: list[tree.Located]) -> None:
    """Name each large average that is keyed in a way of its own, if the weights have changed."""
    homes = [at for at, _ in unmatched]
    paired = [pair.copy for pair in weight_copies.copies_in(root).pairs]
    if not (unmatched := [(at, node) for at, node in unmatched if at not in paired]):
        return

    def weights(top: Node) -> dict[Path, object]:
        found = (item for model in anatomy.models_in(top).values() for item in model.items())
        return {p: t for p, t in found if not any(is_within(p, home) for home in homes)}

    old, new = weights(trail.before), weights(root)
    if not new or {*map(id, old.values())} == {*map(id, new.values())}:
        return
    total = sum(tensor.count for _, tensor in tree.tensors(trail.before))
    left = [
        paths.spell(at)
        for at, node in unmatched
        if tree.find(root, at) is node and 8 * sum(t.count for _, t in tree.tensors(node)) > total
    ]
    if left:
        progress.warn(f"left as it is, and stale if it is a copy of these weights: {listed(left)}")
