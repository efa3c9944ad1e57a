"""Read the pickle of a large index quickly, by taking its repeated records whole.

An index has three records for each chunk, and a large job has millions of chunks. Their bytes
repeat, so each distinct run of opcodes is evaluated once. A record is left to the ordinary machine
if it has another form, or if the rest of the pickle may refer to a part of it.
"""

import pickle as op
import re
from typing import Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import CHUNK_BYTES, Data, inline
from graftd_daemon.core.values import Symbol
from graftd_daemon.formats.pickle import vm
from graftd_daemon.formats.pickle.vm import Call, Pairs
from graftd_protocol.errors import FormatError

_LARGE_BYTES = 256 << 10
_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f])"
_NEW = _GET + rb"\)\x81\x94}\x94\("
_NUMBERS = rb"(?:h.|j....|K.|M..|J....|\x8a\x05.....|[N()tR\x85-\x87\x94])*+"
_CHUNK = re.compile(_NEW + _NUMBERS + b"ub", re.DOTALL)
# A `MetadataIndex` up to its name and from there on, then a `_StorageInfo` around its two numbers.
_ENTRY = re.compile(
    rb"(%s%s(?:%s|\x8c.[ -~]*\x94))(%s)ub(%s%s%s%s)(%s)(%s)(%s)ub"
    % (_NEW, _GET, _GET, _NUMBERS, _NEW, _GET, _GET, _GET, _INT, _GET, _INT),
    re.DOTALL,
)


class Place(NamedTuple):
    file: str
    start: int
    nbytes: int


class _Memo(dict[int, Any]):
    """A memo that also counts the entries that were skipped."""

    count = 0

    def __len__(self) -> int:
        return self.count

    def __setitem__(self, index: int, value: Any) -> None:
        self.count = max(self.count, index + 1)
        super().__setitem__(index, value)


class _Borrowed(_Memo):
    """The memo for a run of opcodes: it reads another, and only counts what is put in it."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo

    def __getitem__(self, index: int) -> Any:
        return self._memo[index]


def _fetched(data: Data) -> list[int]:
    """Every index that may be fetched from the memo, highest first, among a few that are not."""
    import numpy as np

    found = set(range(256))
    for start in range(0, data.nbytes, CHUNK_BYTES):
        progress.current().advance()
        raw = data.read(start, CHUNK_BYTES + 4) + bytes(4)
        after = np.ndarray(len(raw) - 4, "<u4", raw, 1, (1,))
        indices = after[np.frombuffer(raw, np.uint8)[:-4] == op.LONG_BINGET[0]]
        found.update(np.unique(indices[indices < data.nbytes]).tolist())
    return [1 << 62, *sorted(found, reverse=True)]


def _is_class(raw: Any, name: str) -> bool:
    return type(raw) is Call and type(raw.function) is Symbol and raw.function.name == name


def _integer(raw: bytes) -> int:
    return int.from_bytes(raw[2 if raw[0] == op.LONG1[0] else 1 :], "little")


class _Reader(vm.Machine):
    def __init__(self, data: Data) -> None:
        super().__init__(data, 0)
        self.memo = self._memo = _Memo()
        self._fetched = _fetched(data)
        # Each value comes with the number of entries that its opcodes add to the memo.
        self._chunks: dict[bytes, tuple[Any, int]] = {}
        self._names: dict[bytes, tuple[str, int]] = {}
        self._corners: dict[bytes, tuple[Any, int]] = {}
        self._files: dict[tuple[bytes, bytes], tuple[str, int]] = {}

    def held(self) -> int:
        return len(self.stack) + len(self.marks) + dict.__len__(self._memo)

    def rare(self, code: bytes, window: bytes, at: int) -> int:
        at = super().rare(code, window, at)
        if code != op.BUILD or not self.marks:
            return at
        while self._fetched[-1] < self._memo.count:
            self._fetched.pop()
        last, mark = self.stack[-1], self.marks[-1]
        try:
            if _is_class(last, "ChunkStorageMetadata"):
                return self._take_chunks(window, at)
            is_in_table = self.stack[mark - 2 : mark - 1] == ["storage_data"]
            if _is_class(last, "_StorageInfo") and is_in_table:
                return self._take_entries(window, at)
        except _OtherFormError as stop:
            return int(stop.args[0])
        return at

    def _evaluated(self, opcodes: bytes, at: int) -> tuple[Any, int]:
        machine = vm.Machine(inline(opcodes + op.STOP), 0)
        machine.memo = _Borrowed(self._memo)
        try:
            return machine.run().root, len(machine.memo)
        except (FormatError, LookupError, ValueError, TypeError):
            raise _OtherFormError(at) from None

    def _take_chunks(self, window: bytes, at: int) -> int:
        memo, known, limit = self._memo, self._chunks, self._fetched[-1]
        while (end := window.find(b"ub", at) + 2) > at:
            raw = window[at:end]
            if raw not in known:
                if not _CHUNK.fullmatch(raw):
                    break
                known[raw] = self._evaluated(raw, at)
            chunk, count = known[raw]
            if memo.count + count > limit:
                break
            self.stack.append(chunk)
            memo.count, at = memo.count + count, end
        return at

    def _name(self, raw: bytes, at: int) -> tuple[str, int]:
        record, count = self._evaluated(raw + b"ub", at)
        if not _is_class(record, "MetadataIndex"):
            raise _OtherFormError(at)
        key, name = record.state.items
        if key != "fqn" or type(name) is not str:
            raise _OtherFormError(at)
        return self._names.setdefault(raw, (name, count))

    def _corner(self, raw: bytes, at: int) -> tuple[Any, int]:
        fields, count = self._evaluated(b"}(" + raw + b"u", at)
        if type(fields) is not Pairs or fields.items[::2] not in (
            ["index", "offset"],
            ["offset", "index"],
        ):
            raise _OtherFormError(at)
        corner = fields.items[fields.items.index("offset") + 1]
        if not _is_class(corner, "Size"):
            raise _OtherFormError(at)
        return self._corners.setdefault(raw, (corner.args[0], count))

    def _file(self, raw: bytes, last_key: bytes, at: int) -> tuple[str, int]:
        record, count = self._evaluated(raw + b"N" + last_key + b"Nub", at)
        if not _is_class(record, "_StorageInfo"):
            raise _OtherFormError(at)
        keys, file = record.state.items[::2], record.state.items[1]
        if keys != ["relative_path", "offset", "length"] or type(file) is not str:
            raise _OtherFormError(at)
        return self._files.setdefault((raw, last_key), (file, count))

    def _take_entries(self, window: bytes, at: int) -> int:
        """Take entries of `storage_data`, each as a name and corner, and then a `Place`."""
        memo, limit, stack = self._memo, self._fetched[-1], self.stack
        while found := _ENTRY.match(window, at):
            head, rest, info, start, last_key, length = found.groups()
            name, first = self._names.get(head) or self._name(head, at)
            corner, second = self._corners.get(rest) or self._corner(rest, at)
            file, third = self._files.get((info, last_key)) or self._file(info, last_key, at)
            if (count := memo.count + first + second + third) > limit:
                break
            stack += (name, corner), Place(file, _integer(start), _integer(length))
            memo.count, at = count, found.end()
        return at


class _OtherFormError(Exception):
    """The record at a position, which is the argument, is for the ordinary machine."""


def load(data: Data) -> Any:
    """The index's root. Some entries of its `storage_data` may be `Place`s already."""
    is_large = data.nbytes > _LARGE_BYTES and data.read(0, 2) in (b"\x80\4", b"\x80\5")
    return vm.finish(_Reader(data) if is_large else vm.Machine(data, 0)).root
