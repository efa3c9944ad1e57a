"""Open what is left of a torch or safetensors file that its own reader refuses.

The tree has every tensor that the header names. Reading one that is not all there is an error.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, inline, verify
from graftd_daemon.core.tensor.tensor import AnyTensor, dense
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats import archive, repeats, safetensors, signatures
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.open import candidate_at
from graftd_daemon.formats.pickle.storages import PickleDetails
from graftd_daemon.formats.torch import legacy as torch_legacy
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_protocol.errors import ChecksumError, FormatError, TruncatedError
from graftd_protocol.units import listed

_WINDOW = 4 << 20
_HAS_DESCRIPTOR = 0x8
_UNKNOWN_SIZE = 1 << 62
_LONGEST_DESCRIPTOR = 24
_CUT_OFF = "the file ends before its last byte"


class Remnant(Data, frozen=True, tag="Remnant"):
    """Data of which only the start is left, or nothing."""

    left: Data
    reason: str

    def inputs(self) -> Sequence[Data]:
        return (self.left,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        if offset + len(out) > self.left.nbytes:
            raise TruncatedError(self.reason)
        self.left.read_into(offset, out, context)

    def part(self, start: int, nbytes: int) -> Data:
        if start:
            return super().part(start, nbytes)
        if self.left.nbytes >= nbytes + _LONGEST_DESCRIPTOR:  # so it is not the file's end
            return Remnant(nbytes, inline(b""), "the end of its zip record is damaged")
        return Remnant(nbytes, self.left, self.reason)


def _occurrences(file: Data, signature: bytes, start: int) -> Iterator[int]:
    size = 4096  # most records of a file with many are small
    while start < file.nbytes:
        window, at = file.read(start, size + len(signature) - 1), -1
        while (at := window.find(signature, at + 1)) >= 0:
            yield start + at
        progress.current().advance(len(window))
        start, size = start + size, min(4 * size, _WINDOW)


def _descriptor(file: Data, start: int) -> tuple[int, int, int] | None:
    """Find the CRC and sizes that follow a record. A match of the packed size confirms them."""
    for at in _occurrences(file, b"PK\7\x08", start):
        raw = file.read(at + 4, 20)
        for shape in ("<IQQ", "<III"):
            if len(raw) >= struct.calcsize(shape):
                crc, packed, size = struct.unpack_from(shape, raw)
                if packed == at - start and 0 < size <= 1032 * packed:
                    return crc, packed, size
    return None


def _walk(file: Data) -> dict[str, Data]:
    """Find the members by their local headers, skipping to the next one after any damage."""
    members: dict[str, Data] = {}
    position, folder = 0, ""
    while (at := next(_occurrences(file, b"PK\3\4", position), None)) is not None:
        header, position = file.read(at, archive.LOCAL.size), at + 4
        if len(header) < archive.LOCAL.size:
            break
        _, _, flags, method, _, _, crc, packed, size, named, extra = archive.LOCAL.unpack(header)
        name = file.read(at + len(header), named).decode("utf-8", "surrogateescape")
        folder = folder or name.partition("/")[0] + "/"
        start = at + len(header) + named + extra
        if (
            not name.startswith(folder)
            or name in members
            or method not in (0, 8)
            or start > file.nbytes
        ):
            continue
        found = _descriptor(file, start) if flags & _HAS_DESCRIPTOR else (crc, packed, size)
        if found is None or start + found[1] > file.nbytes:
            rest = inline(b"") if method else file.part(start, file.nbytes - start)
            members[name] = Remnant(_UNKNOWN_SIZE, rest, _CUT_OFF)
            continue
        crc, packed, size = found
        member = archive.Member(packed, file, at, 0 if method else crc)
        members[name] = archive.Deflated(size, member, crc) if method else member
        position = start + packed
    return members


class _Records(dict[str, Data]):
    def get(self, name: str, _: object = None) -> Data:
        gone = Remnant(_UNKNOWN_SIZE, inline(b""), "its bytes are not in the file")
        return super().get(name, gone)


def _torch(candidate: Candidate) -> Checkpoint:
    file = candidate.file.extent()
    try:
        members = archive.read_members(file)
    except FormatError:
        progress.current().begin("looking for records", file.nbytes)
        members = _walk(file)
    records = _Records(torch_zip.records_of(members)[1])
    pickle = records["data.pkl"]
    if isinstance(pickle, Remnant):
        records["data.pkl"] = pickle.left
    if isinstance(records.get("byteorder"), Remnant):
        records.pop("byteorder", None)
    root, protocol = torch_zip.read_pickle(records)
    problems = _pickle_problems(records["data.pkl"])
    return Checkpoint(
        root, "torch", candidate.path, (candidate.file,), PickleDetails(protocol), problems
    )


def _pickle_problems(pickle: Data) -> tuple[str, ...]:
    try:
        verify(pickle, "data.pkl", ReadContext())
    except ChecksumError:
        return ("data.pkl fails its CRC, so names, shapes or plain values may be wrong",)
    return ()


def _text_metadata(stated: Any) -> tuple[dict[str, str], tuple[str, ...]]:
    """The metadata with every value as a string, and a note of those that were not."""
    given = {} if stated is None else stated if isinstance(stated, dict) else {"metadata": stated}
    changed = {key: json.dumps(value) for key, value in given.items() if type(value) is not str}
    note = (
        f"safetensors takes only strings as metadata, so {listed(list(changed))} became JSON text"
    )
    return given | changed, (note,) if changed else ()


def _safetensors(candidate: Candidate) -> Checkpoint:
    file = candidate.file
    text = safetensors.header_text(file)
    (header, repeated), base = safetensors.parse_loosely(text), 8 + len(text)
    metadata, problems = _text_metadata(header.pop(safetensors.METADATA, None))
    descriptions: dict[str, safetensors.Description] = {}
    tensors: dict[str, AnyTensor] = {}
    reasons: dict[str, str] = {}
    for key, entry in header.items():
        try:
            descriptions[key] = msgspec.convert(entry, safetensors.Description)
            tensors[key] = safetensors.described(file, base, key, descriptions[key])
        except FormatError as error:
            reasons[key] = str(error)
        except (msgspec.ValidationError, UnicodeError) as error:
            reasons[key] = f"its entry in the header is damaged: {error}"
    reach, owner = 0, ""
    for key in sorted(tensors, key=lambda key: descriptions[key].data_offsets):
        begin, end = descriptions[key].data_offsets
        if begin < end and base + end > file.size:
            reasons[key] = _CUT_OFF
        elif begin < min(reach, end):
            reasons[key] = reasons[owner] = "the header gives its bytes to two tensors"
        reach, owner = max((reach, owner), (end, key))
    for key, reason in reasons.items():
        tensors[key] = dense(Remnant(1, inline(b""), reason), "uint8", (1,))
    entries = [leaf(key, tensors[key]) for key in header]
    root = build(new_dict(), [*entries, safetensors.metadata_entry(metadata)])
    problems += repeats.problems(repeated)
    return Checkpoint(root, "safetensors", candidate.path, (file,), None, problems)


def takes(path: str) -> bool:
    candidate = candidate_at(path)
    is_torch = signatures.zip_archive(candidate) and b"/data" in candidate.head
    return is_torch or signatures.safetensors(candidate) or signatures.torch_legacy(candidate)


def read(path: str) -> Checkpoint:
    candidate = candidate_at(path)
    try:
        if signatures.zip_archive(candidate):
            return _torch(candidate)
        if signatures.safetensors(candidate):
            return _safetensors(candidate)
        return torch_legacy.read(candidate, lambda left, nbytes: Remnant(nbytes, left, _CUT_OFF))
    except FormatError as error:
        raise FormatError(
            f"{path}: nothing can be rescued without the tensors' names and shapes: {error}"
        ) from None
