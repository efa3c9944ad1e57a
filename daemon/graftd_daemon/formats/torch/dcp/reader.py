"""Read a distributed checkpoint into the nested state dict that was saved."""

import os
from typing import Any, NamedTuple

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.limits import MAX_NODES
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import PLAIN, Traits, dense
from graftd_daemon.core.tensor.tiled import tiled
from graftd_daemon.core.tree.build import build, nested, sequence
from graftd_daemon.core.tree.node import Node, Slot
from graftd_daemon.core.values import Container, Scalar, Value, new_dict
from graftd_daemon.formats.api import Candidate, Checkpoint, Format, Job, inside
from graftd_daemon.formats.torch.dcp import index
from graftd_daemon.formats.torch.dcp.chunks import check_tiling, read_record, tile_of
from graftd_daemon.formats.torch.dcp.index import Item
from graftd_daemon.storage.sources import SourceFile, truncated
from graftd_protocol.errors import FormatError
from graftd_protocol.units import counted, listed

_GRADIENT = Traits(requires_grad=True)


class Layout(NamedTuple):
    folder: str
    files: dict[str, SourceFile]
    tensors: dict[Data, Item]
    values: dict[object, tuple[Node, Item]]  # those that are pickled whole, by `mark`
    extras: index.Extras = index.Extras()


def mark(value: Value | None) -> object:
    """A key for a value that stays the same through a move, and through edits below it."""
    return value.identity if isinstance(value, Container) else value


def _open_files(near: Candidate, folder: str, items: list[Item]) -> dict[str, SourceFile]:
    ends: dict[str, int] = {}
    for place in (piece.place for item in items for piece in item.pieces):
        ends[place.file] = max(ends.get(place.file, 0), place.start + place.nbytes)

    def find(name: str) -> SourceFile | None:
        candidate = near.beside(inside(folder, name))
        return candidate.file if candidate.exists else None

    files = {name: file for name, file in zip(ends, near.map(find, ends), strict=True) if file}
    if missing := [name for name in ends if name not in files]:
        cut = [i.name for i in items if any(piece.place.file not in files for piece in i.pieces)]
        raise FormatError(
            f"{listed(missing)} {'is' if len(missing) == 1 else 'are'} missing, with chunks of "
            f"{counted(len(cut), 'value')}: {listed(cut)}. Copy every rank's files into the folder"
        )
    for name, file in files.items():
        if ends[name] > file.size:
            raise truncated(ends[name], file.size, name)
    return files


def _node(item: Item, layout: Layout) -> Node:
    progress.current().advance()
    records = [layout.files[at.file].extent(at.start, at.nbytes) for _, _, at in item.pieces]
    if item.dtype is None:
        node = read_record(records[0], item.name, ReadContext())
        layout.values[mark(node.value)] = node, item
        return node
    tiles = [
        tile_of(record, item.name, item.dtype, piece.offsets, piece.sizes)
        for record, piece in zip(records, item.pieces, strict=True)
    ]
    check_tiling(item.name, item.shape, tiles)
    data = tiled(dtypes.ITEM_SIZES[item.dtype], item.shape, tiles, is_stored=True)
    layout.tensors[data] = item
    traits = _GRADIENT if item.requires_grad else PLAIN
    return Node(dense(data, item.dtype, item.shape, traits=traits))


def _nest(level: dict[Any, Any] | Node) -> Node:
    """Build the tree of nested keys. Integers index a list, and a gap in one becomes None."""
    if isinstance(level, Node):
        return level
    if level and all(type(key) is int and 0 <= key < MAX_NODES // 100 for key in level):
        items = (level.get(number, Node(Scalar(None))) for number in range(max(level) + 1))
        return sequence(Container("list", fresh()), map(_nest, items))
    entries = (
        nested(key, _nest(below))
        if isinstance(key, str)
        else nested("", _nest(below), Slot(key=Node(Scalar(key))))
        for key, below in level.items()
    )
    return build(new_dict(), entries)


def read(candidate: Candidate) -> Checkpoint:
    folder = candidate.path if candidate.is_folder else os.path.dirname(candidate.path)
    entry = candidate.beside(os.path.join(folder, index.NAME)).file
    items, extras = index.read(entry.extent())
    layout = Layout(folder, _open_files(candidate, folder, items), {}, {}, extras)
    top: dict[Any, Any] = {}
    for item in items:
        level = top
        for key in item.keys[:-1]:
            level = level.setdefault(key, {}) if isinstance(level, dict) else level
        if not isinstance(level, dict) or item.keys[-1] in level:
            raise FormatError(f"{index.NAME} puts {item.name} in the place of another value")
        level[item.keys[-1]] = _node(item, layout)
    sources = entry, *layout.files.values()
    return Checkpoint(_nest(top), "dcp", candidate.path, sources, layout)


def convert(job: Job, _: Format) -> Node:
    layout = job.source.details
    if isinstance(layout, Layout) and (foreign := layout.extras.foreign) and not job.origin:
        progress.notice(f"this format does not keep {listed(foreign)} of {index.NAME}")
    return job.root
