"""Plan a distributed checkpoint. A loader takes any chunks at any world size.

A tensor that was only moved keeps its chunks. In a save to the same folder, so does every file
whose records are all still used, which makes a rename a matter of writing `.metadata`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.data import verify
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Encoded, Shape, Tensor, dense
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats import flat_table, side_files, side_weights
from graftd_daemon.formats.api import Checkpoint, FolderPlan, Job, PlannedFile
from graftd_daemon.formats.hf import companions
from graftd_daemon.formats.pickle import simplify
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.formats.torch.dcp import index
from graftd_daemon.formats.torch.dcp.chunks import Chunk, chunks_of
from graftd_daemon.formats.torch.dcp.index import Item, Keys, Piece, Place
from graftd_daemon.formats.torch.dcp.reader import Layout, mark
from graftd_daemon.storage import places
from graftd_daemon.storage.output import Output, Portable
from graftd_protocol import urls
from graftd_protocol.errors import Error, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_CHUNK_BYTES = 256 << 20  # a rank loads every chunk that it needs a part of whole
_FILE_BYTES = 4 << 30
_NOWHERE = Place("", 0, 0)


class _Record(NamedTuple):
    """One of an item's pieces, whose place is known once it is written."""

    item: Item
    number: int
    nbytes: int
    plan: Callable[[], PlannedFile]


def _has_items(node: Node) -> bool:
    """Whether torch would look inside it, rather than pickle it whole."""
    value = node.value
    if not isinstance(value, Container) or value.kind not in ("dict", "list"):
        return False
    children = node.children.values()
    return value.kind == "dict" or any(
        isinstance(c.value, Tensor) or _has_items(c) for c in children
    )


def _flatten(
    job: Job, old: Layout, node: Node, path: Path, above: Keys
) -> Iterator[tuple[Keys, Path, Node]]:
    container = node.value
    assert isinstance(container, Container)
    for relative, child in tree.entries(node):
        at = path + relative
        if child.slot.hidden:
            for hidden, _ in tree.tensors(child, at, hidden=True):
                job.lose(hidden, "tensor in a hidden attribute")
            continue
        key = keys.key_of(relative, child, node)
        here = (*above, key if container.is_sequence and above and type(key) is int else str(key))
        if _has_items(child) and mark(child.value) not in old.values:
            if not child.children:
                progress.notice("this format does not keep empty dicts")
            yield from _flatten(job, old, child, at, here)
        elif isinstance(child.value, Encoded) and child.value not in old.values:
            job.lose(at, f"{child.value.encoding} tensor")
        else:
            is_container = isinstance(child.value, Container)
            yield here, at, Node(child.value, child.children if is_container else {})


def _as_torch_file(job: Job, path: Path, node: Node) -> PlannedFile:
    origin = job.origin + path
    return torch_zip.plan(
        dataclasses.replace(job, root=node, origin=origin, destination="archive", exporting=True)
    )


def _old_chunk(job: Job, path: Path, chunk: Chunk) -> PlannedFile:
    return _as_torch_file(job, path, Node(chunk.tensor(job.context)))


def _new_chunk(job: Job, path: Path, tensor: Tensor, piece: Piece) -> PlannedFile:
    size = tensor.nbytes // tensor.count if tensor.count else 0
    start = piece.offsets[0] * prod(tensor.shape[1:]) * size if tensor.shape else 0
    data = contents(tensor).part(start, prod(piece.sizes) * size)
    if data is not tensor.storage.data:
        verify(tensor.storage.data, job.spell(path), job.context)
    return _as_torch_file(job, path, Node(dense(data, tensor.dtype, piece.sizes)))


def _by_rows(shape: Shape, nbytes: int) -> list[Piece]:
    corner = (0,) * len(shape)
    if nbytes <= _CHUNK_BYTES:
        return [Piece(corner, shape, _NOWHERE)]
    rows = max(_CHUNK_BYTES * shape[0] // nbytes, 1)
    return [
        Piece((row, *corner[1:]), (min(rows, shape[0] - row), *shape[1:]), _NOWHERE)
        for row in range(0, shape[0], rows)
    ]


def _records(job: Job, old: Layout, at: Keys, path: Path, node: Node) -> list[_Record]:
    """Plan the records of one value. A piece that is unchanged has its old place."""
    value, name = node.value, ".".join(map(str, at))
    if not isinstance(value, Tensor) or value in old.values:
        before, was = old.values.get(mark(value), (None, None))
        is_same = before and before.value is value and before.children == node.children
        item = Item(name, at, list(was.pieces) if was and is_same else [Piece((), (), _NOWHERE)])
        planned = _as_torch_file(job, path, node)  # now, so that what it loses is reported
        return [_Record(item, 0, planned.nbytes, lambda: planned)]
    # A piece is planned where it is written, and the whole tree need not go there with it.
    bare = Checkpoint(node, job.source.format, job.source.path, ())
    job, data = dataclasses.replace(job, root=node, source=bare), contents(value)
    item = Item(name, at, [], value.dtype, value.shape, value.traits.requires_grad)
    if chunks := chunks_of(value):
        pieces = [Piece(corner, chunk.shape, _NOWHERE) for corner, chunk in chunks]
        item.pieces.extend(old.tensors[data].pieces if data in old.tensors else pieces)
        plans = [partial(_old_chunk, job, path, chunk) for _, chunk in chunks]
    else:
        item.pieces.extend(_by_rows(value.shape, value.nbytes))
        plans = [partial(_new_chunk, job, path, value, piece) for piece in item.pieces]
    size = value.nbytes // max(value.count, 1)
    return [
        _Record(item, number, prod(item.pieces[number].sizes) * size, planner)
        for number, planner in enumerate(plans)
    ]


def _untouched_files(old: Layout, records: list[_Record]) -> set[str]:
    used = {record.item.pieces[record.number].place for record in records}
    items = (*old.tensors.values(), *(item for _, item in old.values.values()))
    stale = {p.place.file for item in items for p in item.pieces if p.place not in used}
    return {name for name, file in old.files.items() if name not in stale and file.is_current}


def _write_records(planners: list[Callable[[], PlannedFile]], output: Output) -> list[range]:
    spans = []
    for planner in planners:
        start = output.position
        planner().write(output)
        spans.append(range(start, output.position))
    return spans


def _data_file(name: str, records: list[_Record]) -> PlannedFile:
    def place(spans: list[range]) -> None:
        for (item, number, _, _), span in zip(records, spans, strict=True):
            found = Place(name, span.start, len(span))
            item.pieces[number] = item.pieces[number]._replace(place=found)

    write = partial(_write_records, [planner for *_, planner in records])
    return PlannedFile(sum(record.nbytes for record in records), Portable(write, place))


def _grouped(records: list[_Record]) -> list[list[_Record]]:
    """Group records into files as they were, so that each rank reads as few as before."""
    by_file: dict[str, list[list[_Record]]] = {}
    sizes: dict[str, int] = {}
    for record in records:
        home = record.item.pieces[record.number].place.file
        if home not in by_file or (not home and sizes[home] + record.nbytes > _FILE_BYTES):
            by_file.setdefault(home, []).append([])
            sizes[home] = 0
        by_file[home][-1].append(record)
        sizes[home] += record.nbytes
    return [group for groups in by_file.values() for group in groups]


def _state_dict(job: Job) -> Node:
    value = job.root.value
    if isinstance(value, Container) and value.kind != "module" and value.is_directory:
        return job.root
    return simplify.state_dict(job)


def _with_extras(old: Layout, items: list[Item]) -> list[Item]:
    """Keep the fields that graftd does not know, and say where an edit may have outdated them."""
    before = {item.name: item for item in old.tensors.values()}
    now = {item.name: item for item in items}
    changed = {
        name
        for name, was in before.items()
        if name not in now or (now[name].dtype, now[name].shape) != (was.dtype, was.shape)
    }
    for field in old.extras.foreign:
        if stale := [name for name in old.extras.keys_of(field) if name in changed]:
            progress.warn(
                f"{field} in {index.NAME} is kept, and describes {listed(stale)} as it was"
            )
    unkept = {field for name in changed for field, _ in before[name].extras} | old.extras.unkept
    if unkept:
        progress.warn(f"fields of {index.NAME} that cannot be kept: {listed(sorted(unkept))}")
    return [
        item._replace(extras=before[item.name].extras)
        if item.name in before and item.name not in changed
        else item
        for item in items
    ]


def _companions(job: Job, old: Layout) -> dict[str, PlannedFile]:
    """The folder's other files, such as the `common.pt` that Megatron cannot load without."""
    if urls.is_url(old.folder) and not urls.is_bucket(old.folder):
        progress.warn("only the index and its chunks are copied from a server, and no other files")
        return {}
    copies = side_files.copies(
        old.folder,
        job.destination,
        (),
        lambda name: name in old.files or name.endswith(index.NAME) or companions.is_weights(name),
    )
    return side_weights.sifted(job, old.folder, copies)


def plan(job: Job) -> FolderPlan:
    details = job.source.details
    old = details if isinstance(details, Layout) else Layout("", {}, {}, {})
    is_own = old is details and job.destination == job.source.path
    folder = old.folder if is_own else job.destination
    if places.is_file(folder):
        raise UsageError(f"{folder} is a file, and a distributed checkpoint is a folder")
    if old.spares is not None and is_own:
        raise UsageError(
            "each rank wrote its own index here, and a save would leave only one; "
            "`save DEST` writes an ordinary distributed checkpoint, which any ranks load"
        )
    if old.spares:
        progress.warn(f"only the lowest rank's copy is kept of {listed(list(old.spares))}")
    flat_table.notice_dropped_annotations(job.root)
    records: list[_Record] = []
    homes: dict[str, Path] = {}
    for at, path, node in _flatten(job, old, _state_dict(job), (), ()):
        made = _records(job, old, at, path, node)
        if homes.setdefault(made[0].item.name, path) != path:
            both = f"{job.spell(homes[made[0].item.name])} and {job.spell(path)}"
            raise Error(f"{both} would both be stored as {made[0].item.name!r}; rename one of them")
        records += made
    items = [record.item for record in records if record.number == 0]
    kept = _untouched_files(old, records) if is_own else set()
    groups = _grouped([r for r in records if r.item.pieces[r.number].place.file not in kept])
    names = (name for n in itertools.count() if (name := f"__{n}_0.distcp") not in kept)
    is_whole = old is details and not job.origin
    files = _companions(job, old) if is_whole and folder != old.folder else {}
    files |= {name: _data_file(name, group) for group, name in zip(groups, names, strict=False)}
    items = _with_extras(old, items) if is_whole else items
    extras = old.extras if is_whole else index.Extras()
    files[index.NAME] = PlannedFile(0, lambda out: out.write_chunks(index.dump(items, extras)))
    present = places.names(folder)
    stale = old.files if is_own else [name for name in present if name.endswith(".distcp")]
    side_weights.notice_stale(job, folder, {*files, *stale})
    like = old.folder if is_whole and not urls.is_url(old.folder) else None
    return FolderPlan(folder, files, sorted(set(stale) - kept - set(files)), like=like)
