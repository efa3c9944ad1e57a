"""Tensors whose bytes lie in other files, wherever in a model they are.

Between reading and writing, such a tensor has its bytes as `raw_data`, and keeps its mark.
"""

import os
from collections.abc import Callable
from math import prod

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_MESSAGE_DEPTH
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.formats.api import Candidate, inside
from graftd_daemon.formats.onnx import schema
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.protobuf.wire import block
from graftd_daemon.graph.model import Fields
from graftd_daemon.storage.sources import Extent, SourceFile, truncated
from graftd_protocol.errors import FormatError

# For each kind of message, the fields that can lead to a tensor.
_HOLDERS = {
    kind: {block(field): inner for field, inner in fields.items()}
    for kind, fields in {
        "model": {7: "graph", 20: "training", 25: "function"},
        "training": {1: "graph", 2: "graph"},
        "function": {7: "node", 11: "attribute"},
        "graph": {1: "node", 5: "tensor", 15: "sparse"},
        "node": {5: "attribute"},
        "attribute": {
            5: "tensor",
            6: "graph",
            10: "tensor",
            11: "graph",
            22: "sparse",
            23: "sparse",
        },
        "sparse": {1: "tensor", 2: "tensor"},
    }.items()
}
_KEY, _VALUE = block(1), block(2)
_PAGE = 4096  # runtimes map tensors that start on a page

Relocate = Callable[[Fields], Fields]


def _relocated(
    fields: Fields,
    kind: str,
    relocate: Relocate,
    may_hold: Callable[[object], bool],
    depth: int = 0,
) -> Fields:
    """Apply `relocate` to each external tensor. With none, return the very same fields."""
    if kind == "tensor":
        return relocate(fields) if wire.last(fields, schema.DATA_LOCATION, 0) == 1 else fields
    if depth > MAX_MESSAGE_DEPTH:
        raise FormatError("its subgraphs are nested too deeply")
    holders, changes = _HOLDERS[kind], {}
    for index, (tag, value) in enumerate(fields):
        if tag in holders and may_hold(value):
            old = wire.parse(value)
            if (new := _relocated(old, holders[tag], relocate, may_hold, depth + 1)) is not old:
                changes[index] = tag, new
    return tuple([changes.get(n, field) for n, field in enumerate(fields)]) if changes else fields


class DataFiles:
    """The files that a model names, each opened once."""

    def __init__(self, model: Candidate) -> None:
        self._model = model
        self.files: dict[str, SourceFile] = {}
        self.nbytes = 0

    def attach(self, model: Fields) -> Fields:
        return _relocated(
            model, "model", self._read, lambda v: not isinstance(v, bytes) or b"location" in v
        )

    def _read(self, tensor: Fields) -> Fields:
        entries = map(wire.parse, wire.every(tensor, schema.EXTERNAL_DATA))
        place = {schema.name_of(entry, _KEY): schema.name_of(entry, _VALUE) for entry in entries}
        name = schema.name_of(tensor, schema.TENSOR_NAME) or "a constant"
        path = inside(os.path.dirname(self._model.path), place.get("location", ""))
        if path not in self.files:
            beside = self._model.beside(path)
            if not beside.exists:
                raise FormatError(
                    f"{place['location']} is missing, and holds the data of {name}; "
                    "put it back beside the model"
                )
            self.files[path] = beside.file
        file, signal = self.files[path], schema.tensor_signal(tensor)
        numbers = place.get("offset", "0"), place.get("length", "0")
        if not all(text.isascii() and text.isdecimal() and len(text) < 20 for text in numbers):
            raise FormatError(f"the file is damaged: {name} has no valid place in {file.name}")
        start, nbytes = map(int, numbers)
        if not nbytes:
            size = dtypes.ITEM_SIZES.get(signal.dtype or "")
            count = prod(size for size in signal.shape or () if isinstance(size, int))
            nbytes = max(file.size - start if size is None else size * count, 0)
        if start + nbytes > file.size:
            raise truncated(start + nbytes, file.size, file.name)
        self.nbytes += nbytes
        return (*wire.without(tensor, (9, 13)), (schema.RAW_DATA, file.extent(start, nbytes)))


class Spill:
    """Takes the bytes of external tensors out of a model, for the data file called `name`.

    Without a name, they stay where they are, which must be in files below `folder`.
    """

    def __init__(self, folder: str, name: str | None) -> None:
        self._folder, self._name = folder, name
        self._size = 0
        self.taken: list[Data] = []
        self.pieces: wire.Pieces = []

    def detach(self, model: Fields) -> Fields:
        return _relocated(model, "model", self._take, lambda value: isinstance(value, tuple))

    def _take(self, tensor: Fields) -> Fields:
        data = wire.as_data(wire.last(tensor, schema.RAW_DATA))
        self.taken.append(data)
        if self._name is None:
            assert isinstance(data, Extent)
            name, start = os.path.relpath(data.file.path, self._folder), data.start
        else:
            gap = -self._size % (_PAGE if data.nbytes >= 16 * _PAGE else 16)
            name, start = self._name, self._size + gap
            self.pieces += bytes(gap), data
            self._size = start + data.nbytes
        place = {"location": name, "offset": str(start), "length": str(data.nbytes)}
        entries = ((schema.EXTERNAL_DATA, ((_KEY, k), (_VALUE, v))) for k, v in place.items())
        return wire.in_order(*wire.without(tensor, (9,)), *entries)
