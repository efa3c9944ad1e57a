"""`.metadata`, a pickle of torch's dataclasses, read and written without them."""

import pickle as op
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_DEPTH, MAX_RANK
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.core.values import Symbol
from graftd_daemon.formats import signatures
from graftd_daemon.formats.pickle.echo import Echo
from graftd_daemon.formats.pickle.emit import Emitter
from graftd_daemon.formats.pickle.known_calls import name_of
from graftd_daemon.formats.pickle.vm import Call, Pairs
from graftd_daemon.formats.torch.dcp import records
from graftd_daemon.formats.torch.dcp.records import Place as Place
from graftd_protocol.errors import FormatError, UnreadFormatError

NAME = signatures.DCP_INDEX
_MODULE = "torch.distributed.checkpoint.metadata"
_SIZE = Symbol("torch", "Size")
_CHUNK_FIELDS = {
    *("offsets", "sizes", "fqn", "index", "offset"),
    *("relative_path", "length", "transform_descriptors"),
}

Keys = tuple[str | int, ...]


class Piece(NamedTuple):
    offsets: Shape
    sizes: Shape
    place: Place


class Item(NamedTuple):
    """An entry of the index: a tensor or, without a dtype, a value pickled as one piece."""

    name: str
    keys: Keys
    pieces: list[Piece]
    dtype: str | None = None
    shape: Shape = ()
    requires_grad: bool = False
    extras: tuple[tuple[str, Any], ...] = ()  # the fields that graftd does not know, as read


class Extras(NamedTuple):
    """What the index holds besides its items, such as Megatron's `mcore_data`."""

    kind: Symbol = Symbol(_MODULE, "Metadata")
    fields: tuple[tuple[str, Any], ...] = ()
    unkept: frozenset[str] = frozenset()  # unknown fields of chunks, which a save may cut anew

    @property
    def foreign(self) -> list[str]:
        """The names of the fields that are not torch's own."""
        return [name for name, raw in self.fields if name != "storage_meta" and raw is not None]

    def keys_of(self, field: str) -> list[str]:
        raw = dict(self.fields)[field]
        return list(_by_name(raw)) if type(raw) is Pairs else []


def _pairs(raw: Any) -> Iterator[tuple[Any, Any]]:
    items = raw.items or []
    return zip(items[::2], items[1::2], strict=True)


def _fields(raw: Call) -> dict[str, Any]:
    return _by_name(raw.state)


def _by_name(raw: Pairs) -> dict[str, Any]:
    return {key: value for key, value in _pairs(raw) if type(key) is str}


def _others(fields: dict[str, Any], *known: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, raw) for name, raw in fields.items() if name not in known)


def _extras(root: Call) -> Extras:
    fields = _fields(root)
    stored = {raw for raw in fields["storage_data"].items if type(raw) is Call}
    for item in _by_name(fields["state_dict_metadata"]).values():
        stored.update(_fields(item).get("chunks", ()) if type(item.state) is Pairs else ())
    unkept = {name for record in stored for name in record.state.items[::2]} - _CHUNK_FIELDS
    others = _others(fields, "state_dict_metadata", "planner_data", "storage_data", "version")
    is_class = root.opcode == "newobj" and type(root.function) is Symbol
    return Extras(root.function if is_class else Extras().kind, others, frozenset(map(str, unkept)))


def _counts(raw: Any) -> Shape:
    numbers = tuple(raw.args[0] if type(raw) is Call else raw)
    if len(numbers) > MAX_RANK or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
        raise ValueError
    return numbers


def _places(raw: Any) -> dict[tuple[str, Shape | None], Place]:
    places = {}
    for key, value in _pairs(raw):
        if type(value) is Place:
            places[key] = value
            continue
        index, stored = _fields(key), _fields(value)
        if stored.get("transform_descriptors"):
            raise FormatError(
                "its chunks were compressed or otherwise transformed by an extension, which "
                "graftd cannot undo; convert it with torch.distributed.checkpoint.format_utils"
            )
        if type(index["fqn"]) is not str or type(stored["relative_path"]) is not str:
            raise ValueError
        offset = None if index.get("offset") is None else _counts(index["offset"])
        span = _counts((stored["offset"], stored["length"]))
        places[index["fqn"], offset] = Place(stored["relative_path"], *span)
    return places


def _box(chunk: Call) -> tuple[Shape, Shape]:
    fields = _fields(chunk)
    return _counts(fields["offsets"]), _counts(fields["sizes"])


def _item(
    name: str,
    raw: Call,
    keys: Keys,
    places: dict[tuple[str, Shape | None], Place],
    box_of: Callable[[Call], tuple[Shape, Shape]],
) -> Item:
    def place(offsets: Shape | None) -> Place:
        if (found := places.get((name, offsets))) is None:
            raise FormatError(f"{NAME} does not say where all of {name} is stored")
        return found

    if not 0 < len(keys) < MAX_DEPTH or not all(type(key) in (str, int) for key in keys):
        raise ValueError
    if name_of(raw).endswith(".BytesStorageMetadata"):
        return Item(name, keys, [Piece((), (), place(None))])
    fields = _fields(raw)
    state = fields["properties"].state
    if type(state) is not tuple:  # as written before it had __getstate__
        state = _by_name(state)["dtype"], None, _by_name(state).get("requires_grad")
    if state[0].name not in dtypes.ITEM_SIZES:
        raise UnreadFormatError(
            f"{name} has the dtype {state[0].name}, which graftd cannot read here"
        )
    boxes = map(box_of, fields["chunks"])
    pieces = [Piece(at, sizes, place(at)) for at, sizes in dict.fromkeys(boxes) if 0 not in sizes]
    shape, extras = _counts(fields["size"]), _others(fields, "properties", "size", "chunks")
    return Item(name, keys, pieces, state[0].name, shape, state[2] is True, extras)


def read(data: Data) -> tuple[list[Item], Extras]:
    root = records.load(data)
    try:
        fields = _fields(root)
        places = _places(fields["storage_data"])
        planned = fields.get("planner_data")
        nesting = _by_name(planned) if type(planned) is Pairs else {}
        box_of = cache(_box)  # a large index has one record for chunks that are alike
        items = [
            _item(name, raw, tuple(nesting.get(name, (name,))), places, box_of)
            for name, raw in _by_name(fields["state_dict_metadata"]).items()
        ]
        return items, _extras(root)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise FormatError(f"{NAME} is damaged, or is not a distributed checkpoint's") from None


class _Writer(Emitter):
    def __init__(self) -> None:
        super().__init__(4)
        self._echo = Echo(self)

    def as_read(self, fields: tuple[tuple[str, Any], ...]) -> None:
        for name, raw in fields:
            self.common_text(name)
            try:
                self._echo.emit(raw)
            except RecursionError:
                raise FormatError(f"{name} in {NAME} is nested too deeply to be written") from None

    @contextmanager
    def mapping(self) -> Iterator[None]:
        self.out += op.EMPTY_DICT + op.MARK
        yield
        self.out += op.SETITEMS

    def new(self, name: str, module: str = _MODULE) -> None:
        self.symbol(Symbol(module, name))
        self.out += op.EMPTY_TUPLE + op.NEWOBJ

    @contextmanager
    def instance(self, name: str, module: str = _MODULE, /, **fields: object) -> Iterator[None]:
        """Emit an instance with these fields, and any that are emitted inside the block."""
        self.new(name, module)
        with self.mapping():
            for field, value in fields.items():
                self.common_text(field)
                if isinstance(value, tuple):
                    self.call(_SIZE, value)
                elif isinstance(value, str):
                    self.common_text(value)
                else:
                    self.literal(value)
            yield
        self.out += op.BUILD

    def record(self, name: str, module: str = _MODULE, /, **fields: object) -> None:
        with self.instance(name, module, **fields):
            pass

    def tensor(self, item: Item, dtype: str) -> None:
        with self.instance("TensorStorageMetadata", size=item.shape):
            self.as_read(item.extras)
            self.common_text("properties")
            self.new("TensorProperties")
            self.out += op.MARK
            self.symbol(Symbol("torch", dtype))
            self.call(Symbol("torch.serialization", "_get_layout"), "torch.strided")
            self.literal(item.requires_grad)
            self.call(Symbol(_MODULE, "_MEM_FORMAT_ENCODING"), 0)
            self.out += op.NEWFALSE + op.TUPLE + op.BUILD
            self.common_text("chunks")
            self.out += op.EMPTY_LIST + op.MARK
            for piece in item.pieces:
                self.record("ChunkStorageMetadata", offsets=piece.offsets, sizes=piece.sizes)
            self.out += op.APPENDS

    def places(self, item: Item) -> None:
        for number, (offsets, _, place) in enumerate(item.pieces):
            chunk = {"index": number, "offset": offsets} if item.dtype else {"index": None}
            self.record("MetadataIndex", fqn=item.name, **chunk)
            self.record(
                "_StorageInfo",
                "torch.distributed.checkpoint.filesystem",
                relative_path=place.file,
                offset=place.start,
                length=place.nbytes,
            )


def dump(items: list[Item], extras: Extras) -> Iterator[bytes | memoryview]:
    writer = _Writer()
    with writer.instance(extras.kind.name, extras.kind.module, version="1.0.0"):
        writer.as_read(tuple(({"storage_meta": None} | dict(extras.fields)).items()))
        writer.text("state_dict_metadata")
        with writer.mapping():
            for item in items:
                writer.common_text(item.name)
                if item.dtype:
                    writer.tensor(item, item.dtype)
                else:
                    writer.new("BytesStorageMetadata")
        writer.text("planner_data")
        writer.literal({item.name: item.keys for item in items})
        writer.text("storage_data")
        with writer.mapping():
            for item in items:
                writer.places(item)
    return writer.chunks(ReadContext())
