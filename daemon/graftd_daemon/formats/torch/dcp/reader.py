"""Read a distributed checkpoint into the nested state dict that was saved."""

import os
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.limits import MAX_NODES
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import PLAIN, AnyTensor, Tensor, Traits, dense
from graftd_daemon.core.tensor.tiled import Tile, tiled
from graftd_daemon.core.tree.build import build, nested, sequence
from graftd_daemon.core.tree.node import Node, Slot
from graftd_daemon.core.values import Container, Scalar, Value, new_dict
from graftd_daemon.formats import safetensors
from graftd_daemon.formats.api import Candidate, Checkpoint, Copy, Format, Job, inside
from graftd_daemon.formats.torch.dcp import index, rank_indexes
from graftd_daemon.formats.torch.dcp.chunks import check_tiling, read_record, tile_of
from graftd_daemon.formats.torch.dcp.index import Item, Piece, Place
from graftd_daemon.formats.torch.ranks.layout import is_per_rank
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
    spares: rank_indexes.Spares | None = None  # if it was saved without collectives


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
            cut = [i.name for i in items if any(_is_cut(p.place, name, file) for p in i.pieces)]
            error = truncated(ends[name], file.size, name)
            raise type(error)(f"{error}. That affects {counted(len(cut), 'value')}: {listed(cut)}")
    return files


def _is_cut(place: Place, name: str, file: SourceFile) -> bool:
    return place.file == name and place.start + place.nbytes > file.size


Tables = dict[tuple[str, int], dict[str, AnyTensor]]  # safetensors, by file and where they start


def _tile(item: Item, piece: Piece, layout: Layout, tables: Tables) -> Tile:
    """A piece with no room for a torch file's header is in the safetensors that start there."""
    assert item.dtype
    name, start, nbytes = piece.place
    file = layout.files[name]
    if nbytes != prod(piece.sizes) * dtypes.ITEM_SIZES[item.dtype]:
        return tile_of(
            file.extent(start, nbytes), item.name, item.dtype, piece.offsets, piece.sizes
        )
    try:
        if (name, start) not in tables:
            tables[name, start] = safetensors.read_tensors(file, start)[0]
        found = tables[name, start].get(item.name)
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (item.dtype, piece.sizes):
            raise FormatError(f"it lacks the chunk that {index.NAME} puts there")
    except FormatError as error:
        raise type(error)(f"{name}, with a chunk of {item.name}: {error}") from None
    return Tile.of(found.storage.data, piece.offsets, piece.sizes)


def _node(item: Item, layout: Layout, tables: Tables, grids: set[object]) -> Node:
    """`grids` are the ways of cutting a shape that were found sound, which most tensors repeat."""
    progress.current().advance()
    if item.dtype is None:
        name, start, nbytes = item.pieces[0].place
        node = read_record(layout.files[name].extent(start, nbytes), item.name, ReadContext())
        layout.values[mark(node.value)] = node, item
        return node
    tiles = [_tile(item, piece, layout, tables) for piece in item.pieces]
    if (grid := (item.shape, *(piece[:2] for piece in item.pieces))) not in grids:
        check_tiling(item.name, item.shape, tiles)
        grids.add(grid)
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
    spares: rank_indexes.Spares | None = None
    if candidate.is_folder and index.NAME not in candidate.names:
        (items, spares, entries), extras = rank_indexes.read(candidate), index.Extras()
    else:
        entries = [candidate.beside(os.path.join(folder, index.NAME)).file]
        items, extras = index.read(entries[0].extent())
    further = [Item(name, (), pieces) for name, pieces in (spares or {}).items()]
    files = _open_files(candidate, folder, items + further)
    layout, tables = Layout(folder, files, {}, {}, extras, spares), Tables()
    top: dict[Any, Any] = {}
    grids: set[object] = set()
    for item in items:
        level = top
        for key in item.keys[:-1]:
            level = level.setdefault(key, {}) if isinstance(level, dict) else level
        if not isinstance(level, dict) or item.keys[-1] in level:
            raise FormatError(f"{index.NAME} puts {item.name} in the place of another value")
        level[item.keys[-1]] = _node(item, layout, tables, grids)
    sources = *entries, *layout.files.values()
    return Checkpoint(_nest(top), "dcp", candidate.path, sources, layout)


def copies(checkpoint: Checkpoint) -> Iterator[Copy]:
    layout, tables = checkpoint.details, Tables()
    if not isinstance(layout, Layout) or not layout.spares:
        return
    for path, tensor in tree.tensors(checkpoint.root):
        item = layout.tensors.get(tensor.storage.data) if isinstance(tensor, Tensor) else None
        if item is None:
            continue
        firsts = {piece[:2]: piece for piece in item.pieces}
        for spare in layout.spares.get(item.name, ()):
            first = firsts[spare[:2]]
            one, other = (
                dense(_tile(item, piece, layout, tables).source, tensor.dtype, piece.sizes)
                for piece in (first, spare)
            )
            yield Copy(path, (first.place.file, spare.place.file), (one, other), is_per_rank(path))


def convert(job: Job, _: Format) -> Node:
    layout = job.source.details
    if isinstance(layout, Layout) and (foreign := layout.extras.foreign) and not job.origin:
        progress.notice(f"this format does not keep {listed(foreign)} of {index.NAME}")
    return job.root
