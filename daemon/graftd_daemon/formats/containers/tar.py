"""A tar archive around checkpoints, such as a `.nemo` file."""

import copy
import tarfile
import time
from typing import IO, NamedTuple, cast

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.containers import bundle, inner_files
from graftd_daemon.formats.containers.rows import TAR, is_member_name
from graftd_daemon.storage.output import Output
from graftd_protocol.errors import FormatError, TruncatedError, UnreadFormatError


class _Entry(NamedTuple):
    name: str
    info: tarfile.TarInfo
    blocks: Data  # its headers and its padded bytes


def _entries(whole: Data) -> list[_Entry]:
    """List an archive. `tarfile` stops quietly at a damaged header, so the end is checked here."""
    entries, start = list[_Entry](), 0
    try:
        with tarfile.open(fileobj=cast(IO[bytes], inner_files.Reader(whole)), mode="r:") as packed:
            while info := packed.next():
                progress.current().advance()
                bundle.check_count(len(entries) + 1)
                if packed.offset > whole.nbytes:
                    raise TruncatedError(f"the archive is truncated: it ends inside {info.name}")
                if info.size < 0 or packed.offset <= start:
                    raise FormatError(f"the tar header of {info.name} is damaged")
                blocks, start = whole.part(start, packed.offset - start), packed.offset
                entries.append(_Entry(bundle.plain_name(info.name), info, blocks))
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise FormatError(f"the tar archive is damaged at byte {start:,}: {error}") from None
    if whole.read(start, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise FormatError(f"the tar archive is truncated or damaged at byte {start:,}")
    return entries


def read(candidate: Candidate) -> Checkpoint:
    whole, listing = candidate.file.extent(), list[tuple[str, Data]]()
    for name, info, _ in _entries(whole):
        if info.isreg() and not info.issparse():
            listing.append((name, whole.part(info.offset_data, info.size)))
        elif is_member_name(name) and not info.isdir():
            if any(name == earlier for earlier, _ in listing):
                raise UnreadFormatError(f"{name} is a file and then a link; unpack it first")
            progress.notice(f"{name} is a link or a sparse file, so it is kept and not shown")
    return bundle.read(candidate, TAR, listing)


def _add(info: tarfile.TarInfo, data: Data, output: Output) -> None:
    info = copy.copy(info)
    info.size, info.mtime = data.nbytes, int(time.time())
    info.pax_headers = {k: v for k, v in info.pax_headers.items() if k not in ("size", "mtime")}
    output.write(info.tobuf())
    output.copy(data, info.name)
    output.write(bytes(-data.nbytes % tarfile.BLOCKSIZE))


def plan(job: Job) -> PlannedFile:
    changes, entries = bundle.changes(job, TAR), _entries(bundle.of(job.source).whole)
    last = {entry.name: entry for entry in entries}
    for name, info, _ in entries:
        if info.islnk() and info.linkname.removeprefix("./") in changes:
            progress.warn(f"{name} is a link to {info.linkname}, so it changes or goes with that")

    def write(output: Output) -> None:
        for entry in entries:
            if entry.name not in changes:
                output.copy(entry.blocks, entry.name)
            elif (new := changes[entry.name]) and entry is last[entry.name]:
                _add(entry.info, inner_files.written(new, job.destination, output), output)
        output.write(bytes(2 * tarfile.BLOCKSIZE))
        output.write(bytes(-output.position % tarfile.RECORDSIZE))

    return PlannedFile(bundle.space_needed(job, changes), write)


CODEC = Codec(read, plan, bundle.convert, compare_files=bundle.compare_files)
