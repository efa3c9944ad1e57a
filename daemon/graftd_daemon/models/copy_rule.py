"""A change of a model's structure is made in the copies of its weights too."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Remove, Retag
from graftd_daemon.core.edits.reshape import Shaping
from graftd_daemon.core.edits.split_concat import Regroup
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, weight_copies
from graftd_daemon.models.weight_copies import TRAINED, Layout, bare, is_within, layout, locate
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Apply = Callable[[Change], Node]
STRUCTURAL = Remove | Move | Copy | Shaping | Regroup


def _is_rearranged(old: Layout, new: Layout) -> bool:
    """Whether names or shapes differ, or a tensor now has another's name."""
    places = {tensor.identity: name for name, (_, tensor) in old.items()}
    return old.keys() != new.keys() or any(
        tensor.shape != old[name][1].shape
        or (tensor.identity != old[name][1].identity and tensor.identity in places)
        for name, (_, tensor) in new.items()
    )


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
    old, new = layout(trail.before, source, target), layout(root, source, target)
    mirror, had = _Mirror(source, target, root), layout(root, target, source)
    start = root
    for before, change in trail.applied:
        if image := mirror.of(before, change):
            mirror.root = root = apply(image)
    # What no change of the copy's own tensors can give: those that came or went by another way.
    now = layout(root, target, source)
    if gone := tuple(path for name, (path, _) in now.items() if name in old and name not in new):
        root = apply(Remove(gone))
    unheld = {heir.path for name in old.keys() - had.keys() for heir in trail.heirs(old[name][0])}
    fresh = [
        (path, locate(root, target, name))
        for name, (path, tensor) in new.items()
        if path not in unheld and (name not in now or now[name][1].shape != tensor.shape)
    ]
    if fresh:
        root = apply(Copy(tuple(fresh), overwrite=True))
    if root is not start:
        rest = f"; {counted(len(fresh), 'new tensor')} taken from the model" if fresh else ""
        progress.notice(f"{paths.spell(target)} follows, as a copy of {paths.spell(source)}{rest}")
    return root


def _refuse_repeat(trail: Trail, root: Node, model: Path, copy: Path) -> None:
    """Refuse to edit a copy alone once it has followed, as by making the model's edit again."""
    saved, old, new = (layout(top, copy) for top in (trail.saved, trail.before, root))
    is_kept = len(new) > 1 and not new.keys().isdisjoint(old)
    if saved and is_kept and _is_rearranged(saved, old) and _is_rearranged(old, new):
        raise UsageError(
            f"{paths.spell(copy)} already has the unsaved edits of {paths.spell(model)}, since it "
            "follows them; add --no-follow to edit it alone"
        )


def _has_heirs(trail: Trail, home: Path, old: Layout) -> bool:
    """Whether a tensor was rearranged or copied over another, which shapes need not show."""
    return any(
        heir.by or bare(heir.path[len(home) :]) != name
        for name, (path, _) in old.items()
        for heir in trail.heirs(path)
        if is_within(heir.path, home)
    )


def follow(trail: Trail, root: Node, apply: Apply) -> None:
    own = Trail(trail.before, trail.saved)
    own.applied = list(trail.applied)  # the trail grows by what is applied here
    for pair in weight_copies.copies_in(trail.before).pairs:
        sides = (pair.model, pair.copy), (pair.copy, pair.model)
        layouts = {a: (layout(own.before, a, b), layout(root, a, b)) for a, b in sides}
        if not pair.follows or not all(new for _, new in layouts.values()):
            continue
        edited = [
            home
            for home, (old, new) in layouts.items()
            if _is_rearranged(old, new) or _has_heirs(own, home, old)
        ]
        if edited == [pair.copy]:
            _refuse_repeat(own, root, pair.model, pair.copy)
        for source, target in pair.directions:
            if edited == [source]:
                root = _spread(own, root, source, target, apply)


def _notice_pair(
    trail: Trail, root: Node, source: Path, target: Path, rewritten: set[Path]
) -> None:
    old, new = layout(trail.before, target, source), layout(root, target, source)
    label, edited = paths.spell(target), layout(root, source, target)
    if any(
        name in old and name in new and old[name][1] is new[name][1]
        for name, (path, _) in edited.items()
        if any(path[:depth] in rewritten for depth in range(len(path) + 1))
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
        had = layout(trail.before, pair.model, pair.copy).keys() - layout(trail.before, pair.copy)
        if not model or not copy:
            continue
        if not weight_copies.is_copy(copy, model) or (not had and model.keys() - copy.keys()):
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
