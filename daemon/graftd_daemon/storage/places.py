"""What is at a path that a save may write: on disk, or in a bucket.

Each answer about a bucket costs a request, so ask about many paths at once.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import Error, UsageError


@contextmanager
def remote_extra() -> Iterator[None]:
    """Say what to install if a library for URLs is missing."""
    try:
        yield
    except ImportError as error:
        raise Error(
            f"a URL needs the remote extra, and {error.name or 'part of it'} is missing: "
            'run `pip install ".[remote]"` in your clone of graftd'
        ) from None


def in_bucket(folder: str, is_deep: bool = False) -> list[str]:
    """List a folder of a bucket, with a / after each folder's name, or its files at any depth."""
    with remote_extra():
        from graftd_daemon.storage.remote import buckets, waits

        bucket = buckets.bucket_of(folder)
        return waits.blocking(folder, bucket.advice, lambda: bucket.files(folder, is_deep))


def _is_whole_bucket(url: str) -> bool:
    return url.count("/") == 2


def is_plain(url: str) -> bool:
    """Whether a key in a bucket would mean the same as a path."""
    return url.isprintable() and {"", ".", ".."}.isdisjoint(url.split("/")[3:])


def require_plain(path: str) -> None:
    if urls.is_bucket(path) and not is_plain(path):
        raise UsageError(f"cannot write {path!r}: a part of it is empty, dots or unprintable")


def names(folder: str) -> list[str]:
    """List a folder. One that is not there is empty."""
    if urls.is_bucket(folder):
        return [name.rstrip("/") for name in in_bucket(folder)]
    return os.listdir(folder) if os.path.isdir(folder) else []


def existing(paths: Iterable[str]) -> list[str]:
    """Those of the paths that are taken: in a bucket by an object, and on disk by anything."""
    paths = list(paths)
    folders = {os.path.dirname(path) for path in paths if urls.is_bucket(path)}
    objects = {f"{folder}/{name}" for folder in folders for name in in_bucket(folder)}
    return [path for path in paths if path in objects or os.path.lexists(path)]


def is_folder(path: str) -> bool:
    if urls.is_bucket(path):
        return bool(in_bucket(path)) or _is_whole_bucket(path)
    return os.path.isdir(path)


def is_file(path: str) -> bool:
    if urls.is_bucket(path):
        return not _is_whole_bucket(path) and bool(existing([path]))
    return os.path.isfile(path)


def open_file(path: str) -> SourceFile:
    if urls.is_bucket(path):
        from graftd_daemon.storage.remote import buckets, files

        return files.RemoteFile(buckets.bucket_of(path), path)
    return SourceFile(path)


def settle_saves(url: str) -> bool:
    """Wait for, or undo, commits in and around a URL of a bucket. True if there was one."""
    with remote_extra():
        from graftd_daemon.storage.remote import commit

        return commit.settle_saves(url)
