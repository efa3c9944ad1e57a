"""What follows an edit of an HDF5 file at once. Keras's lists and config follow at the save."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.edits.change import Change, Move, Remove
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tree.children import updated
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Format, Job
from graftd_daemon.formats.hdf5 import records
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

_OPTIMIZER = "optimizer_weights"


class Hdf5File(conventions.Conventions, frozen=True, tag="Hdf5File"):
    user_block: Data
    version: int  # of the superblock
    is_keras3: bool
    archived: Mapping[str, Data] | None = None  # in a `.keras` file, the members beside the weights

    def stored_keys(self, keys: list[object]) -> list[object]:
        return [name for key in keys for name in str(key).split("/")]

    def moves_on_save(self) -> bool:
        return self.is_keras3

    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        if isinstance(change, Move) and change.values_only:
            yield AnnotationsMoved(tuple(_homes(before, dict(change.pairs)).items()))
        elif isinstance(change, Remove) and (slots := _orphaned_slots(before, after)):
            progress.notice(f"this also removes {counted(len(slots), 'slot')} from /{_OPTIMIZER}")
            yield Remove(slots)


def convert(job: Job, target: Format) -> Node:
    """Drop the attributes, for a format other than HDF5, and join keys as that format does."""
    if target.codec.hdf5_names or not isinstance(conventions.of(job.root), Hdf5File):
        return job.root
    return flat_table.with_keys_of(target, _bare(job.root) or replace(job.root, children={}))


def _bare(node: Node) -> Node | None:
    children = {}
    for name, child in node.children.items():
        if child.slot.role == "annotation":
            if child.children:
                progress.warn("this format does not keep HDF5's attributes or Keras's config")
        elif kept := _bare(child):
            children[name] = kept
    return replace(node, children=children) if children or node.value is not None else None


def _homes(before: Node, moves: dict[Path, Path]) -> dict[Path, Path]:
    """The new path of each renamed key, and of each group whose keys all went together."""
    places: dict[Path, set[Path | None]] = {}
    for old, node in tree.entries(before):
        if not node.slot.hidden:
            new = moves.get(old, old)
            for depth in range(1, len(old) + 1):
                cut = len(new) - (len(old) - depth)
                if new[:depth] == old[:depth] and depth < min(len(old), len(new)):
                    cut = depth
                places.setdefault(old[:depth], set()).add(new[:cut] if cut > 0 else None)
    return {old: new or () for old, (new, *others) in places.items() if new != old and not others}


class AnnotationsMoved(Change, frozen=True, tag="AnnotationsMoved"):
    """Move attributes, link markers and empty groups after a rename. The root takes none."""

    pairs: tuple[tuple[Path, Path], ...]

    def apply(self, root: Node) -> Node:
        homes, taken, given = dict(self.pairs), dict[Path, Node | None](), dict[Path, Node | None]()
        for path, node in tree.entries(root):
            depth = next((n for n in range(len(path) - 1, 0, -1) if path[:n] in homes), 0)
            if node.slot.role == "annotation" and depth:
                taken[path], new = None, homes[path[:depth]] + path[depth:]
                if len(new) > 1:
                    given[new] = node
        arrivals = {p: n for p, n in given.items() if p in taken or tree.find(root, p) is None}
        return _with(root, taken | arrivals) or root

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return []


def _with(node: Node, changes: dict[Path, Node | None]) -> Node | None:
    """Set or remove nodes by path. Unlike a move, this keeps them hidden."""
    if () in changes:
        return changes[()]
    below: dict[str, dict[Path, Node | None]] = {}
    for path, new in changes.items():
        below.setdefault(path[0], {})[path[1:]] = new
    made = {name: _with(node.children.get(name, Node(None)), rest) for name, rest in below.items()}
    node = replace(node, children=updated(node.children, made))
    return node if node.children or node.value is not None else None


def _origins(root: Node, group: str) -> dict[Path, Path]:
    node = root.children.get(group)
    tensors = tree.tensors(node, (group,)) if node and not isinstance(node.value, Container) else []
    return {at: layout.origin.path for at, t in tensors if (layout := records.layout_of(t))}


def _orphaned_slots(before: Node, after: Node) -> tuple[Path, ...]:
    """Find the optimizer slots of removed weights, by name. Keras restores them by position.

    Keras 2 writes Adam/m/dense/kernel, and Keras 3 writes adam/dense_kernel_momentum.
    """
    if not (slots := _origins(after, _OPTIMIZER)):
        return ()

    def spelled(path: Path) -> Path:
        return tuple(name.removesuffix(":0") for name in path)

    old, new = (
        {spelled(p[2:]) for p in _origins(r, "model_weights").values()} for r in (before, after)
    )
    orphans, flat = [], {"_".join(weight): weight for weight in old}
    for at, origin in slots.items() if old - new else ():
        name = spelled(origin)
        runs = (name[a:b] for a in range(len(name)) for b in range(a + 2, len(name) + 1))
        starts = (name[-1].rsplit("_", n)[0] for n in range(1, name[-1].count("_") + 1))
        weight = max(old.intersection(runs), key=len, default=None) or next(
            filter(None, map(flat.get, starts)), None
        )
        orphans += [at] if weight and weight not in new else []
    return tuple(orphans)
