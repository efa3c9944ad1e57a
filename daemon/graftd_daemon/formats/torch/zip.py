"""torch's zip format: one folder with `data.pkl`, a record for each storage, and a few notes."""

import os
from typing import NamedTuple

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, inline, swapped, verify
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import archive, repeats
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.pickle import storages, to_tree, vm
from graftd_daemon.formats.pickle.from_tree import Dumper
from graftd_daemon.formats.pickle.known_calls import StorageId
from graftd_daemon.formats.pickle.storages import PickleDetails
from graftd_daemon.formats.pickle.tensor_calls import emit_persistent_id
from graftd_daemon.storage.output import Output, Portable
from graftd_protocol.errors import ChecksumError, FormatError, UnreadFormatError

_REWRITTEN = ("data.pkl", ".format_version", ".storage_alignment", "byteorder")
_VERIFY_PICKLE_BELOW = 64 << 20


class Layout(NamedTuple):
    folder: str
    alignment: int
    other_records: dict[str, Data]


def records_of(members: dict[str, Data]) -> tuple[str, dict[str, Data]]:
    """The top folder's name, and the records in it."""
    pickles = (name for name in members if name.endswith("/data.pkl") and name.count("/") == 1)
    folder = next(pickles, "").rpartition("/")[0]
    if not folder:
        is_torch = any(name.endswith("/version") for name in members)
        raise (FormatError if is_torch else UnreadFormatError)(
            "this is a zip file, but not one that torch.save wrote: it has no data.pkl"
        )
    prefix = folder + "/"
    return folder, {
        name[len(prefix) :]: data for name, data in members.items() if name.startswith(prefix)
    }


def read_pickle(records: dict[str, Data], name: str = "data") -> tuple[Node, int]:
    """The tree of `NAME.pkl`, whose storages are in `NAME/`, and its protocol."""
    big_endian = "byteorder" in records and records["byteorder"].read(0, 8) == b"big"

    def find(described: StorageId) -> Data:
        data = records.get(f"{name}/{described.key}")
        if data is None:
            raise FormatError(f"the record {name}/{described.key} is missing from the zip file")
        if data.nbytes < described.nbytes:
            raise FormatError(
                f"the record {name}/{described.key} is truncated: "
                f"it needs {described.nbytes:,} bytes and has {data.nbytes:,}"
            )
        data = data.part(0, described.nbytes)
        if big_endian and described.dtype:
            known = described.dtype in dtypes.ITEM_SIZES
            return swapped(
                data, dtypes.word_size(described.dtype) if known else described.item_size
            )
        return data

    source = records[f"{name}.pkl"]
    if isinstance(source, archive.Deflated):  # the reader steps back, which deflate cannot
        if source.nbytes > MAX_HEADER_BYTES:
            raise FormatError(f"its pickle expands to more than {MAX_HEADER_BYTES:,} bytes")
        source = inline(source.read())
    pickle = vm.load(source)
    return to_tree.lift(pickle, storages.resolver(find)), pickle.protocol


def pickle_problems(records: dict[str, Data]) -> tuple[str, ...]:
    try:
        if records["data.pkl"].nbytes < _VERIFY_PICKLE_BELOW:
            verify(records["data.pkl"], "data.pkl", ReadContext())
    except ChecksumError:
        return ("CRC mismatch in data.pkl: names, shapes or plain values may be damaged",)
    return ()


def read(candidate: Candidate) -> Checkpoint:
    repeated: list[str] = []
    folder, records = records_of(archive.read_members(candidate.file.extent(), repeated))
    if "constants.pkl" in records:
        raise FormatError("this is a TorchScript archive, and not a state dict")
    problems = pickle_problems(records) + repeats.problems(repeated)
    root, protocol = read_pickle(records)
    stated = records[".storage_alignment"].read(0, 8) if ".storage_alignment" in records else b""
    alignment = int(stated) if stated.isdigit() and 0 < int(stated) <= 1 << 15 else 64
    others = {
        name: data
        for name, data in records.items()
        if name and name not in _REWRITTEN and not name.startswith("data/") and name[-1] != "/"
    }
    details = PickleDetails(protocol, Layout(folder, alignment, others))
    return Checkpoint(root, "torch", candidate.path, (candidate.file,), details, problems)


def _is_computed(data: Data) -> bool:
    return bool(data.inputs()) and not isinstance(data, archive.Member)


def plan(job: Job) -> PlannedFile:
    layout = storages.extras_of(job.source, "torch")
    if not isinstance(layout, Layout) or job.exporting:
        stem = os.path.splitext(os.path.basename(job.destination))[0]
        layout = Layout(stem if stem.isascii() and stem.isprintable() else "archive", 64, {})
    folder, alignment, others = layout
    repeats.warn_of_loss(job)
    dumper = Dumper(job, storages.protocol_for(job, "torch"), emit_persistent_id)
    pickle, planned = dumper.emitter, dumper.storages
    notes = {".format_version": "1", ".storage_alignment": str(alignment), "byteorder": "little"}
    if "version" not in others and ".data/version" not in others:
        others = {"version": inline(b"3\n")} | others

    def write(output: Output) -> None:
        writer = archive.Writer(output, alignment)
        writer.add_chunks(f"{folder}/data.pkl", pickle.nbytes, pickle.chunks(output.context))
        for name, text in notes.items():
            writer.add(f"{folder}/{name}", inline(text.encode()), name)

        def fetch(number: int) -> tuple[Data, str]:
            return storages.verified(planned[number], output.context), planned[number].label

        sizes = {f"{folder}/data/{storage.key}": storage.data.nbytes for storage in planned}
        if any(_is_computed(storage.data) for storage in planned):
            writer.add_computed(sizes, fetch)
        else:
            for number, name in enumerate(sizes):
                writer.add(name, *fetch(number))
        for name, data in others.items():
            writer.add(f"{folder}/{name}", data, name)
        writer.finish()

    return PlannedFile(pickle.nbytes + sum(s.data.nbytes for s in planned), Portable(write))


CODEC = Codec(read, plan)
