"""GGUF's metadata, as nodes that remember their types."""

import struct
from collections.abc import Callable

from msgspec.structs import replace
from zlib_ng import zlib_ng

from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.edits import literals
from graftd_daemon.core.stored import Stored, fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, inline, join, stream
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, nested, sequence
from graftd_daemon.core.tree.children import updated
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Container, NumpyScalar, Scalar, Value, new_dict
from graftd_daemon.formats import safetensors
from graftd_daemon.formats.api import Job
from graftd_daemon.formats.cursor import Cursor
from graftd_daemon.formats.gguf import known_keys
from graftd_protocol.errors import Error, FormatError
from graftd_protocol.units import listed

NAME = safetensors.METADATA
# In the order of their codes.
_TYPES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool"),
    *("string", "array", "uint64", "int64", "float64"),
)
_LONGEST_LIST = 1024
_ARRAY_HEAD = 12  # bytes: the type of its items, and their count
_DEEPEST = 16

Types = dict[str, tuple[str, str | None]]  # each key's type, and that of its items


class GgufArray(Value, frozen=True, tag="GgufArray"):
    """A long array, such as a vocabulary. As nodes it would take 200 bytes an item."""

    kind: str
    length: int
    data: Data
    first: str
    crc: int  # so that two arrays which differ are described differently

    def type_label(self) -> str:
        return f"{self.kind} array"

    def describe(self) -> str:
        return f"[{self.first}, ... {self.length:,} items, CRC {self.crc:08x}]"


class GgufItems(Stored, frozen=True, tag="GgufItems"):
    """The recipe of a short array."""

    kind: str


def number(cursor: Cursor, width: int) -> int:
    return int.from_bytes(cursor.take(width), "little")


def text(cursor: Cursor) -> str:
    return cursor.take(number(cursor, 8)).decode("utf-8", "surrogateescape")


def packed_text(value: str) -> bytes:
    try:
        raw = value.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise Error(f"GGUF cannot hold the string {value!a}, which is not Unicode") from None
    return len(raw).to_bytes(8, "little") + raw


def _type(cursor: Cursor) -> str:
    code = number(cursor, 4)
    if code >= len(_TYPES):
        raise FormatError(f"its metadata is damaged: {code} is not a type of value")
    return _TYPES[code]


def _value(cursor: Cursor, kind: str, depth: int = 0) -> Node:
    if kind == "string":
        return Node(Scalar(text(cursor)))
    if kind == "bool":
        return Node(Scalar(bool(number(cursor, 1))))
    if kind != "array":
        return Node(NumpyScalar(kind, cursor.take(ITEM_SIZES[kind]), "numpy.core"))
    if depth > _DEEPEST:
        raise FormatError("its metadata is damaged: arrays are nested too deeply")
    kind, length, start = _type(cursor), number(cursor, 8), cursor.position
    cursor.need(length * ITEM_SIZES.get(kind, 8))
    shown = length if length <= _LONGEST_LIST else 5
    items = [_value(cursor, kind, depth + 1) for _ in range(shown)]
    if shown == length:
        return sequence(Container("list", fresh(), recipe=GgufItems(kind)), items)
    if kind in ITEM_SIZES:
        cursor.skip((length - shown) * ITEM_SIZES[kind])
    elif kind == "string":
        for _ in range(length - shown):
            cursor.take(int.from_bytes(cursor.take(8), "little"))
    else:
        for _ in range(length - shown):
            _value(cursor, kind, depth + 1)
    data, crc = cursor.data.part(start, cursor.position - start), 0
    for chunk in stream(data, "the metadata", ReadContext()):
        crc = zlib_ng.crc32(chunk, crc)
    return Node(GgufArray(kind, length, data, ", ".join(brief(item, 40) for item in items), crc))


def resized(node: Node, length: int, filler: Callable[[int], str | float]) -> Node:
    """Cut an array short, or extend it with `filler` of each new position."""
    kind, value = _item_type(node.value) or "", node.value
    data = join(_packed("", node, "array"))
    old = value.length if isinstance(value, GgufArray) else len(node.children)
    cursor = Cursor(data)
    cursor.skip(_ARRAY_HEAD)
    for _ in range(min(old, length)):
        cursor.skip(ITEM_SIZES.get(kind) or number(cursor, 8))
    kept = data.read(_ARRAY_HEAD, cursor.position - _ARRAY_HEAD, ReadContext())
    added = (_packed("", Node(Scalar(filler(n))), kind)[0] for n in range(old, length))
    head = struct.pack("<IQ", _TYPES.index(kind), length)
    pieces = [head, kept, *(piece.read(0, piece.nbytes, ReadContext()) for piece in added)]
    return _value(Cursor(inline(b"".join(pieces))), "array")


def _item_type(value: Value | None) -> str | None:
    if isinstance(value, Container) and isinstance(value.recipe, GgufItems):
        return value.recipe.kind
    return value.kind if isinstance(value, GgufArray) else None


def read(cursor: Cursor, count: int) -> tuple[Node, Types]:
    cursor.need(13 * count)
    entries, types = [], Types()
    for _ in range(count):
        key, kind = text(cursor), _type(cursor)
        if key in types:
            raise FormatError(f"its metadata has the key {key} twice")
        node = _value(cursor, kind)
        types[key] = kind, _item_type(node.value)
        entries.append(nested(key, node))
    return build(new_dict(None), entries), types


def entries_of(root: Node) -> dict[str, Node]:
    node = root.children.get(NAME)
    if node is None or node.slot.role != "annotation":
        return {}
    return {keys.key_text(relative, child): child for relative, child in tree.entries(node)}


def integer(entries: dict[str, Node], key: str) -> int | None:
    value = entries[key].value if key in entries else None
    if isinstance(value, NumpyScalar) and "int" in value.dtype:
        return int.from_bytes(value.raw, "little", signed=value.dtype[0] == "i")
    return value.value if isinstance(value, Scalar) and type(value.value) is int else None


def _natural_type(key: str, nodes: list[Node]) -> str:
    """Choose a type for values that have none yet, as llama.cpp mostly expects it."""
    kinds = set()
    for node in nodes:
        value = node.value
        if isinstance(value, NumpyScalar) and value.dtype in _TYPES:
            kinds.add(value.dtype)
        elif isinstance(value, GgufArray) or (isinstance(value, Container) and value.is_sequence):
            kinds.add("array")
        elif isinstance(value, Scalar) and type(value.value) is int:
            wide = "int64" if value.value < 1 << 63 else "uint64"
            fits = "uint32" if len(nodes) == 1 and value.value >= 0 else "int32"
            kinds.add(fits if literals.encode(value.value, fits) else wide)
        elif isinstance(value, Scalar) and isinstance(value.value, str | bool | float):
            kinds.add({str: "string", bool: "bool"}.get(type(value.value), "float32"))
        else:
            label = value.type_label() if value else "directory"
            raise Error(f"GGUF metadata holds numbers, strings and lists, and {key} is a {label}")
    return "float32" if "float32" in kinds else max(kinds, default="int32")


def _packed(key: str, node: Node, kind: str, item_kind: str | None = None) -> list[Data]:
    value = node.value
    if kind == "array" and isinstance(value, GgufArray):
        return [inline(struct.pack("<IQ", _TYPES.index(value.kind), value.length)), value.data]
    if kind == "array" and isinstance(value, Container) and value.is_sequence:
        items = [item for _, item in tree.entries(node)]
        item_kind = _item_type(value) or item_kind or _natural_type(key, items)
        head = inline(struct.pack("<IQ", _TYPES.index(item_kind), len(items)))
        return [head, *(piece for item in items for piece in _packed(key, item, item_kind))]
    if isinstance(value, NumpyScalar) and value.dtype == kind:
        return [inline(value.raw)]
    plain = keys.to_python(node) if isinstance(value, Scalar | NumpyScalar) else None
    if kind == "string" and isinstance(plain, str):
        return [inline(packed_text(plain))]
    if kind in ITEM_SIZES and (raw := literals.encode(plain, kind)) is not None:
        return [inline(raw)]
    command = "set -s" if kind == "string" else "set"
    raise Error(
        f"/{NAME}/{key} is stored as {kind}, which cannot hold {brief(node, 40)}; "
        f"loaders check the type, so `{command}` a value that fits"
    )


def _as_known(node: Node, kind: str) -> Node:
    """Convert between text and a number to suit `kind`. Other formats' metadata is all text."""
    value = node.value.value if isinstance(node.value, Scalar) else None
    if kind == "string":
        return Node(Scalar(str(value))) if type(value) is int else node
    parsed = literals.parse(value) if isinstance(value, str) else None
    return Node(Scalar(parsed)) if isinstance(parsed, int | float) else node


def packed(entries: dict[str, Node], types: Types) -> Data:
    """Encode the metadata. An old key keeps its type, and a new one gets llama.cpp's."""
    stated = entries.get("general.architecture")
    architecture = stated.value.value if stated and isinstance(stated.value, Scalar) else None
    pieces, guessed = [], []
    for key, node in entries.items():
        if key in types:
            kind, item_kind = types[key]
        else:
            kind, item_kind = _natural_type(key, [node]), None
            known = known_keys.type_of(key, architecture)
            if known is None:
                guessed.append(f"{key} as {_type_label(key, node, kind)}")
            elif kind != "array":
                kind, node = known, _as_known(node, known)
            else:  # the gguf package writes a count for each layer as signed
                item_kind = "int32" if known == "uint32" else known
        pieces.append(inline(packed_text(key) + struct.pack("<I", _TYPES.index(kind))))
        pieces += _packed(key, node, kind, item_kind)
    if guessed:
        progress.notice(f"new keys take their values' types, so this stores {listed(guessed, 20)}")
    return join(pieces)


def _type_label(key: str, node: Node, kind: str) -> str:
    if kind != "array":
        return kind
    items = [item for _, item in tree.entries(node)]
    return f"an array of {_item_type(node.value) or _natural_type(key, items)}"


def as_strings(job: Job) -> Node:
    """Turn the metadata into text, which is all that other formats can hold."""
    entries, texts = entries_of(job.root), {}
    for key, node in entries.items():
        if isinstance(node.value, Scalar):
            texts[key] = str(node.value.value).encode("utf-8", "replace").decode()
        elif isinstance(node.value, NumpyScalar):
            texts[key] = node.value.describe()
    if arrays := [key for key in entries if key not in texts]:
        progress.warn(f"only GGUF keeps the arrays in its metadata: {listed(arrays)}")
    if not entries:
        return job.root
    _, value, children, _ = safetensors.metadata_entry({"format": "pt"} | texts)
    node = Node(value, children, job.root.children[NAME].rank, ANNOTATION)
    return replace(job.root, children=updated(job.root.children, {NAME: node}))


def is_array(node: Node) -> bool:
    """Whether a node is an array that was read from a file, and so knows its items' type."""
    return _item_type(node.value) not in (None, "array")
