"""A gzip of one checkpoint or of a tar archive. Its tree is that of what it holds."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from zlib_ng import gzip_ng, zlib_ng

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import CHUNK_BYTES, Data, stream
from graftd_daemon.formats import registry
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, FileChange, Job, PlannedFile
from graftd_daemon.formats.containers import inner_files, members
from graftd_daemon.formats.containers.rows import GZIP, TAR
from graftd_daemon.formats.open import detect
from graftd_daemon.storage.output import Output
from graftd_protocol.errors import FormatError, TruncatedError, UnreadFormatError, UsageError

_LEVEL = 2  # weights barely compress, and higher levels only take longer


def _inner_name(path: str) -> str:
    return re.sub(r"(?i)\.gz\Z", "", re.sub(r"(?i)\.tgz\Z", ".tar", os.path.basename(path)))


def _chunks(whole: Data) -> Iterator[bytes]:
    packed, task, size = inner_files.Reader(whole), progress.current(), 0
    task.begin("unpacking", whole.nbytes)
    try:
        with gzip_ng.open(packed) as file:  # type: ignore[no-untyped-call]
            before = 0
            while chunk := file.read(CHUNK_BYTES):
                size += len(chunk)
                inner_files.check_expansion(packed.tell(), size)
                task.advance(packed.tell() - before)
                before = packed.tell()
                yield chunk
    except EOFError:
        raise TruncatedError("the file is truncated: its compressed stream has no end") from None
    except (gzip_ng.BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]
        raise FormatError(f"its compressed stream is damaged: {error}") from None


def read(candidate: Candidate) -> Checkpoint:
    path, chunks = (
        f"{candidate.path}/{_inner_name(candidate.path)}",
        _chunks(candidate.file.extent()),
    )
    first = next(chunks, b"")
    # The start shows a data set or a log for what it is, without waiting for the rest.
    start = inner_files.InnerCandidate(path, inner_files.expanded(path, [first]))
    if not any(known.claims(start) for known in registry.FORMATS if known is not GZIP):
        raise UnreadFormatError("cannot read a compressed file that holds no checkpoint")
    whole = inner_files.InnerCandidate(path, inner_files.expanded(path, chain([first], chunks)))
    known, sources = detect(whole), (candidate.file,)
    if known.writes_folders or known.is_indexed or (known.is_container and known is not TAR):
        raise UnreadFormatError(f"cannot read {known.title} that is compressed; unpack it first")
    inner = known.codec.read(whole)
    inside = {home: member._replace(sources=sources) for home, member in inner.members.items()}
    inner = inner._replace(sources=sources, members=inside)
    return Checkpoint(
        inner.root, GZIP.name, candidate.path, sources, None, inner.problems, members={(): inner}
    )


def plan(job: Job) -> PlannedFile:
    source = job.source.members.get((), job.source)
    beside = os.path.join(os.path.dirname(job.destination), _inner_name(job.destination))
    inner, own = replace(job, source=source, destination=beside), registry.named(source.format)
    target = own if job.is_in_place else registry.by_extension(inner, own)
    if target is GZIP or target.writes_folders or target.is_indexed:
        raise UsageError("gzip holds one file, so give a name such as model.pt.gz")
    content = inner_files.single_file(members.plan(job, inner, target))

    def write(output: Output) -> None:
        data = inner_files.written(content, job.destination, output)
        packer = zlib_ng.compressobj(_LEVEL, wbits=31)
        for chunk in stream(data, "it", output.context, output.buffer):
            output.write(packer.compress(chunk))
        output.write(packer.flush())

    return PlannedFile(2 * content.nbytes, write)


def compare_files(before: Checkpoint, after: Checkpoint) -> list[FileChange]:
    old, new = before.members[()], after.members[()]
    compare = registry.named(new.format).codec.compare_files
    return compare(old, new) if compare and old.format == new.format else []


CODEC = Codec(read, plan, compare_files=compare_files)
