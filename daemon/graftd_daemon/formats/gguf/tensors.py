"""The file as a whole. Quantized blocks are copied, and never decoded or encoded, by a save."""

import struct
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.limits import MAX_NODES, MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Shape, dense
from graftd_daemon.core.tree.build import build, leaf, nested
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Scalar, new_dict
from graftd_daemon.encodings import ggml
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Candidate, Checkpoint, Job, PlannedFile
from graftd_daemon.formats.cursor import Cursor
from graftd_daemon.formats.flat_table import Named
from graftd_daemon.formats.gguf import metadata
from graftd_daemon.formats.gguf.metadata import number
from graftd_daemon.formats.gguf.vocabulary import GgufRules
from graftd_daemon.models import gguf
from graftd_daemon.storage.output import Output, Portable
from graftd_daemon.storage.sources import truncated
from graftd_protocol.errors import Error, FormatError, UnreadFormatError
from graftd_protocol.units import listed

_DTYPES = {
    **{0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"},
    **{24: "int8", 25: "int16", 26: "int32", 27: "int64"},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_SPLIT_COUNT = "split.tensors.count"
_LONGEST_NAME, _MOST_AXES = 63, 4  # in llama.cpp


class Details(NamedTuple):
    types: metadata.Types
    names: frozenset[str]
    parts: tuple[Checkpoint, ...] = ()  # of a split model that is open as a whole


def _alignment(entries: dict[str, Node], error: type[Error]) -> int:
    stated = (
        metadata.integer(entries, "general.alignment") if "general.alignment" in entries else 32
    )
    if not stated or not 0 < stated <= 1 << 24 or stated & (stated - 1):
        raise error("general.alignment must be a power of two")
    return stated


def _tensor(file: Data, name: str, shape: Shape, code: int, start: int) -> AnyTensor:
    plain = _DTYPES.get(code)
    dtype, elements, size = (plain, 1, ITEM_SIZES[plain]) if plain else ggml.block_layout(code)
    if (shape[-1] if shape else 1) % elements or max(shape, default=0) >> 63:
        raise FormatError(f"its header is damaged: {name} cannot be {dtype} of shape {list(shape)}")
    nbytes = prod(shape) // elements * size
    if nbytes and start + nbytes > file.nbytes:
        raise truncated(start + nbytes, file.nbytes)
    data = file.part(start, nbytes)
    if plain:
        return dense(data, dtype, shape)
    return Encoded(
        fresh(),
        ggml.ENCODING,
        dtype,
        shape,
        (dense(data, "uint8", (nbytes,)),),
        (code,),
        decoder=ggml.GgmlBlocks(),
    )


def read(candidate: Candidate) -> Checkpoint:
    cursor = Cursor(candidate.file.extent())
    _, version, count, pairs = struct.unpack("<4sIQQ", cursor.take(24))
    if version not in (2, 3):
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise UnreadFormatError(
            f"this GGUF file is {kind}; graftd reads little-endian versions 2 and 3"
        )
    cursor.need(24 * count + 13 * pairs)
    if count + pairs > MAX_NODES:
        raise FormatError(f"its header claims more than {MAX_NODES:,} tensors and keys")
    table, types = metadata.read(cursor, pairs)
    cursor.need(24 * count)
    described = {}
    for _ in range(count):
        name, rank = metadata.text(cursor), number(cursor, 4)
        if rank > MAX_RANK or name in described:
            raise FormatError(f"its header is damaged at the tensor {name[:100]}")
        *sizes, code, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
        described[name] = tuple(reversed(sizes)), code, offset
    base = cursor.position + -cursor.position % _alignment(dict(table.children), FormatError)
    entries = [
        leaf(name, _tensor(cursor.data, name, shape, code, base + offset))
        for name, (shape, code, offset) in described.items()
    ]
    container = replace(new_dict(), recipe=GgufRules())
    root = build(container, [*entries, nested(metadata.NAME, table, ANNOTATION)])
    details = Details(types, frozenset(described))
    sources = (candidate.file,)
    return Checkpoint(root, "gguf", candidate.path, sources, details)


def _holds(tensor: AnyTensor) -> bool:
    return (
        tensor.encoding == ggml.ENCODING if isinstance(tensor, Encoded) else tensor.dtype in _CODES
    )


def _notice_limits(table: list[Named], entries: dict[str, Node]) -> None:
    refused = [
        entry.key
        for entry in table
        if len(metadata.packed_text(entry.key)) - 8 > _LONGEST_NAME
        or len(entry.tensor.shape) > _MOST_AXES
    ]
    if refused:
        progress.warn(
            f"llama.cpp takes names of at most {_LONGEST_NAME} bytes and at most {_MOST_AXES} "
            f"axes, so it will refuse {listed(refused)}"
        )
    if "general.architecture" not in entries and "split.no" not in entries:
        progress.warn(
            "without general.architecture in its metadata, llama.cpp cannot run this file"
        )


def _notice_narrowed(table: list[Named], source: Checkpoint) -> None:
    """Warn of tensors that are no longer float32, or come from another format and never were."""
    stored = {".".join(at): t.dtype for at, t in tree.tensors(source.root)}
    narrowed = [
        key
        for key, path, tensor in table
        if tensor.dtype in ("float16", "bfloat16", "float64") and gguf.needs_float32(path, tensor)
        if source.format != "gguf" or stored.get(key) != tensor.dtype
    ]
    if narrowed:
        progress.warn(f"llama.cpp may abort unless these are float32: {listed(narrowed)}")


def contents(job: Job) -> tuple[list[Named], dict[str, Node]]:
    """The tensors and the metadata to write, with a warning of what llama.cpp would refuse."""
    table, entries = flat_table.flatten(job, _holds), metadata.entries_of(job.root)
    flat_table.notice_copied_ties(table)
    flat_table.notice_dropped_annotations(job.root, (metadata.NAME,))
    _notice_limits(table, entries)
    if "general.architecture" in entries:
        _notice_narrowed(table, job.source)
    return table, entries


def plan(job: Job) -> PlannedFile:
    source = job.source.details if isinstance(job.source.details, Details) else None
    table, entries = contents(job)
    total = metadata.integer(entries, _SPLIT_COUNT)
    if source and total is not None and len(table) != len(source.names):
        entries[_SPLIT_COUNT] = Node(Scalar(total + len(table) - len(source.names)))
        progress.warn(f"{_SPLIT_COUNT} is updated here; `set` it in the model's other files too")
    return plan_file(table, entries, source.types if source else {})


def plan_file(table: list[Named], entries: dict[str, Node], types: metadata.Types) -> PlannedFile:
    pairs, alignment = metadata.packed(entries, types), _alignment(entries, Error)
    described, offset = bytearray(), 0
    for key, _, tensor in table:
        code = ggml.code_of(tensor) if isinstance(tensor, Encoded) else _CODES[tensor.dtype]
        rank = len(tensor.shape)
        described += metadata.packed_text(key)
        described += struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), code, offset)
        offset += tensor.nbytes + -tensor.nbytes % alignment
    counts = len(table), len(entries)

    def write(output: Output) -> None:
        output.write(struct.pack("<4sIQQ", b"GGUF", 3, *counts))
        output.copy(pairs, "the metadata")
        output.write(described)
        for key, _, tensor in table:
            output.write(bytes(-output.position % alignment))
            output.write_chunks(stream_tensor(tensor.parts[0], key, output.context, output.buffer))
        output.write(bytes(-output.position % alignment))

    return PlannedFile(pairs.nbytes + offset, Portable(write))
