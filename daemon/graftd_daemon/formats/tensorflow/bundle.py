"""The V2 format: an index of names, and data files that hold nothing but the tensors' bytes."""

import os
from collections.abc import Iterable
from math import prod
from typing import Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tensor.data import Data, inline, stream, swapped
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.formats.api import Candidate, PlannedFile
from graftd_daemon.formats.tensorflow import messages, slices, tables, types
from graftd_daemon.formats.tensorflow.checksums import BundleBytes, Crc32c
from graftd_daemon.formats.tensorflow.slices import SliceBytes
from graftd_daemon.storage.output import Output, Portable
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import FormatError, TruncatedError, UnreadFormatError
from graftd_protocol.units import listed

Variables = dict[str, AnyTensor]


def text_of(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def _read_index(index: SourceFile) -> tuple[Any, dict[bytes, Any]]:
    if index.size > MAX_HEADER_BYTES:
        raise FormatError(f"{index.name} is over the limit of {MAX_HEADER_BYTES:,} bytes")
    # Whole and at once, since TensorFlow rewrites it in place.
    raw = {key: value for key, value, _ in tables.read(inline(index.extent().read()), index.name)}
    if b"" not in raw:
        raise FormatError(f"{index.name} has no header")
    header = messages.parse(messages.Header, raw.pop(b"").read(), index.name)
    if header.version.min_consumer > 1 or not 0 <= header.num_shards < 100_000:
        raise UnreadFormatError(
            f"{index.name} is in a version of the format that graftd does not know"
        )
    return header, {k: messages.parse(messages.Entry, v.read(), index.name) for k, v in raw.items()}


class _Shards:
    """The data files. Damage is collected, so that one message names every lost tensor."""

    def __init__(self, near: Candidate, prefix: str, header: Any) -> None:
        count = header.num_shards
        self._paths = [f"{prefix}.data-{number:05}-of-{count:05}" for number in range(count)]
        self._big_endian = bool(header.endianness)
        self._lost: dict[int, dict[str, int]] = {}
        shards = map(near.beside, self._paths)
        self.files = {number: shard.file for number, shard in enumerate(shards) if shard.exists}

    def data(self, name: str, entry: Any, dtype: str, shape: Shape) -> Data:
        size, file = types.item_size(dtype), self.files.get(entry.shard_id)
        if (
            min(entry.offset, entry.size) < 0
            or not 0 <= entry.shard_id < len(self._paths)
            or (entry.size != size * prod(shape) if size else entry.size < prod(shape))
        ):
            raise FormatError(f"the index gives {name} a size or place that is impossible")
        if file is None or entry.offset + entry.size > file.size:
            self._lost.setdefault(entry.shard_id, {})[name] = entry.offset + entry.size
            return inline(b"")
        extent = file.extent(entry.offset, entry.size)
        data = BundleBytes(entry.size, extent, entry.crc32c, dtype, prod(shape))
        if self._big_endian and dtype in dtypes.ITEM_SIZES:
            return swapped(data, dtypes.word_size(dtype))
        return data

    def is_lost(self, name: str) -> bool:
        return any(name in ends for ends in self._lost.values())

    def check(self) -> None:
        for number, ends in sorted(self._lost.items()):
            name, names = os.path.basename(self._paths[number]), listed(list(ends))
            if number not in self.files:
                raise FormatError(
                    f"{name} is missing, and it holds {names}; put it beside the index"
                )
            raise TruncatedError(
                f"{name} is truncated: it needs {max(ends.values()):,} bytes and has "
                f"{self.files[number].size:,}, which cuts off {names}"
            )


def read(near: Candidate, prefix: str) -> tuple[Variables, list[SourceFile]]:
    index = near.beside(prefix + ".index").file
    header, entries = _read_index(index)
    shards, variables = _Shards(near, prefix, header), Variables()
    for key, entry in entries.items():
        if key.startswith(b"\0"):  # a slice
            continue
        name, dtype, shape = text_of(key), types.dtype_of(entry.dtype), types.shape_of(entry.shape)
        if not entry.slices:
            variables[name] = types.tensor_over(
                shards.data(name, entry, dtype, shape), dtype, shape
            )
            continue
        pieces = []
        for extents in map(slices.extents_of, entry.slices):
            stored = entries.get(slices.key_of(key, extents))
            if stored is None:
                raise FormatError(f"the index lacks a slice of {name}")
            sizes = tuple(map(len, slices.bounds_of(extents, shape, name)))
            data = shards.data(name, stored, dtype, sizes)
            pieces.append(SliceBytes(data.nbytes, data, extents))
        if not shards.is_lost(name):
            variables[name] = slices.assemble(name, dtype, shape, pieces)
    shards.check()
    return variables, [index, *shards.files.values()]


def _entry(dtype: str, shape: Shape) -> Any:
    entry = messages.Entry(dtype=types.CODES[dtype])
    entry.shape.SetInParent()
    for size in shape:
        entry.shape.dim.add(size=size)
    return entry


def _append(output: Output, dtype: str, shape: Shape, chunks: Iterable[memoryview]) -> Any:
    entry, crc = _entry(dtype, shape), Crc32c(0, dtype, prod(shape))
    entry.offset = output.position
    for chunk in chunks:
        crc.update(chunk)
        output.write(chunk)
    entry.size, entry.crc32c = output.position - entry.offset, crc.value
    return entry


def plan(stem: str, variables: Variables) -> dict[str, PlannedFile]:
    """One data file, then the index. A variable keeps its slices unless its values changed."""
    index: dict[bytes, bytes] = {}

    def write_data(output: Output) -> dict[bytes, bytes]:
        entries = {b"": messages.Header(num_shards=1, version={"producer": 1})}
        for name, tensor in sorted(variables.items()):
            key, dtype, shape = name.encode("utf-8", "surrogateescape"), tensor.dtype, tensor.shape
            if not (pieces := slices.slices_of(tensor)):
                chunks = stream_tensor(tensor.parts[0], name, output.context, output.buffer)
                entries[key] = _append(output, dtype, shape, chunks)
                continue
            entries[key] = whole = _entry(dtype, shape)
            for piece in pieces:
                described = whole.slices.add()
                for start, length in piece.extents:
                    is_whole = length == slices.WHOLE_AXIS
                    described.extent.add(start=start, length=None if is_whole else length)
                sizes = tuple(map(len, slices.bounds_of(piece.extents, shape, name)))
                chunks = stream(piece, name, output.context, output.buffer)
                entries[slices.key_of(key, piece.extents)] = _append(output, dtype, sizes, chunks)
        return {key: entry.SerializeToString() for key, entry in entries.items()}

    def write_index(output: Output) -> None:
        output.write(tables.build(index.items()))

    nbytes = sum(tensor.nbytes for tensor in variables.values())
    return {
        f"{stem}.data-00000-of-00001": PlannedFile(nbytes, Portable(write_data, index.update)),
        f"{stem}.index": PlannedFile(0, write_index),
    }
