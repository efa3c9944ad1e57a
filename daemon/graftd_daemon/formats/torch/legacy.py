"""torch's non-zip format: five pickles, then each storage as an element count and its bytes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, inline, join
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Format, Job, PlannedFile
from graftd_daemon.formats.pickle import storage_views, storages, to_tree, vm
from graftd_daemon.formats.pickle.emit import Emitter, dumps
from graftd_daemon.formats.pickle.from_tree import ClassSources, Dumper
from graftd_daemon.formats.pickle.known_calls import StorageId, storage_id, text
from graftd_daemon.formats.pickle.storages import PickleDetails
from graftd_daemon.formats.pickle.tensor_calls import PlannedStorage, emit_persistent_id
from graftd_daemon.formats.pickle.vm import Pickle
from graftd_daemon.formats.signatures import TORCH_MAGIC
from graftd_daemon.storage.output import Output, Portable
from graftd_daemon.storage.sources import truncated
from graftd_protocol.errors import FormatError

_VERSION = 1001
_SYSTEM = {
    "protocol_version": _VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
_emit_id = partial(emit_persistent_id, legacy=True)


class _Extras(NamedTuple):
    class_sources: ClassSources
    views: storage_views.StorageViews


# Stands in for a storage of a truncated file, given the bytes that are left of it and its size.
CutOff = Callable[[Data, int], Data]


def read_parts(data: Data, cut_off: CutOff | None = None) -> tuple[Pickle, dict[str, Data]]:
    """The main pickle, and the bytes of each storage that it names."""
    position = 0
    for _ in range(3):  # the magic number, the version, and notes on the writer's system
        position = vm.load(data, position).end
    pickle = vm.load(data, position)
    order = vm.load(data, pickle.end)
    described: dict[str, StorageId] = {}
    for call in pickle.persistent:
        if found := storage_id(call.args[0]):
            described.setdefault(found.key, found)
    keys = [text(key) or "" for key in order.root] if type(order.root) is list else [""]
    if set(keys) != set(described):
        raise FormatError("its list of storages does not match those that its pickle names")
    extents, position, last, last_start = {}, order.end, None, 0
    for key in keys:
        start, nbytes = position + 8, described[key].nbytes
        position = start + nbytes
        if start <= data.nbytes:
            last, last_start = described[key], start
        if cut_off and position > data.nbytes:
            start = min(start, data.nbytes)
            extents[key] = cut_off(data.part(start, data.nbytes - start), nbytes)
        else:
            extents[key] = data.part(start, nbytes)
    if position > data.nbytes and not cut_off:
        raise truncated(position, data.nbytes)
    if last:  # a wrong size anywhere would shift the last storage's count
        count = int.from_bytes(data.read(last_start - 8, 8), "little")
        if count * last.item_size != last.nbytes:
            raise FormatError("its storages do not have the sizes that its pickle states")
    return pickle, extents


def read(candidate: Candidate, cut_off: CutOff | None = None) -> Checkpoint:
    pickle, extents = read_parts(candidate.file.extent(), cut_off)
    views: dict[int, StorageId] = {}
    root = to_tree.lift(pickle, storages.resolver(lambda described: extents[described.key], views))
    found = filter(None, (to_tree.class_source(call.args[0]) for call in pickle.persistent))
    sources = {(kind.module, kind.name): (file, code) for kind, file, code in found}
    bare = storage_views.StorageViews(root, views)
    details = PickleDetails(pickle.protocol, _Extras(sources, bare))
    return Checkpoint(
        root, "torch-legacy", candidate.path, (candidate.file,), details, bare.problems
    )


def _preamble(protocol: int) -> bytes:
    return b"".join(dumps(value, protocol) for value in (TORCH_MAGIC, _VERSION, _SYSTEM))


def lone_storage(storage: PlannedStorage) -> Data:
    """A whole file that holds one storage, which is how a plain pickle embeds it."""
    emitter = Emitter(2)
    _emit_id(emitter, storage)
    pickles = _preamble(2) + b"".join(emitter.chunks(ReadContext())) + dumps([storage.key], 2)
    return join([inline(pickles + storage.elements.to_bytes(8, "little")), storage.data])


def plan(job: Job) -> PlannedFile:
    protocol = storages.protocol_for(job, "torch-legacy")
    extras, sources = storages.extras_of(job.source, "torch-legacy"), None
    if isinstance(extras, _Extras):
        job, sources = replace(job, root=extras.views.narrowed(job.root)), extras.class_sources
    dumper = Dumper(job, protocol, _emit_id, sources)
    pickle, planned = dumper.emitter, dumper.storages

    def write(output: Output) -> None:
        output.write(_preamble(protocol))
        output.write_chunks(pickle.chunks(output.context))
        output.write(dumps([storage.key for storage in planned], protocol))
        for storage in planned:
            output.write(storage.elements.to_bytes(8, "little"))
            output.copy(storages.verified(storage, output.context), storage.label)

    return PlannedFile(pickle.nbytes + sum(s.data.nbytes for s in planned), Portable(write))


def _convert(job: Job, _: Format) -> Node:
    extras = storages.extras_of(job.source, "torch-legacy")
    return extras.views.copied(job.root) if isinstance(extras, _Extras) else job.root


CODEC = Codec(read, plan, _convert)
