"""From what a user points at to an open checkpoint."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import remote, signatures, unread
from graftd_daemon.formats.api import Candidate, Checkpoint, Format
from graftd_daemon.formats.registry import FORMATS, named
from graftd_daemon.storage import commit, places
from graftd_daemon.storage.remote import addresses
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import (
    DiskError,
    Error,
    FormatError,
    NotFoundError,
    SourceChangedError,
    UnreadFormatError,
    UsageError,
    from_os_error,
)

_SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)\Z")
_CACHE_BLOB = re.compile(r"/blobs/(?:[0-9a-f]{2}/)*[0-9a-f]{40,64}\Z")


def canonical(path: str) -> str:
    """One spelling for each checkpoint. It is also where a save writes.

    Symbolic links are followed, except into the blobs that a Hugging Face cache shares.
    """
    if urls.is_url(path):
        return addresses.name_of(path)
    if "\0" in path or not os.path.isabs(path := os.path.expanduser(path)):
        raise UsageError(f"{path!r} is not an absolute path, and the daemon has no current folder")
    while True:
        folder, name = os.path.split(path.rstrip("/") or "/")
        path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
        for known in FORMATS:
            if known.locate and (located := known.locate(path)):
                return located
        real = os.path.realpath(path)
        if real == path or os.path.islink(real):  # the second is a loop of links
            return path
        target = os.path.join(os.path.dirname(path), os.readlink(path))
        if _CACHE_BLOB.search(os.path.normpath(target)):
            return path
        path = target


def candidate_at(path: str) -> Candidate:
    """What is at a canonical path, on disk or on a server."""
    return remote.candidate_at(path) if urls.is_url(path) else Candidate(path)


def folder_of(path: str) -> str:
    """The folder in which a checkpoint's files are committed."""
    return path if os.path.isdir(path) else os.path.dirname(path)


def detect(candidate: Candidate) -> Format:
    for known in FORMATS:
        if known.claims(candidate):
            return known
    if not candidate.is_folder and not candidate.exists:
        raise NotFoundError(f"{candidate.path}: no such file or folder")
    if not candidate.is_folder:
        _ = candidate.file  # says so, if it is a pipe or a device
    raise signatures.refusal(candidate)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A header makes millions of objects and no garbage; collecting would double the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _open_in_bucket(url: str) -> Checkpoint:
    """Read again if a save was under way, so that the files are all of one version."""
    for _ in range(5):
        try:
            checkpoint = read_candidate(candidate_at(url))
        except (FormatError, SourceChangedError):
            if not places.settle_saves(url):
                return read_candidate(candidate_at(url))  # it may have ended since
            continue
        if len(checkpoint.sources) > 1:
            checkpoint.recheck()
        if checkpoint.is_current:
            return checkpoint
    raise SourceChangedError(f"{url} keeps changing on the server; wait for its writer")


def open_checkpoint(path: str) -> Checkpoint:
    """Read the headers at a canonical path. Runs and imports nothing that they name."""
    if urls.is_bucket(path):
        return _open_in_bucket(path)
    if urls.is_url(path):
        return read_candidate(candidate_at(path))
    try:
        commit.finish_interrupted(folder_of(path))
    except DiskError as obstacle:
        try:  # the save that was cut short may be of another checkpoint in the folder
            return read_candidate(Candidate(path))
        except Error:
            raise obstacle from None
    checkpoint = read_candidate(Candidate(path))
    if len(checkpoint.sources) > 1 and not checkpoint.is_current:
        # Another daemon may have committed between two of the files.
        commit.finish_interrupted(folder_of(path))
        return read_candidate(Candidate(path))
    return checkpoint


def _advice(candidate: Candidate) -> str:
    """What would mend a local folder that does not open, if anything."""
    if type(candidate) is not Candidate or not (candidate.is_folder or signatures.hf(candidate)):
        return ""
    from graftd_daemon.formats.hf import shard_index

    return shard_index.advice(candidate.path)


def read_candidate(candidate: Candidate) -> Checkpoint:
    path = candidate.path
    try:
        job = progress.current()
        job.imports = set()
        with job.running(), _collector_paused():
            checkpoint = detect(candidate).codec.read(candidate)
        return checkpoint._replace(imports=frozenset(job.imports))
    except FormatError as error:
        if kind := unread.mistaken(candidate):
            raise UnreadFormatError(f"{path}: cannot read {kind}") from None
        if str(error).startswith(path):
            raise
        raise type(error)(f"{path}: {error}{_advice(candidate)}") from None
    except OSError as error:
        raise from_os_error(error, error.filename or path) from None


class Whole(NamedTuple):
    path: str  # what to open instead
    keys: list[str]  # those that its index expects in the part


def whole_of(checkpoint: Checkpoint) -> Whole | None:
    """The sharded model whose index lists this file."""
    if not named(checkpoint.format).can_be_shard or urls.is_url(checkpoint.path):
        return None
    return _indexed_whole(checkpoint.path)


def whole_path(file: str) -> str:
    """The canonical path of all that a file is a part of. The file itself need not open."""
    path = canonical(file)
    for known in FORMATS:
        if known.whole and (whole := known.whole(path)):
            return whole
    if urls.is_url(path) or not os.path.isfile(path):
        if _SHARD.search(path):
            return canonical(os.path.dirname(path))
        return path
    if indexed := _indexed_whole(path):
        return indexed.path
    if _SHARD.search(path):
        raise FormatError(f"{path} is a shard, but no index beside it lists it")
    progress.notice(f"{os.path.basename(path)} is not named as one of a set, so it opens alone")
    return path


def _indexed_whole(file: str) -> Whole | None:
    folder, name = os.path.split(file)
    try:
        indexes = sorted(n for n in os.listdir(folder) if ".index." in n and n.endswith(".json"))
    except OSError:
        return None
    for index in indexes:
        from graftd_daemon.formats.hf.reader import read_index

        path = os.path.join(folder, index)
        try:
            listing = read_index(SourceFile(path))[1]
        except Error:
            continue
        if name in listing:
            return Whole(canonical(path), listing[name])
    return None


def read_pickled(data: Data) -> Node:
    """Read the bytes that `torch.save` or `pickle.dump` wrote, as inertly as any file."""
    from graftd_daemon.formats import archive
    from graftd_daemon.formats.pickle import plain
    from graftd_daemon.formats.torch import zip as torch_zip

    if data.read(0, 2) == b"PK":
        return torch_zip.read_pickle(torch_zip.records_of(archive.read_members(data))[1])[0]
    return plain.read_tree(data)[0]
