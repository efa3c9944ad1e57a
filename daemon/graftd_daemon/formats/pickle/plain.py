"""What `pickle.dump` writes. A torch storage in it is a small non-zip torch file, as bytes."""

import pickle as op

from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import Data, verify
from graftd_daemon.core.tensor.tensor import Storage
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Symbol
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.pickle import storages, to_tree, vm
from graftd_daemon.formats.pickle.emit import Emitter
from graftd_daemon.formats.pickle.from_tree import Dumper
from graftd_daemon.formats.pickle.known_calls import StorageId, bytes_of, name_of, storage_id
from graftd_daemon.formats.pickle.storages import PickleDetails
from graftd_daemon.formats.pickle.tensor_calls import PlannedStorage
from graftd_daemon.formats.pickle.vm import Call, Pickle
from graftd_daemon.formats.torch import legacy as torch_legacy
from graftd_daemon.storage.output import Output, Portable

_LOAD = Symbol("torch.storage", "_load_from_bytes")


def read_tree(data: Data, start: int = 0) -> tuple[Node, Pickle]:
    known: dict[Call, tuple[Storage, StorageId] | None] = {}

    def embedded(call: Call) -> tuple[Storage, StorageId] | None:
        if call not in known:
            named = name_of(call) == _LOAD.describe() and type(call.args) is tuple
            blob = bytes_of(call.args[0]) if named and len(call.args) == 1 else None
            known[call] = None
            if blob is not None:
                inner, extents = torch_legacy.read_parts(blob)
                found = storage_id(inner.root.args[0]) if inner.root in inner.persistent else None
                if found is not None:
                    known[call] = Storage(fresh(), extents[found.key], found.device), found
        return known[call]

    pickle = vm.load(data, start)
    return to_tree.lift(pickle, embedded), pickle


def read(candidate: Candidate) -> Checkpoint:
    root, pickle = read_tree(candidate.file.extent())
    rest = candidate.file.extent(pickle.end)
    problem = f"{rest.nbytes:,} bytes follow the pickle; they are not shown, and a save keeps them"
    details = PickleDetails(pickle.protocol, rest)
    problems = (problem,) if rest.nbytes else ()
    return Checkpoint(root, "pickle", candidate.path, (candidate.file,), details, problems)


def dump_tree(job: Job, protocol: int) -> Emitter:
    memos: dict[Emitter, dict[str, bytes]] = {}  # it may start again, in a newer protocol

    def embed(emitter: Emitter, storage: PlannedStorage) -> None:
        written = memos.setdefault(emitter, {})
        if storage.key in written:
            emitter.out += written[storage.key]
            return
        verify(storage.original, storage.label, job.context)
        emitter.symbol(_LOAD)
        emitter.binary(torch_legacy.lone_storage(storage))
        emitter.out += op.TUPLE1 + op.REDUCE
        written[storage.key] = emitter.remember()

    return Dumper(job, protocol, embed).emitter


def plan(job: Job) -> PlannedFile:
    emitter = dump_tree(job, storages.protocol_for(job, "pickle"))
    rest = None if job.exporting else storages.extras_of(job.source, "pickle")

    def write(output: Output) -> None:
        output.write_chunks(emitter.chunks(output.context))
        if isinstance(rest, Data):
            output.copy(rest, "the end of the file")

    return PlannedFile(emitter.nbytes, Portable(write))


CODEC = Codec(read, plan)
