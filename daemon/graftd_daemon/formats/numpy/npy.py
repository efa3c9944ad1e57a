"""`.npy`: a header that is a Python literal, then the elements, or a pickle if they are objects."""

import ast
import dataclasses
import pickle as op
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.limits import MAX_HEADER_BYTES, MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, inline, stream, swapped, verify
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.geometry import box_of
from graftd_daemon.core.tensor.tensor import (
    AnyTensor,
    Encoded,
    Shape,
    Tensor,
    Traits,
    contiguous_strides,
    dense,
)
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_daemon.core.values import Container, Symbol
from graftd_daemon.formats import archive
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.cursor import Cursor
from graftd_daemon.formats.pickle import plain as plain_pickle
from graftd_daemon.formats.pickle.emit import Emitter
from graftd_daemon.formats.pickle.recipes import NUMPY_CODES, NUMPY_DTYPES
from graftd_daemon.storage.sources import Crc32
from graftd_protocol.errors import FormatError, LossyError, UnreadFormatError
from graftd_protocol.paths import Path

MAGIC = b"\x93NUMPY"
_ENCODING = "numpy"
_LONGEST_HEADER = 1 << 18
_BIG_ENDIAN = Traits(big_endian=True)


class Pickled(NamedTuple):
    """How an array of objects was stored. The tree has its one item, or a flat list of them."""

    shape: Shape = ()
    protocol: int = 4
    has_torch: bool = False


class Stream(NamedTuple):
    nbytes: int
    chunks: Iterator[bytes | memoryview]  # reads nothing until it is iterated


class AfterHeader(Data, frozen=True, tag="AfterHeader"):
    """The elements in a zip member, whose CRC also covers the header."""

    member: Data
    header: bytes

    def inputs(self) -> Sequence[Data]:
        return (self.member,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        self.member.read_into(len(self.header) + offset, out, context)

    def checksum(self) -> Checksum | None:
        checksum = self.member.checksum()
        if isinstance(checksum, Crc32):
            checksum.update(memoryview(self.header))
        return checksum


def _read_header(data: Data) -> tuple[bytes, Any, bool, Shape]:
    cursor = Cursor(data.part(0, min(data.nbytes, 12)))
    start = cursor.take(8)
    if not start.startswith(MAGIC) or not 1 <= start[6] <= 3:
        raise FormatError("it is not a .npy file of version 1, 2 or 3")
    length = int.from_bytes(cursor.take(2 if start[6] == 1 else 4), "little")
    if length > _LONGEST_HEADER:
        raise FormatError(f"its header has {length:,} bytes, over the limit of {_LONGEST_HEADER:,}")
    Cursor(data).need(cursor.position + length)
    header = data.read(0, cursor.position + length)
    try:
        text = header[cursor.position :].decode("utf-8" if start[6] == 3 else "latin-1")
        before, found, after = text.rpartition("'shape'")
        fields = ast.literal_eval(before + found + after.replace("L", ""))  # Python 2 wrote 3L
        descr, fortran, shape = fields["descr"], fields["fortran_order"], fields["shape"]
        is_shape = type(shape) is tuple and all(type(n) is int and 0 <= n < 2**63 for n in shape)
        if is_shape and len(shape) <= MAX_RANK and type(fortran) is bool:
            return header, descr, fortran, shape
    except (ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
        pass
    raise FormatError("its .npy header is damaged")


def _other_type(descr: Any) -> tuple[str, int]:
    """The name and size of an element that is not a number."""
    from numpy.lib.format import descr_to_dtype

    try:
        dtype = descr_to_dtype(descr)
    except (TypeError, ValueError, IndexError, SyntaxError):
        raise FormatError(f"its header gives the dtype {descr!r}, which NumPy lacks") from None
    if dtype.hasobject:
        raise UnreadFormatError("graftd does not read structured arrays that hold Python objects")
    name = "compound" if dtype.names else "string" if dtype.kind in "SU" else dtype.name
    return name, dtype.itemsize


def _read_objects(data: Data, start: int, shape: Shape) -> tuple[Node, Pickled]:
    if data.nbytes <= MAX_HEADER_BYTES:
        verify(data, "its pickle", ReadContext())
    if isinstance(data, archive.Deflated):  # the reader steps back, which deflate cannot
        if data.nbytes > MAX_HEADER_BYTES:
            raise FormatError(f"its pickle expands to more than {MAX_HEADER_BYTES:,} bytes")
        data = inline(data.read())
    array, pickle = plain_pickle.read_tree(data, start)
    node = tree.find(array, ("__state__", "4") if shape else ("__state__", "4", "0"))
    if node is None:
        raise FormatError("its pickle is not of an array of objects")
    has_torch = any(
        tensor.traits.family != "numpy" for _, tensor in tree.tensors(node, hidden=True)
    )
    return Node(node.value, node.children), Pickled(shape, pickle.protocol, has_torch)


def read_array(data: Data) -> tuple[Node, Pickled | None]:
    """Read an array. Numbers become plain tensors, so a copy into a torch file is torch's."""
    header, descr, fortran, shape = _read_header(data)
    if descr in ("|O", "|O8", "|O4"):
        return _read_objects(data, len(header), shape)
    dtype = NUMPY_DTYPES.get(descr[1:]) if isinstance(descr, str) else None
    name, size = (dtype, dtypes.ITEM_SIZES[dtype]) if dtype else _other_type(descr)
    nbytes = prod(shape) * size
    Cursor(data).need(len(header) + nbytes)
    is_checked = len(header) + nbytes == data.nbytes and data.checksum()
    body = AfterHeader(nbytes, data, header) if is_checked else data.part(len(header), nbytes)
    if dtype is None:
        parts = (dense(body, "uint8", (nbytes,)),)
        return Node(Encoded(fresh(), _ENCODING, name, shape, parts, (repr(descr), fortran))), None
    if descr[0] == ">":
        tensor = dense(swapped(body, dtypes.word_size(dtype)), dtype, shape, traits=_BIG_ENDIAN)
    else:
        tensor = dense(body, dtype, shape)
    if fortran:
        tensor = replace(tensor, strides=contiguous_strides(shape[::-1])[::-1])
    return Node(tensor), None


def read(candidate: Candidate) -> Checkpoint:
    root, pickled = read_array(candidate.file.extent())
    return Checkpoint(root, "npy", candidate.path, (candidate.file,), pickled)


def _header(descr: str, fortran: bool, shape: Shape) -> bytes:
    text = f"{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}".encode()
    version = 3 if not text.isascii() else 1 if len(text) < 65_000 else 2
    width = 2 if version == 1 else 4
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    return MAGIC + bytes([version, 0]) + len(text).to_bytes(width, "little") + text


def holds(tensor: AnyTensor) -> bool:
    if isinstance(tensor, Tensor) and tensor.dtype in dtypes.FLOATS - NUMPY_CODES.keys():
        first = "`dequantize` any quantized weights, and " if tensor.dtype in dtypes.FLOAT8 else ""
        raise LossyError(
            f"NumPy has no {tensor.dtype}; {first}`export` with --dtype float32, which is exact"
        )
    return (
        tensor.encoding == _ENCODING if isinstance(tensor, Encoded) else tensor.dtype in NUMPY_CODES
    )


def tensor_stream(tensor: AnyTensor, label: str, context: ReadContext) -> Stream:
    stored, word = tensor.parts[0], 1
    if isinstance(tensor, Encoded):
        descr, fortran = str(tensor.settings[0]), bool(tensor.settings[1])
    else:
        reverse = replace(tensor, shape=tensor.shape[::-1], strides=tensor.strides[::-1])
        fortran = box_of(reverse).is_contiguous and not box_of(tensor).is_contiguous
        stored = reverse if fortran else tensor
        word = dtypes.word_size(tensor.dtype) if tensor.traits.big_endian else 1
        order = "|" if dtypes.ITEM_SIZES[tensor.dtype] == 1 else ">" if word > 1 else "<"
        descr = repr(order + NUMPY_CODES[tensor.dtype])
    header = _header(descr, fortran, tensor.shape)

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        data = swapped(readable(stored, context), word)
        if data is not stored.storage.data:
            verify(stored.storage.data, label, context)
        yield from stream(data, label, context)

    return Stream(len(header) + stored.nbytes, chunks())


def _as_array(tensor: AnyTensor, _: Path | None) -> AnyTensor:
    if isinstance(tensor, Tensor) and tensor.traits.family != "numpy" and holds(tensor):
        lazy = {"conjugate": tensor.traits.conjugate, "negative": tensor.traits.negative}
        return replace(tensor, traits=replace(Traits("numpy"), **lazy))
    return tensor


def object_stream(job: Job, pickled: Pickled) -> Stream:
    """The tree's pickle, inside that of an array of objects."""
    root, shape = job.root, pickled.shape
    if not (isinstance(root.value, Container) and root.value.type_label() == "list"):
        shape = ()
    elif shape and prod(shape) != len(root.children):
        shape = (len(root.children),)
    if not pickled.has_torch:
        job = dataclasses.replace(job, root=map_tensors(root, _as_array))
    inner, outer = plain_pickle.dump_tree(job, pickled.protocol), Emitter(2)
    reconstruct = Symbol("numpy.core.multiarray", "_reconstruct")
    outer.call(reconstruct, Symbol("numpy", "ndarray"), (0,), "b")
    outer.out += op.MARK
    outer.literal(1)
    outer.literal(shape)
    outer.call(Symbol("numpy", "dtype"), "O8", False, True)
    outer.literal((3, "|", None, None, None, -1, -1, 63))
    before, after = bytes(outer.out) + op.BUILD + op.NEWFALSE, op.TUPLE + op.BUILD
    if not shape:  # the one element still goes in a list
        before, after = before + op.EMPTY_LIST, op.APPEND + after
    header = _header("'|O'", False, shape)

    def chunks() -> Iterator[bytes | memoryview]:
        body = inner.chunks(job.context)
        yield header + next(body) + before
        left = inner.nbytes - 3  # all but its PROTO and STOP
        while left:
            left -= len(chunk := next(body))
            yield chunk
        yield after + b"".join(body)

    return Stream(len(header) + len(before) + inner.nbytes + len(after), chunks())


def plan(job: Job) -> PlannedFile:
    value, details = job.root.value, job.source.details
    if isinstance(value, Tensor | Encoded):
        if not holds(value):
            job.lose((), value)
            return PlannedFile(0, _refuse)
        made = tensor_stream(value, ".".join(job.origin) or "the array", job.context)
    elif isinstance(details, Pickled) and not job.origin:
        made = object_stream(job, details)
    else:
        progress.warn("this is not one array, so np.load needs allow_pickle=True; .npz does not")
        made = object_stream(job, Pickled())
    return PlannedFile(made.nbytes, lambda output: output.write_chunks(made.chunks))


def _refuse(_: object) -> None:
    raise LossyError("without that tensor there is nothing to write")


CODEC = Codec(read, plan)
