"""safetensors: the length of a JSON header, the header, then each tensor's bytes."""

import json
from math import prod
from typing import Any

import msgspec

from graftd_daemon.core import tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.limits import MAX_HEADER_BYTES, MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Shape, Storage, Tensor, dense
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, leaf, nested
from graftd_daemon.core.tree.node import ANNOTATION, ITEM, NO_CHILDREN, Node
from graftd_daemon.core.values import Container, Scalar, new_dict
from graftd_daemon.formats import flat_table, repeats
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.flat_table import Named
from graftd_daemon.storage.output import Pieces
from graftd_daemon.storage.sources import SourceFile, truncated
from graftd_protocol.errors import Error, FormatError

METADATA = "__metadata__"
_LOADER_HEADER_LIMIT = 100_000_000

DTYPES = {
    "BOOL": "bool",
    **{
        f"{code}{bits}": f"{name}{bits}"
        for code, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_NARROW = {
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
_FLOAT4_PAIRS = "float4_e2m1fn_x2"


class Description(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


_decode_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_descriptions = msgspec.json.Decoder(list[Description]).decode


def header_text(file: SourceFile, start: int = 0) -> bytes:
    length = int.from_bytes(file.extent().read(start, 8), "little")
    if start + 8 + length > file.size:
        raise truncated(start + 8 + length, file.size, "the file's header")
    if length > MAX_HEADER_BYTES:
        raise FormatError(
            f"its header has {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
        )
    return file.extent().read(start + 8, length)


def parse_loosely(text: bytes) -> tuple[Any, list[str]]:
    """Any JSON that Python writes, NaN included, and the keys that an object of it repeats."""
    repeated: list[str] = []

    def note(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            repeated.extend(repeats.among(key for key, _ in pairs))
        return found

    try:
        return json.loads(text.decode(), object_pairs_hook=note), repeated
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None


def _parse(text: bytes) -> tuple[dict[str, Description], dict[str, str] | None, list[str]]:
    """The tensors' descriptions, the metadata, and the names that are repeated."""
    try:
        raw = _decode_header(text)
        stated = bytes(raw.pop(METADATA, b"null"))
        entries = _decode_descriptions(b"[%b]" % b",".join(raw.values()))
        descriptions = dict(zip(raw, entries, strict=True))
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    try:
        metadata = msgspec.json.decode(stated, type=dict[str, str] | None)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise FormatError(
            f"the safetensors header is damaged: {METADATA} may hold only strings ({error})"
        ) from None
    # Counting spares a large header the slow parser, which alone sees a name twice.
    is_suspect = text.count(b'"data_offsets"') != len(raw) or text.count(b'"__metadata__"') > 1
    return descriptions, metadata, parse_loosely(text if is_suspect else stated)[1]


def described(file: SourceFile, base: int, key: str, description: Description) -> AnyTensor:
    (begin, end), shape, code = description.data_offsets, description.shape, description.dtype
    dtype = DTYPES.get(code)
    if dtype is None and code not in _NARROW:
        raise FormatError(f"{key} has the dtype {code!r}, which safetensors does not define")
    if len(shape) > MAX_RANK or begin < 0 or (shape and not 0 <= min(shape) <= max(shape) < 2**63):
        raise FormatError(f"the header gives {key} an impossible shape or offset")
    bits = ITEM_SIZES[dtype] * 8 if dtype else _NARROW[code][1]
    if prod(shape) * bits != (end - begin) * 8:
        raise FormatError(
            f"the header gives {key} {end - begin:,} bytes, which does not fit {code} {list(shape)}"
        )
    data = file.extent(base + begin, end - begin)
    if dtype:
        return dense(data, dtype, shape)
    if code == "F4" and shape[-1] % 2 == 0:  # torch holds these two to an element
        return dense(data, _FLOAT4_PAIRS, (*shape[:-1], shape[-1] // 2))
    packed = dense(data, "uint8", (data.nbytes,))
    return Encoded(fresh(), "packed", _NARROW[code][0], shape, (packed,), (code,))


def _all_described(
    file: SourceFile, base: int, descriptions: dict[str, Description]
) -> dict[str, AnyTensor]:
    """Tensors of one dtype, shape and size are checked once, and share their tuples."""
    tensors: dict[str, AnyTensor] = {}
    models: dict[tuple[str, Shape, int], AnyTensor] = {}
    for key, entry in descriptions.items():
        begin, end = entry.data_offsets
        like = models.get(kind := (entry.dtype, entry.shape, end - begin))
        if type(like) is Tensor and begin >= 0:
            storage = Storage(identity := fresh(), file.extent(base + begin, end - begin))
            tensors[key] = Tensor(identity, storage, like.dtype, like.shape, like.strides)
        else:
            tensors[key] = models[kind] = described(file, base, key, entry)
    return tensors


def read_tensors(
    file: SourceFile, start: int = 0
) -> tuple[dict[str, AnyTensor], dict[str, str] | None, tuple[str, ...]]:
    """The tensors, the metadata, and the problems of the file from `start` on."""
    text = header_text(file, start)
    (descriptions, metadata, repeated), base = _parse(text), start + 8 + len(text)
    tensors = _all_described(file, base, descriptions)
    position = used = 0
    for begin, end in sorted(entry.data_offsets for entry in descriptions.values()):
        if begin < position and end > begin:
            key = next(k for k, entry in descriptions.items() if entry.data_offsets == (begin, end))
            raise FormatError(f"the header is damaged: the bytes of {key} overlap another tensor's")
        position, used = max(position, end), used + end - begin
    if base + position > file.size:
        raise truncated(base + position, file.size)
    problems = repeats.problems(repeated)
    if stray := file.size - base - used:
        problems += (f"{stray:,} bytes belong to no tensor, so safetensors will not load it",)
    return tensors, metadata, problems


def metadata_entry(metadata: dict[str, str] | None) -> Entry:
    """Always there, even when empty, so that `set` can add to it."""
    entries = (leaf(key, Scalar(text)) for key, text in (metadata or {}).items())
    return nested(METADATA, build(Container("dict", fresh(), text_only=True), entries), ANNOTATION)


def metadata_of(root: Node) -> dict[str, str] | None:
    node = root.children.get(METADATA)
    if node is None or node.slot.role != "annotation":
        return None
    metadata = {}
    for relative, child in tree.entries(node):
        if not isinstance(child.value, Scalar):
            raise Error(f"/{METADATA} holds only strings, and {relative[0]} is not one")
        metadata[keys.key_text(relative, child)] = str(child.value.value)
    return metadata


def read(candidate: Candidate) -> Checkpoint:
    tensors, metadata, problems = read_tensors(candidate.file)
    entries: list[Entry] = [(key, tensor, NO_CHILDREN, ITEM) for key, tensor in tensors.items()]
    root = build(new_dict(), [*entries, metadata_entry(metadata)])
    return Checkpoint(root, "safetensors", candidate.path, (candidate.file,), None, problems)


def holds(tensor: AnyTensor) -> bool:
    if isinstance(tensor, Encoded):
        return tensor.encoding == "packed"
    return tensor.dtype in _CODES or (tensor.dtype == _FLOAT4_PAIRS and bool(tensor.shape))


def _describe(tensor: AnyTensor, begin: int) -> Description:
    span = begin, begin + tensor.nbytes
    if not isinstance(tensor, Tensor):
        return Description(str(tensor.settings[0]), tensor.shape, span)
    if tensor.dtype == _FLOAT4_PAIRS:
        return Description("F4", (*tensor.shape[:-1], tensor.shape[-1] * 2), span)
    return Description(_CODES[tensor.dtype], tensor.shape, span)


def _aligned_order(table: list[Named]) -> list[Named]:
    """The format allows no padding, so if the order given misaligns, wider types go first."""
    position = 0
    for entry in table:
        if position % ITEM_SIZES[entry.tensor.parts[0].dtype]:
            return sorted(table, key=lambda entry: -ITEM_SIZES[entry.tensor.parts[0].dtype])
        position += entry.tensor.nbytes
    return table


def plan_table(table: list[Named], metadata: dict[str, str] | None) -> PlannedFile:
    header: dict[str, object] = {METADATA: metadata} if metadata else {}
    if any(entry.key == METADATA for entry in table):
        raise Error(f"safetensors reserves the name {METADATA}; rename that tensor")
    header |= dict.fromkeys(entry.key for entry in table)
    ordered, position = _aligned_order(table), 0
    for entry in ordered:
        header[entry.key] = _describe(entry.tensor, position)
        position += entry.tensor.nbytes
    try:
        text = msgspec.json.encode(header)
    except UnicodeError as error:
        raise Error(f"safetensors cannot hold the name {json.dumps(error.args[1])}") from None
    text += b" " * (-len(text) % 8)
    if len(text) > _LOADER_HEADER_LIMIT:
        raise Error("safetensors would refuse a header this large; save to a folder with --shard")

    tensors = [(entry.tensor.parts[0], entry.key) for entry in ordered]
    return PlannedFile(position, Pieces(len(text).to_bytes(8, "little") + text, tensors))


def plan(job: Job) -> PlannedFile:
    table = flat_table.flatten(job, holds)
    flat_table.notice_copied_ties(table)
    flat_table.notice_dropped_annotations(job.root, (METADATA,))
    repeats.warn_of_loss(job)
    metadata = metadata_of(job.root)
    # Older transformers refuse a file that does not say which framework it is for.
    return plan_table(table, {"format": "pt"} if metadata is None else metadata)


CODEC = Codec(read, plan)
