"""Flax's msgpack: nested maps, with each array as an extension of [shape, dtype, bytes].

The msgpack package would copy every array into memory, so it only packs the small values.
"""

import struct
from dataclasses import dataclass, field
from math import prod
from typing import Any

import msgpack

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.limits import MAX_DEPTH, MAX_NODES, MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import Data, join, verify
from graftd_daemon.core.tensor.elements import readable, stream_tensor
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Shape, Tensor, dense
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, nested, sequence
from graftd_daemon.core.tree.node import Located, Node, Slot
from graftd_daemon.core.values import (
    Blob,
    Container,
    NumpyScalar,
    Python2String,
    Scalar,
    Value,
    new_dict,
)
from graftd_daemon.formats import flat_table, repeats
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Format, Job, PlannedFile
from graftd_daemon.formats.cursor import Cursor
from graftd_daemon.formats.pickle import simplify
from graftd_daemon.formats.pickle.recipes import NUMPY_CODES
from graftd_daemon.models import state_dicts
from graftd_daemon.storage.output import Output, Portable
from graftd_protocol.errors import Error, FormatError
from graftd_protocol.paths import Path

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
_LARGEST_ARRAY = 1 << 30  # Flax splits anything larger
_UNCOUNTED_VALUES = 100_000  # a file with more is held against the limit before it is built
_ENCODING = "flax"
_DTYPES = {*NUMPY_CODES, *dtypes.FLOATS}
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + n: struct.Struct(">" + letter) for n, letter in enumerate("fdBHIQbhiq")}
# The kind of each value that has a length, and the width of that length.
_COUNTED = {
    first + n: (kind, width)
    for first, kind, widths in (
        (0xC4, "bytes", (1, 2, 4)),
        (0xC7, "extension", (1, 2, 4)),
        (0xD9, "str", (1, 2, 4)),
        (0xDC, "list", (2, 4)),
        (0xDE, "dict", (2, 4)),
    )
    for n, width in enumerate(widths)
}


class MsgpackExtension(Value, frozen=True, tag="MsgpackExtension"):
    """A msgpack extension that Flax does not define. It is written back as it was read."""

    code: int
    data: Data

    def type_label(self) -> str:
        return f"msgpack extension {self.code}"


def _head(cursor: Cursor) -> tuple[str, Any]:
    """The kind of the next value, and its length; or "plain" and the value itself."""
    code = cursor.take(1)[0]
    if code < 0x80 or code >= 0xE0:
        return "plain", code if code < 0x80 else code - 256
    if code < 0xC0:
        return ("str", code & 31) if code >= 0xA0 else ("list" if code & 16 else "dict", code & 15)
    if code in _CONSTANTS:
        return "plain", _CONSTANTS[code]
    if code in _NUMBERS:
        return "plain", _NUMBERS[code].unpack(cursor.take(_NUMBERS[code].size))[0]
    if 0xD4 <= code <= 0xD8:
        return "extension", 1 << (code - 0xD4)
    if code not in _COUNTED:
        raise ValueError
    kind, width = _COUNTED[code]
    return kind, int.from_bytes(cursor.take(width))


def _expect(cursor: Cursor, *kinds: str) -> Any:
    kind, found = _head(cursor)
    if kind not in kinds:
        raise ValueError
    return found


def _shape(sizes: list[Any]) -> Shape:
    if len(sizes) > MAX_RANK or not all(type(n) is int and 0 <= n < 2**63 for n in sizes):
        raise ValueError
    return tuple(sizes)


def _array(cursor: Cursor, is_scalar: bool) -> Value:
    _expect(cursor, "list")
    shape = _shape([_expect(cursor, "plain") for _ in range(_expect(cursor, "list"))])
    dtype = cursor.take(_expect(cursor, "str", "bytes")).decode()
    data = cursor.skip(_expect(cursor, "bytes", "str"))
    if dtype not in _DTYPES:
        return Encoded(fresh(), _ENCODING, dtype, shape, (dense(data, "uint8", (data.nbytes,)),))
    if data.nbytes != prod(shape) * dtypes.ITEM_SIZES[dtype]:
        raise ValueError
    if is_scalar and not shape and dtype in NUMPY_CODES:
        return NumpyScalar(dtype, data.read(), "numpy.core")
    return dense(data, dtype, shape)


def _extension(cursor: Cursor, length: int) -> Value:
    code = cursor.take(1)[0]
    cursor.need(length)
    end = cursor.position + length
    value: Value
    if code in (_ARRAY, _SCALAR):
        value = _array(cursor, code == _SCALAR)
    elif code == _COMPLEX:
        _expect(cursor, "list")
        value = Scalar(complex(_expect(cursor, "plain"), _expect(cursor, "plain")))
    else:
        value = MsgpackExtension(code, cursor.skip(length))
    if cursor.position != end:
        raise ValueError
    return value


def _unchunked(node: Node) -> Node:
    sizes, chunks = (
        [node.children[name].children[str(n)] for n in range(len(node.children[name].children))]
        for name in ("shape", "chunks")
    )
    shape = _shape([size.value.value if isinstance(size.value, Scalar) else None for size in sizes])
    tensors = [chunk.value for chunk in chunks if isinstance(chunk.value, Tensor | Encoded)]
    [dtype] = {tensor.dtype for tensor in tensors}
    if len(tensors) < len(chunks) or sum(tensor.count for tensor in tensors) != prod(shape):
        raise ValueError
    data = join([tensor.parts[0].storage.data for tensor in tensors])
    if dtype in _DTYPES:
        return Node(dense(data, dtype, shape))
    return Node(Encoded(fresh(), _ENCODING, dtype, shape, (dense(data, "uint8", (data.nbytes,)),)))


def _refuse_too_many_values(data: Data) -> None:
    """Count the values in a pass that keeps none of them."""
    cursor, total, seen = Cursor(data), 1, 0
    while seen < total:
        kind, found = _head(cursor)
        seen += 1
        if kind in ("list", "dict"):
            progress.current().advance()
            total += found if kind == "list" else 2 * found
        elif kind != "plain":
            cursor.skip(found + 1 if kind == "extension" else found)
        if total > MAX_NODES:
            raise FormatError(f"it has more than {MAX_NODES:,} values")


@dataclass
class _Tally:
    values: int = 0
    repeated: list[str] = field(default_factory=list)

    def add(self, count: int, data: Data) -> None:
        progress.current().advance()
        if self.values <= _UNCOUNTED_VALUES < self.values + count:
            _refuse_too_many_values(data)
        self.values += count


def _node(cursor: Cursor, depth: int, tally: _Tally) -> Node:
    kind, found = _head(cursor)
    if kind == "plain":
        return Node(Scalar(found))
    if kind == "extension":
        return Node(_extension(cursor, found))
    if kind in ("str", "bytes"):
        if found >= 1 << 20:
            return Node(Blob(cursor.skip(found), kind))
        return Node(Scalar(cursor.take(found).decode() if kind == "str" else cursor.take(found)))
    cursor.need(found)
    if depth > MAX_DEPTH:
        raise FormatError("it is nested too deeply")
    tally.add(found, cursor.data)
    if kind == "list":
        return sequence(
            Container("list", fresh()), [_node(cursor, depth + 1, tally) for _ in range(found)]
        )
    entries = []
    for _ in range(found):
        key, item = _node(cursor, depth + 1, tally), _node(cursor, depth + 1, tally)
        name = key.value.value if isinstance(key.value, Scalar) else None
        entries.append(nested(name, item) if type(name) is str else nested("", item, Slot(key=key)))
    node = build(new_dict(None), entries)
    if len(node.children) < len(entries):
        tally.repeated += repeats.among(entry[0] for entry in entries if entry[0])
    return _unchunked(node) if _CHUNKED in node.children else node


def read(candidate: Candidate) -> Checkpoint:
    cursor = Cursor(candidate.file.extent())
    tally = _Tally()
    try:
        root = _node(cursor, 0, tally)
    except (ValueError, KeyError, TypeError):
        raise FormatError(f"its msgpack is damaged before byte {cursor.position:,}") from None
    rest = cursor.data.nbytes - cursor.position
    problems = repeats.problems(tally.repeated)
    if rest:
        problems += (f"{rest:,} bytes follow the msgpack, so Flax will not load it",)
    return Checkpoint(root, "flax", candidate.path, (candidate.file,), None, problems)


def _counted(code: int, length: int) -> bytes:
    if length >> 32:
        raise Error("msgpack cannot hold a value of 4 GiB or more")
    return bytes([code]) + length.to_bytes(4)


def _array_head(code: int, dtype: str, shape: Shape, nbytes: int) -> bytes:
    inner = b"\x93" + msgpack.packb(shape) + msgpack.packb(dtype) + _counted(0xC6, nbytes)
    return bytes(_counted(0xC9, len(inner) + nbytes) + bytes([code]) + inner)


Piece = bytes | tuple[Data | AnyTensor, str]


class _Packer:
    def __init__(self, job: Job) -> None:
        self.job = job

    def pack(self, path: Path, node: Node) -> list[Piece] | None:
        """Pack a node. If the format cannot hold it, note the loss and return None."""
        value, label = node.value, ".".join(self.job.origin + path)
        if isinstance(value, Tensor) and value.dtype in _DTYPES:
            return [(value, label)]
        if isinstance(value, Encoded) and value.encoding == _ENCODING:
            return [(value, label)]
        if isinstance(value, Container) and value.is_directory:
            return self.container(path, node, value)
        if isinstance(value, NumpyScalar):
            return [_array_head(_SCALAR, value.dtype, (), len(value.raw)) + value.raw]
        if isinstance(value, Blob):
            head = _counted(0xDB if value.kind == "str" else 0xC6, value.data.nbytes)
            return [head, (value.data, label)]
        if isinstance(value, MsgpackExtension):
            return [_counted(0xC9, value.data.nbytes) + bytes([value.code]), (value.data, label)]
        if isinstance(value, Scalar | Python2String) and (raw := _plain(keys.to_python(node))):
            return [raw]
        self.job.lose(path, value or "directory")
        return None

    def container(self, path: Path, node: Node, container: Container) -> list[Piece]:
        progress.current().advance()
        if container.type_name not in ("", "collections.OrderedDict") or container.kind == "tuple":
            progress.notice("this format does not keep container classes")
        if not container.is_sequence:
            return self.map(path, node, container.separator or ".")
        pieces: list[Piece] = []
        items = self.shown(path, tree.entries(node))
        for relative, child in items:
            pieces += self.pack(path + relative, child) or [b"\xc0"]
        return [msgpack.Packer().pack_array_header(len(items)), *pieces]

    def shown(self, path: Path, entries: list[Located]) -> list[Located]:
        """The entries that are not hidden. Tensors in the others are reported."""
        for relative, child in entries:
            if child.slot.hidden:
                for at, _ in tree.tensors(child, path + relative, hidden=True):
                    self.job.lose(at, "tensor in a hidden attribute")
        return [entry for entry in entries if not entry[1].slot.hidden]

    def map(self, path: Path, node: Node, separator: str) -> list[Piece]:
        """Pack a dict, nesting its dotted keys, since Flax looks for a dict at each level."""
        items: dict[bytes, list[Piece]] = {}
        nested_names = set()
        for relative, child in self.shown(path, tree.entries(node)):
            name = relative[0]
            if node.children[name].value is not None:
                key = self.key(relative, child, node, separator)
                item = self.pack(path + relative, child)
            elif name in nested_names:
                continue
            else:
                nested_names.add(name)
                key, item = _text(name), self.map((*path, name), node.children[name], separator)
            if item is not None and items.setdefault(key, item) is not item:
                raise Error(
                    f"{self.job.spell(path + relative)} would have the key of another entry, "
                    "and Flax would keep only one; rename one of them"
                )
        pieces = (piece for key, item in items.items() for piece in (key, *item))
        return [msgpack.Packer().pack_map_header(len(items)), *pieces]

    def key(self, relative: Path, child: Node, node: Node, separator: str) -> bytes:
        """Pack a key as text, which Flax needs, unless it came from a Flax file as a number."""
        own = self.job.source.format == "flax" and child.slot.key is not None
        kept = _plain(keys.key_of(relative, child, node)) if own else b""
        if len(relative) == 1 and child.slot.key and isinstance(child.slot.key.value, Scalar):
            return kept or _text(str(child.slot.key.value.value))
        return kept or _text(keys.key_text(relative, child, separator))


def _text(name: str) -> bytes:
    return _plain(name) or _plain(ascii(name))


def _plain(value: object) -> bytes:
    """Pack a small value, or return no bytes if msgpack cannot hold it."""
    if isinstance(value, complex):
        value = msgpack.ExtType(_COMPLEX, msgpack.packb((value.real, value.imag)))
    try:
        return b"" if type(value) is tuple else bytes(msgpack.packb(value))
    except (OverflowError, UnicodeError, TypeError):
        return b""


def _write_tensor(output: Output, tensor: AnyTensor, label: str) -> None:
    stored = tensor.parts[0]
    if tensor.nbytes <= _LARGEST_ARRAY:
        output.write(_array_head(_ARRAY, tensor.dtype, tensor.shape, tensor.nbytes))
        output.write_chunks(stream_tensor(stored, label, output.context, output.buffer))
        return
    verify(stored.storage.data, label, output.context)
    size, data = tensor.nbytes // tensor.count, readable(stored, output.context)
    starts = range(0, tensor.nbytes, _LARGEST_ARRAY // size * size)
    shape = {str(axis): length for axis, length in enumerate(tensor.shape)}
    output.write(b"\x83" + b"".join(map(_plain, (_CHUNKED, True, "shape", shape, "chunks"))))
    output.write(msgpack.Packer().pack_map_header(len(starts)))
    for number, start in enumerate(starts):
        nbytes = min(starts.step, tensor.nbytes - start)
        output.write(_plain(str(number)))
        output.write(_array_head(_ARRAY, tensor.dtype, (nbytes // size,), nbytes))
        output.copy(data.part(start, nbytes), label)


def plan(job: Job) -> PlannedFile:
    flat_table.notice_dropped_annotations(job.root)
    repeats.warn_of_loss(job)
    pieces = _Packer(job).pack((), job.root) or [b"\x80"]

    def write(output: Output) -> None:
        for piece in pieces:
            if isinstance(piece, bytes):
                output.write(piece)
            elif isinstance(piece[0], Data):
                output.copy(piece[0], piece[1])
            else:
                _write_tensor(output, piece[0], piece[1])

    return PlannedFile(sum(p[0].nbytes for p in pieces if isinstance(p, tuple)), Portable(write))


def _convert(job: Job, target: Format) -> Node:
    """Flatten a model's weights for torch, since Flax only nests them and torch loads them flat."""
    if target.name in ("torch", "torch-legacy"):
        if state_dicts.has_only_tensors(job.root):
            return simplify.flat(job)
        if state_dicts.nested_dicts(job.root):
            progress.notice(
                "the keys stay nested; for load_state_dict, `export` the weights on their own"
            )
    return job.root


CODEC = Codec(read, plan, _convert)
