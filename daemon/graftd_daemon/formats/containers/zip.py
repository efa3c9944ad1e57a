"""A zip archive around checkpoints, such as stable-baselines3 writes."""

import copy
import time
import zipfile
from typing import NamedTuple

from graftd_daemon.core.tensor.data import Data, stream
from graftd_daemon.formats import archive
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.containers import bundle, inner_files
from graftd_daemon.formats.containers.rows import ZIP
from graftd_daemon.storage.output import Output
from graftd_protocol.errors import FormatError, UnreadFormatError

_ENCRYPTED = 0x1


class _Sink(NamedTuple):
    """An output as `zipfile` takes one that cannot seek."""

    output: Output

    def write(self, chunk: bytes) -> int:
        self.output.write(chunk)
        return len(chunk)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def _directory(whole: Data) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(inner_files.Reader(whole))
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise FormatError(f"the zip directory is damaged: {error}") from None


def names_in(candidate: Candidate) -> list[str]:
    """The names in a zip file. A damaged one has none, and the reader of torch's says why."""
    try:
        return _directory(candidate.file.extent()).namelist()
    except FormatError:
        return []


def _data(whole: Data, info: zipfile.ZipInfo) -> Data:
    offset, packed = info.header_offset, info.compress_size
    is_known = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if info.flag_bits & _ENCRYPTED or not is_known:
        raise UnreadFormatError(
            f"{info.filename} is encrypted, or compressed other than by deflate; unpack it first"
        )
    if offset < 0 or offset + packed > whole.nbytes:
        raise FormatError(f"the zip directory is damaged: {info.filename} lies outside the file")
    if info.compress_type == zipfile.ZIP_STORED:
        return archive.Member(packed, whole, offset, info.CRC)
    return archive.Deflated(info.file_size, archive.Member(packed, whole, offset, 0), info.CRC)


def read(candidate: Candidate) -> Checkpoint:
    whole = candidate.file.extent()
    infos = _directory(whole).infolist()
    bundle.check_count(len(infos))
    inner_files.check_expansion(whole.nbytes, sum(info.file_size for info in infos))
    names = [bundle.plain_name(info.filename) for info in infos]
    listing = [(n, _data(whole, i)) for n, i in zip(names, infos, strict=True) if not i.is_dir()]
    return bundle.read(candidate, ZIP, listing)


def _add(packed: zipfile.ZipFile, info: zipfile.ZipInfo, data: Data, output: Output) -> None:
    if max(info.file_size, info.header_offset, data.nbytes) > zipfile.ZIP64_LIMIT:
        info.extra = b""  # it has the old sizes
    info.file_size = data.nbytes
    with packed.open(info, "w") as member:
        for chunk in stream(data, info.filename, output.context, output.buffer):
            member.write(chunk)


def plan(job: Job) -> PlannedFile:
    changes, whole = bundle.changes(job, ZIP), bundle.of(job.source).whole
    old = _directory(whole)
    last = {bundle.plain_name(info.filename): info for info in old.infolist()}

    def write(output: Output) -> None:
        with zipfile.ZipFile(_Sink(output), "w") as packed:
            packed.comment = old.comment
            for stored in old.infolist():
                name, info = bundle.plain_name(stored.filename), copy.copy(stored)
                if name not in changes:
                    _add(packed, info, _data(whole, stored), output)
                elif (new := changes[name]) and stored is last[name]:
                    info.date_time = time.localtime()[:6]
                    _add(packed, info, inner_files.written(new, job.destination, output), output)

    return PlannedFile(bundle.space_needed(job, changes), write)


CODEC = Codec(read, plan, bundle.convert, compare_files=bundle.compare_files)
