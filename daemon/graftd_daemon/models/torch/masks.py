"""Distiller's pruning masks are kept under their parameters' names, and have their shapes."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Put, Remove
from graftd_daemon.core.edits.reshape import Resize, Shaping
from graftd_daemon.core.edits.split_concat import Regroup
from graftd_daemon.core.edits.trail import Heir, Trail
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_daemon.models import anatomy
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

_NO_MASK = Node(Scalar(None))


def tables(root: Node) -> Iterator[tuple[Path, dict[Path, Path]]]:
    """Each table of masks, with the parameter of each of its entries."""
    for at, table in anatomy.parts_of(root):
        if at[-1:] != ("masks_dict",):
            continue
        models, names = anatomy.models_in(root), [name for name, _ in tree.entries(table)]
        found = []
        for home in anatomy.without_shadows(list(models)):
            bare = {anatomy.unwrapped(path[len(home) :]): path for path in models[home]}
            owners = ((name, bare.get(anatomy.unwrapped(name))) for name in names)
            found.append({name: path for name, path in owners if path})
        if any(found):
            yield at, max(found, key=len)


class _Table:
    def __init__(self, at: Path, owners: dict[Path, Path], trail: Trail, root: Node) -> None:
        self.at, self.owners, self.trail, self.root = at, owners, trail, root
        self.masks = {path: tree.get(root, at + name) for name, path in owners.items()}

    def place(self, name: Path, heir: Heir) -> Path:
        """The mask's new path. Its name keeps a wrapper that the state dict's never had."""
        old, home = self.owners[name], anatomy.home_of(self.root, heir.path)
        was, new = old[len(anatomy.home_of(self.trail.before, old)) :], heir.path[len(home) :]
        if was != name:
            new = name[: len(name) - len(anatomy.unwrapped(name))] + anatomy.unwrapped(new)
        return self.at + new

    def regrouped(self, heir: Heir) -> Node:
        assert isinstance(heir.by, Regroup) and heir.batch
        masks = []
        for source in heir.batch[0]:
            mask = self.masks.get(source, _NO_MASK).value
            masks.append(mask if isinstance(mask, Tensor) else None)
        if not all(masks):
            if any(masks):
                progress.warn(
                    f"only part of {paths.spell(heir.path)} had a mask, so it has none now"
                )
            return _NO_MASK
        return Node(heir.by.regrouped([mask for mask in masks if mask], heir.batch)[heir.piece])

    def changes(self) -> Iterator[tuple[Change, str]]:
        removed, moves, copies, made = [], [], [], dict[Path, Node]()
        reshaped: dict[Shaping, list[Path]] = {}
        for name, path in self.owners.items():
            heirs = self.trail.heirs(path)
            homes = [anatomy.home_of(self.root, heir.path) for heir in heirs]
            heirs = [heir for heir, home in zip(heirs, homes, strict=True) if home == homes[0]]
            made |= {self.place(name, h): self.regrouped(h) for h in heirs if h.batch}
            places = [self.place(name, heir) for heir in heirs if not heir.batch]
            removed += [] if places else [self.at + name]
            moves += [(self.at + name, new) for new in places[:1] if new != self.at + name]
            copies += [(places[0], new) for new in places[1:]]
            if places and isinstance(by := heirs[0].by, Shaping):
                mask, weight = self.masks[path].value, tree.get(self.trail.before, path).value
                if isinstance(mask, Tensor) and isinstance(weight, Tensor):
                    targets = reshaped.setdefault(by, [])
                    if mask.shape == weight.shape:
                        targets.append(places[0])
        if removed and (len(removed) < len(self.owners) or made):
            yield Remove(tuple(removed)), f"{counted(len(removed), 'mask')} removed"
        if moves:
            yield Move(tuple(moves), True, True), f"{counted(len(moves), 'mask')} renamed"
        if copies:
            yield Copy(tuple(copies), True), f"{counted(len(copies), 'mask')} copied"
        if made:
            yield Put(tuple(made.items())), f"{counted(len(made), 'mask')} made"
        for by, targets in reshaped.items():
            by = replace(by, init="ones") if isinstance(by, Resize) else by
            if targets:
                text = f"{counted(len(targets), 'mask')} reshaped"
                yield replace(by, targets=tuple(targets)), text


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    for old, owners in tables(trail.before):
        at = trail.new_path(old)
        node = None if at is None else tree.find(root, at)
        if at is None or node is None or node.children is not tree.get(trail.before, old).children:
            continue  # it is gone, or the command has edited the masks itself
        found = list(_Table(at, owners, trail, root).changes())
        for change, _ in found:
            root = apply(change)
        if found:
            progress.notice(f"{paths.spell(at)} follows: {', '.join(text for _, text in found)}")
