"""Methods that give a checkpoint as its own framework sees it, for the inspectors' stand-ins."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Param, Record, Result, query, service
from graftd_daemon.core import tree
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import verify
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Symbol
from graftd_daemon.formats.open import candidate_at, canonical, detect
from graftd_protocol import paths, wire
from graftd_protocol.errors import FormatError, UsageError

_PIECE_BYTES = 16 << 20

Exact = Annotated[str, Param("a node's printed path; not a pattern")]


class StoredItem(Record, kw_only=True, omit_defaults=True):
    """`key` and `value` are wire values. `type` is the name of the Python class that would load."""

    key: Any
    path: str
    type: str
    hidden: bool = False
    directory: bool = False
    value: Any = None
    text: str | None = None
    dtype: str | None = None
    shape: list[int] | None = None


class StoredItems(Result, kw_only=True):
    format: str
    items: list[StoredItem]


def _item(key: object, path: paths.Path, node: Node) -> StoredItem:
    value = node.value
    assert value is not None
    label = value.type_label().rpartition(".")[2]
    item = StoredItem(
        key=wire.encode(key),
        path=paths.spell(path),
        type={"None": "NoneType", "global": "type"}.get(label, label),
        hidden=node.slot.hidden,
        directory=isinstance(value, Container) and value.is_directory,
    )
    if isinstance(value, Tensor | Encoded):
        is_array, is_parameter = value.traits.family == "numpy", value.traits.parameter
        item.type = "ndarray" if is_array else "Parameter" if is_parameter else "Tensor"
        item.dtype, item.shape = value.dtype, list(value.shape)
    elif not item.directory:
        item.text = paths.printable(brief(node, 1 << 20))
        try:
            item.value = wire.encode(keys.to_python(node))
        except keys.NotLiteralError:
            item.value = wire.encode(value.name) if isinstance(value, Symbol) else None
    return item


@query("storedItems", None)
def stored_items(call: Call, path: Exact = "/") -> StoredItems:
    """List a container's entries in stored order, under their whole keys as the file has them."""
    at = paths.parse(path)
    node, known, items = tree.get(call.root, at), conventions.of(call.root), []
    for relative, child in tree.entries(node):
        key = keys.key_of(relative, child, node)
        stored = known.stored_keys([key])
        items.append(_item(stored[0] if len(stored) == 1 else key, at + relative, child))
    return StoredItems(format=call.session.checkpoint.format, items=items)


class StoredPiece(Result, kw_only=True):
    """Numbers and records come as bytes, which go on at the offset `next`, if that is set.

    A record's NumPy description is `layout`. Strings and ragged items come at once, as a list of
    wire values. Of a tensor that has none of these, `data` and `items` are both null.
    """

    data: bytes | None = None
    next: int | None = None
    layout: str | None = None
    items: Any = None


@query("storedPiece", None)
def stored_piece(
    call: Call,
    path: Exact,
    offset: Annotated[Annotated[int, Meta(ge=0)], Param("the `next` of the last piece")] = 0,
) -> StoredPiece:
    """Read a tensor of any kind. The first piece comes only if its stored checksum is right."""
    at = paths.parse(path)
    tensor = tree.get(call.root, at).value
    if not isinstance(tensor, Tensor | Encoded):
        raise UsageError(f"{paths.spell(at)} is not a tensor")
    if len(tensor.parts) != 1 or tensor.dtype in ("variant", "resource"):
        return StoredPiece()
    if not offset:
        verify(tensor.parts[0].storage.data, keys.label(call.root, at), call.context)
    data, layout = readable(tensor.parts[0], call.context), None
    if isinstance(tensor, Encoded):
        if tensor.encoding == strings.STRING:
            return StoredPiece(items=wire.encode(list(strings.unpack(tensor))))
        if tensor.encoding == "hdf5":
            return StoredPiece(items=wire.encode(msgspec.msgpack.decode(data.read())))
        layout = str(tensor.settings[0]) if tensor.encoding == strings.RECORDS else None
    end = offset + _PIECE_BYTES
    piece = data.read(offset, _PIECE_BYTES)
    return StoredPiece(data=piece, next=end if end < data.nbytes else None, layout=layout)


class Hdf5Names(Result, kw_only=True):
    """Wire values, in the order of h5py's `visit`."""

    names: list[Any]


@service("hdf5Names", None)
def hdf5_names(call: Call, file: Annotated[str, Param("an absolute path")]) -> Hdf5Names:
    """List every group and dataset of an HDF5 file on disk, without opening a session."""
    candidate = candidate_at(canonical(file))
    try:
        found = detect(candidate)
        if found.codec.hdf5_names is None:
            raise FormatError(f"it is {found.title}, not HDF5; `graftd FILE tree` shows it")
        return Hdf5Names(names=list(map(wire.encode, found.codec.hdf5_names(candidate.file))))
    except FormatError as error:
        raise type(error)(f"{candidate.path}: {error}") from None
