"""Flax's msgpack: nested maps, with each array as an extension of [shape, dtype, bytes].

The msgpack package would copy every array into memory, so it only packs the small values.
"""

import struct
from math import prod
from typing import Any

import msgpack

from graftd_daemon.core import dtypes, keys, task, tree
from graftd_daemon.core.building import build, nested, sequence
from graftd_daemon.core.contents import readable, stream_tensor
from graftd_daemon.core.data import Data, join, verify
from graftd_daemon.core.limits import MAX_DEPTH, MAX_NODES, MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensors import AnyTensor, Encoded, Shape, Tensor, dense
from graftd_daemon.core.tree import Node, Slot
from graftd_daemon.core.values import (
    Blob,
    Container,
    NumpyScalar,
    Python2String,
    Scalar,
    Value,
    new_dict,
)
from graftd_daemon.formats import flattening
from graftd_daemon.formats.checkpoint import Candidate, Checkpoint
from graftd_daemon.formats.cursor import Cursor
from graftd_daemon.formats.pickles.recipes import NUMPY_CODES
from graftd_daemon.formats.planning import Job, PlannedFile
from graftd_daemon.storage.output import Output
from graftd_protocol.errors import Error, FormatError
from graftd_protocol.paths import Path

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
_LARGEST_ARRAY = 1 << 30  # Flax splits anything larger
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


class MsgpackExtension(Value, frozen=True):
    """One that Flax does not define. It is written back as it was read."""

    code: int
    data: Data

    def type_label(self) -> str:
        return f"msgpack extension {self.code}"


def _head(cursor: Cursor) -> tuple[str, Any]:
    """The kind of the next value, and its length; or "plain" and the value itself."""
    code = cursor.take(1)[0]
    if code < 0x80 or code >= 0xE0:
        return "plain", code - 256 * (code >= 0xE0)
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


def _node(cursor: Cursor, depth: int) -> Node:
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
    if depth > MAX_DEPTH or found > MAX_NODES:
        raise FormatError("it is nested too deeply, or has too many values")
    if kind == "list":
        return sequence(
            Container("list", fresh()), [_node(cursor, depth + 1) for _ in range(found)]
        )
    entries = []
    for _ in range(found):
        key, item = _node(cursor, depth + 1), _node(cursor, depth + 1)
        name = key.value.value if isinstance(key.value, Scalar) else None
        entries.append(nested(name, item) if type(name) is str else nested("", item, Slot(key=key)))
    node = build(new_dict(None), entries)
    return _unchunked(node) if _CHUNKED in node.children else node


def read(candidate: Candidate) -> Checkpoint:
    cursor = Cursor(candidate.file.extent())
    try:
        root = _node(cursor, 0)
    except (ValueError, KeyError, TypeError):
        raise FormatError(f"its msgpack is damaged before byte {cursor.position:,}") from None
    rest = cursor.data.nbytes - cursor.position
    problems = (f"{rest:,} bytes follow the msgpack, so Flax will not load it",) * (rest > 0)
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
        """None for a value that the format cannot hold, which is reported."""
        value, label = node.value, ".".join(self.job.origin + path)
        if isinstance(value, Tensor | Encoded):
            if (
                value.encoding == _ENCODING
                if isinstance(value, Encoded)
                else value.dtype in _DTYPES
            ):
                return [(value, label)]
            what = f"{value.encoding if isinstance(value, Encoded) else value.dtype} tensor"
        elif isinstance(value, Container) and value.is_directory:
            return self.container(path, node, value)
        elif isinstance(value, NumpyScalar):
            return [_array_head(_SCALAR, value.dtype, (), len(value.raw)) + value.raw]
        elif isinstance(value, Blob):
            head = _counted(0xDB if value.kind == "str" else 0xC6, value.data.nbytes)
            return [head, (value.data, label)]
        elif isinstance(value, MsgpackExtension):
            return [_counted(0xC9, value.data.nbytes) + bytes([value.code]), (value.data, label)]
        elif isinstance(value, Scalar | Python2String) and (raw := _plain(keys.to_python(node))):
            return [raw]
        else:
            what = value.type_label() if value else "directory"
        self.job.lose(path, what)
        return None

    def container(self, path: Path, node: Node, container: Container) -> list[Piece]:
        task.current().advance()
        if container.type_name not in ("", "collections.OrderedDict") or container.kind == "tuple":
            task.notice("this format does not keep container classes")
        pieces: list[Piece] = []
        count = 0
        for relative, child in tree.entries(node):
            if child.slot.hidden:
                for at, _ in tree.tensors(child, path + relative, hidden=True):
                    self.job.lose(at, "tensor in a hidden attribute")
                continue
            item = self.pack(path + relative, child)
            if container.is_sequence:
                pieces += item or [b"\xc0"]
            elif item is None:
                continue
            else:
                name = keys.key_text(relative, child, container.separator or ".")
                key = _plain(keys.key_of(relative, child, node)) or _plain(name)
                pieces += [key or _plain(ascii(name)), *item]
            count += 1
        packer = msgpack.Packer()
        head = packer.pack_array_header if container.is_sequence else packer.pack_map_header
        return [head(count), *pieces]


def _plain(value: object) -> bytes:
    """Empty if msgpack has no such value."""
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
        output.write_chunks(stream_tensor(stored, label, output.buffer))
        return
    verify(stored.storage.data, label)
    size, data = tensor.nbytes // tensor.count, readable(stored)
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
    flattening.notice_dropped_annotations(job.root)
    pieces = _Packer(job).pack((), job.root) or [b"\x80"]

    def write(output: Output) -> None:
        for piece in pieces:
            if isinstance(piece, bytes):
                output.write(piece)
            elif isinstance(piece[0], Data):
                output.copy(piece[0], piece[1])
            else:
                _write_tensor(output, piece[0], piece[1])

    return PlannedFile(sum(p[0].nbytes for p in pieces if isinstance(p, tuple)), write)
