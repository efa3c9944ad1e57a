"""Where data comes from: the files behind it, and the checksums that cover it."""

from collections.abc import Hashable, Iterator
from typing import Any

from msgspec.structs import astuple

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.storage.sources import SourceFile

_LONGEST_LITERAL = 1024


class UntraceableError(Exception):
    """The data holds its bytes itself, or gets them from something that is not a file."""


def recipe(value: Any, files: list[SourceFile]) -> Hashable:
    """How the bytes are made from `files`, which this fills. It refers to no file and no tree."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, SourceFile):
        if value not in files:
            files.append(value)
        return files.index(value)
    if isinstance(value, Stored):
        return (type(value), *(recipe(field, files) for field in astuple(value)))
    if isinstance(value, tuple):
        return tuple([recipe(item, files) for item in value])
    if isinstance(value, list):  # a record's own cache
        return None
    if isinstance(value, bytes) and len(value) <= _LONGEST_LITERAL:
        return value
    raise UntraceableError


def checksummed(value: Any) -> Iterator[Data]:
    """The outermost data with a stored checksum, at or beneath a record."""
    if isinstance(value, Data) and value.checksum():
        yield value
    elif isinstance(value, Stored | tuple):
        for field in value if isinstance(value, tuple) else astuple(value):
            yield from checksummed(field)
