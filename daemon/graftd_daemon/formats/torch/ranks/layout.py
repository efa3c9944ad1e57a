"""`Layout`: where each value of a joined tree is stored in the ranks' files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.derived import derived
from graftd_daemon.core.tensor.elements import contents, gathered
from graftd_daemon.core.tensor.geometry import Box
from graftd_daemon.core.tensor.tensor import Shape, Tensor, contiguous_strides, dense
from graftd_daemon.core.tensor.tiled import Tile, any_overlap, tiled
from graftd_daemon.core.tree.children import updated
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint, Copy
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import FormatError
from graftd_protocol.paths import Path

_PER_RANK = re.compile(r"rng|random|rerun|running_|num_batches|_extra_state|dataloader")


def is_per_rank(path: Path) -> bool:
    """Whether the name says that each rank has a value of its own."""
    return bool(_PER_RANK.search(".".join(path)))


class Home(NamedTuple):
    """A place in one rank's file."""

    file: str
    at: Path


class Share(NamedTuple):
    """The elements `whole` of a joined tensor are the elements `local` of a rank's tensor."""

    home: Home
    tensor: Tensor
    local: Box
    whole: Box

    def values(self) -> Tensor:
        return elements_of(self.tensor, self.local)


class Piece(NamedTuple):
    """A box of a rank's tensor, which starts at `start` there, and at `corner` in the whole."""

    home: Home
    tensor: Tensor
    start: Shape
    corner: Shape
    shape: Shape

    @staticmethod
    def of(home: Home, tensor: Tensor, corner: Shape) -> "Piece":
        """A piece that is all of a rank's tensor."""
        return Piece(home, tensor, (0,) * len(corner), corner, tensor.shape)


def box_at(corner: Shape, shape: Shape, within: Shape) -> Box:
    strides = contiguous_strides(within)
    return Box(sum(at * step for at, step in zip(corner, strides, strict=True)), shape, strides)


def run(start: int, count: int) -> Box:
    return Box(start, (count,), (1,))


def elements_of(tensor: Tensor, box: Box) -> Tensor:
    data = gathered(contents(tensor), ITEM_SIZES[tensor.dtype], box)
    return dense(data, tensor.dtype, box.shape)


def with_node(root: Node, path: Path, new: Node | None) -> Node:
    """Replace, add or remove a node. One that is replaced gives the new one its place."""
    name, old = path[0], root.children.get(path[0])
    if path[1:]:
        new = with_node(root.children[name], path[1:], new)
    elif new is not None and old is not None:
        new = Node(new.value, new.children, old.rank, old.slot)
    return Node(root.value, updated(root.children, {name: new}), root.rank, root.slot)


def from_tiles(
    shape: Shape, tiles: Sequence[Tile], sources: Sequence[Tensor], item: Shape
) -> Tensor:
    """A tensor of `shape` from tiles that cover `item`, with its sources' checksums."""
    dtype = sources[0].dtype
    stored = {source.storage.data for source in sources}
    size = ITEM_SIZES[dtype]
    is_stored = len({tile.source for tile in tiles}) == len(tiles) and all(
        tile.source in stored and tile.source.nbytes == tile.box.size * size for tile in tiles
    )
    data = tiled(size, item, tiles, is_stored)
    whole = dense(data, dtype, shape)
    return whole if is_stored else derived(whole, data, dtype, shape, sources)


@dataclass
class Layout:
    folder: str
    files: dict[str, Checkpoint]  # by name within the folder, in order of rank
    shares: dict[Path, list[Share]] = field(default_factory=dict)
    # Subtrees that are stored as they are, in each of these homes. The deepest entry above a path
    # counts, and one with no homes cannot be edited.
    mirrors: dict[Path, list[Home]] = field(default_factory=dict)
    # Tensors that may differ from rank to rank without harm, such as running statistics.
    loose: set[Path] = field(default_factory=set)
    # Tensors of which no file says how the ranks share them.
    unstated: set[Path] = field(default_factory=set)
    # The ranks' tensors that were left apart, by identity, since their axis is not known.
    apart: set[int] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    _joined: dict[object, Tensor] = field(default_factory=dict)

    def joined(self, path: Path, shape: Shape, pieces: list[Piece]) -> Tensor | None:
        """Join pieces, or return None if they leave a hole. Pieces of one box are copies."""
        first = pieces[0].tensor
        if odd := [piece for piece in pieces if piece.tensor.dtype != first.dtype]:
            raise FormatError(
                f"{'.'.join(path)} is {first.dtype} in {pieces[0].home.file} and "
                f"{odd[0].tensor.dtype} in {odd[0].home.file}, so they are not of one checkpoint"
            )
        progress.current().advance()
        pieces = [piece for piece in pieces if prod(piece.shape)]
        self.shares[path] = shares = [
            Share(home, tensor, box_at(start, size, tensor.shape), box_at(corner, size, shape))
            for home, tensor, start, corner, size in pieces
        ]
        distinct: dict[tuple[Shape, Shape], Share] = {}
        for piece, share in zip(pieces, shares, strict=True):
            distinct.setdefault((piece.corner, piece.shape), share)
        tiles = [
            Tile(corner, size, contents(share.tensor), share.local.offset, share.local.strides)
            for (corner, size), share in distinct.items()
        ]
        if any_overlap(tiles):
            raise FormatError(f"the ranks' parts of {'.'.join(path)} overlap")
        if sum(tile.box.size for tile in tiles) != prod(shape):
            return None
        sources = [share.tensor for share in distinct.values()] or [first]
        if len(tiles) <= 1 and sources[0].shape == shape:
            return sources[0]
        tie = shape, *distinct, *(source.tie for source in sources)
        if tie not in self._joined:
            self._joined[tie] = from_tiles(shape, tiles, sources, shape)
        return self._joined[tie]

    def mirror_everything(self) -> None:
        self.mirrors[()] = [Home(name, ()) for name in self.files]

    def tensor(self, home: Home) -> Tensor | None:
        node = tree.find(self.files[home.file].root, home.at)
        return node.value if node and isinstance(node.value, Tensor) else None

    def checkpoint(self, root: Node, format: str, path: str, *more: SourceFile) -> Checkpoint:
        files = self.files.items()
        sources = (*(source for _, file in files for source in file.sources), *more)
        problems = (
            *self.problems,
            *(f"{n}: {text}" for n, file in files for text in file.problems),
        )
        return Checkpoint(root, format, path, sources, self, problems)


def copies(checkpoint: Checkpoint) -> Iterator[Copy]:
    """Pair each share with the first that holds the same elements, or else with the whole."""
    layout = checkpoint.details
    assert isinstance(layout, Layout)
    for path, shares in layout.shares.items():
        firsts: dict[Box, Share] = {}
        for share in shares:
            first = firsts.setdefault(share.whole, share)
            if first is not share and first.tensor.dtype == share.tensor.dtype:
                files = first.home.file, share.home.file
                yield Copy(
                    path,
                    files,
                    (first.values(), share.values()),
                    path in layout.loose or is_per_rank(path),
                    path in layout.unstated and not is_per_rank(path),
                )
