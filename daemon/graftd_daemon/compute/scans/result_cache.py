"""Results that last as long as the file that they were computed from is open and unchanged."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from msgspec.structs import astuple

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.data import Data, walk
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.storage.sources import SourceFile

_WORTH_KEEPING_BYTES = 1024  # below this, computing again is as quick as looking up
_MOST_RESULTS = 200_000  # for each file
_LONGEST_LITERAL = 1024

Answer = TypeVar("Answer")
Table = dict[Hashable, Any]

_tables: "weakref.WeakKeyDictionary[SourceFile, Table]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class _UntraceableError(Exception):
    """The data holds its bytes itself, or gets them from something that is not a file."""


def _recipe(top: Data, files: list[SourceFile]) -> Hashable:
    """Describe how data is made from `files`, which this fills. It holds no file or tree open."""
    numbers: dict[Data, int] = {}

    def plain(value: object) -> Hashable:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Data) and value in numbers:
            return Data, numbers[value]
        if isinstance(value, SourceFile):
            if value not in files:
                files.append(value)
            return files.index(value)
        if isinstance(value, Stored | tuple):
            fields = value if isinstance(value, tuple) else astuple(value)
            return (type(value), *map(plain, fields))
        if isinstance(value, list):  # a record's own cache
            return None
        if isinstance(value, bytes) and len(value) <= _LONGEST_LITERAL:
            return value
        raise _UntraceableError

    steps = []
    for data in walk(top):
        steps.append(plain(data))
        numbers[data] = len(numbers)
    return tuple(steps)


class Memory:
    """One request's view of the cache. It asks each file once whether it has changed."""

    def __init__(self) -> None:
        self._intact: dict[SourceFile, bool] = {}

    def _is_intact(self, file: SourceFile) -> bool:
        if file not in self._intact:
            self._intact[file] = file.is_intact
        return self._intact[file]

    def slot(self, *tensors: Tensor) -> tuple[Table, Hashable] | None:
        """The table and the key for a result of these views, if it can be kept."""
        if tensors[0].nbytes < _WORTH_KEEPING_BYTES:
            return None
        files: list[SourceFile] = []
        try:
            made = tuple(_recipe(tensor.storage.data, files) for tensor in tensors)
        except _UntraceableError:
            return None
        if not files or not all(map(self._is_intact, files)):
            return None
        with _lock:
            table = _tables.setdefault(files[0], {})
        if len(table) > _MOST_RESULTS:
            table.clear()
        views = tuple(
            (t.dtype, t.shape, t.strides, t.offset, t.traits.negative, t.traits.conjugate)
            for t in tensors
        )
        return table, (made, views, *map(weakref.ref, files[1:]))


def remembered(
    items: Sequence[tuple[Tensor, ...]],
    question: Hashable,
    compute: Callable[[list[int]], list[Answer]],
) -> list[Answer]:
    """An answer for each item. `compute` gets the numbers of those that are not known."""
    memory, found = Memory(), dict[object, Answer]()
    slots = [memory.slot(*item) for item in items]
    names: list[object] = [(id(slot[0]), slot[1]) if slot else n for n, slot in enumerate(slots)]
    missing: dict[object, int] = {}
    for number, (name, slot) in enumerate(zip(names, slots, strict=True)):
        if slot and (known := slot[0].get((question, slot[1]))):
            found[name] = known
        else:
            missing[name] = number
    for (name, number), answer in zip(missing.items(), compute([*missing.values()]), strict=True):
        found[name] = answer
        if slot := slots[number]:
            slot[0][question, slot[1]] = answer
    return [found[name] for name in names]
