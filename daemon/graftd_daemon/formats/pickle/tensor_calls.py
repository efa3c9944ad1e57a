"""Tensors and arrays, spelled as torch and NumPy pickle them."""

import pickle as op
from collections.abc import Callable
from typing import NamedTuple

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.compaction import Compacted, compact
from graftd_daemon.core.tensor.data import Data, inline, swapped
from graftd_daemon.core.tensor.elements import contents, gathered
from graftd_daemon.core.tensor.geometry import Box, box_of
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import NumpyScalar, Symbol
from graftd_daemon.formats.pickle.emit import Emitter
from graftd_daemon.formats.pickle.recipes import (
    NUMPY_CODES,
    ORDERED_DICT,
    QUANTIZED,
    STORAGE_CLASSES,
)

_UNTYPED = Symbol("torch.storage", "UntypedStorage")
_REBUILD = {
    name: Symbol("torch._utils", f"_rebuild_{name}")
    for name in (
        "tensor_v2",
        "tensor_v3",
        "parameter",
        "parameter_with_state",
        "qtensor",
        "sparse_tensor",
        "meta_tensor_no_storage",
    )
}


class PlannedStorage(NamedTuple):
    key: str  # numbered in order of first use, from which torch computes offsets
    kind: Symbol
    elements: int
    device: str
    label: str
    compacted: Compacted
    original: Data
    view: tuple[str, int, int] | None = None  # its key, offset and count, in the non-zip format

    @property
    def data(self) -> Data:
        return self.compacted.data


def is_array(tensor: AnyTensor) -> bool:
    return tensor.traits.family == "numpy" and tensor.dtype in NUMPY_CODES


def can_dump(tensor: AnyTensor) -> bool:
    return isinstance(tensor, Tensor) or tensor.encoding.startswith(
        ("sparse_", "quantized", "meta")
    )


class TensorDumper:
    def __init__(
        self,
        emitter: Emitter,
        views: dict[int, list[Tensor]],
        labels: dict[int, str],
        emit_storage: Callable[[Emitter, PlannedStorage], None],
        dump: Callable[[Node], None],
    ) -> None:
        self.storages: dict[int, PlannedStorage] = {}
        self._emitter = emitter
        self._views = views
        self._labels = labels
        self._emit_storage = emit_storage
        self._dump = dump

    def _storage(self, tensor: Tensor, dtype: str) -> PlannedStorage:
        identity = tensor.storage.identity
        if identity not in self.storages:
            views = self._views[identity]
            compacted = compact(views)
            typed = dtype in STORAGE_CLASSES and tensor.traits.family != "untyped storage"
            typed = typed and all(view.dtype == tensor.dtype for view in views)
            self.storages[identity] = PlannedStorage(
                str(len(self.storages)),
                Symbol("torch", STORAGE_CLASSES[dtype]) if typed else _UNTYPED,
                compacted.data.nbytes // (dtypes.ITEM_SIZES[tensor.dtype] if typed else 1),
                tensor.device,
                self._labels[identity],
                compacted,
                tensor.storage.data,
            )
        return self.storages[identity]

    def _bare_storage(self, tensor: Tensor) -> PlannedStorage:
        storage = self._storage(tensor, tensor.dtype)
        if tensor.nbytes == storage.data.nbytes:
            return storage
        scale = dtypes.ITEM_SIZES[tensor.dtype] if storage.kind is _UNTYPED else 1
        offset, count = storage.compacted.layout(tensor)[0] * scale, tensor.count * scale
        return storage._replace(view=(f"{storage.key}:{offset}:{count}", offset, count))

    def _view(self, tensor: Tensor, storage: PlannedStorage) -> None:
        offset, strides = storage.compacted.layout(tensor)
        self._emit_storage(self._emitter, storage)
        for field in (offset, tensor.shape, strides):
            self._emitter.literal(field)

    def _flags(self, gradient: bool) -> None:
        self._emitter.literal(gradient)
        self._emitter.symbol(ORDERED_DICT)
        self._emitter.out += op.EMPTY_TUPLE + op.REDUCE

    def dump(self, tensor: AnyTensor) -> None:
        emitter, traits = self._emitter, tensor.traits
        if isinstance(tensor, Tensor) and is_array(tensor):
            self._array(tensor)
        elif isinstance(tensor, Tensor) and traits.family.endswith("storage"):
            self._emit_storage(emitter, self._bare_storage(tensor))
        elif traits.parameter:
            emitter.symbol(_REBUILD["parameter_with_state" if traits.attributes else "parameter"])
            emitter.out += op.MARK
            self._rebuild(tensor, False)
            emitter.out += op.REDUCE
            self._flags(traits.requires_grad)
            if traits.attributes:
                self._dump(traits.attributes)
            emitter.out += op.TUPLE + op.REDUCE
        elif traits.subclass and traits.attributes:
            emitter.symbol(Symbol("torch._tensor", "_rebuild_from_type_v2"))
            emitter.out += op.MARK
            self._rebuild(tensor, traits.requires_grad, traits.subclass)
            self._dump(traits.attributes)
            emitter.out += op.TUPLE + op.REDUCE
        else:
            self._rebuild(tensor, traits.requires_grad)
            emitter.out += op.REDUCE

    def _rebuild(self, tensor: AnyTensor, gradient: bool, subclass: Symbol | None = None) -> None:
        """Push the function that rebuilds the tensor, the subclass if any, and the arguments."""
        emitter = self._emitter

        def begin(function: str) -> None:
            emitter.symbol(_REBUILD[function])
            if subclass:
                emitter.symbol(subclass)
            emitter.out += op.MARK

        if isinstance(tensor, Tensor):
            storage = self._storage(tensor, tensor.dtype)
            begin("tensor_v3" if storage.kind is _UNTYPED else "tensor_v2")
            self._view(tensor, storage)
            self._flags(gradient)
            if storage.kind is _UNTYPED:
                emitter.symbol(Symbol("torch", tensor.dtype))
            lazy = {"conj": tensor.traits.conjugate, "neg": tensor.traits.negative}
            if any(lazy.values()):
                emitter.literal({name: True for name, flag in lazy.items() if flag})
        elif tensor.encoding == "quantized":
            begin("qtensor")
            self._quantized(tensor)
        elif tensor.encoding == "meta":
            begin("meta_tensor_no_storage")
            for field in (
                Symbol("torch", tensor.dtype),
                tensor.shape,
                tensor.settings[0],
                gradient,
            ):
                emitter.literal(field)
        else:
            begin("sparse_tensor")
            emitter.call(Symbol("torch.serialization", "_get_layout"), f"torch.{tensor.encoding}")
            emitter.out += op.MARK
            for part in tensor.parts:
                self.dump(part)
            emitter.call(Symbol("torch", "Size"), tensor.shape)
            for flag in tensor.settings:
                emitter.literal(flag)
            emitter.out += op.TUPLE
        emitter.out += op.TUPLE

    def _quantized(self, tensor: Encoded) -> None:
        emitter, (integers, *channels) = self._emitter, tensor.parts
        scheme, offset, strides, *numbers = tensor.settings
        storage = self._storage(integers, tensor.dtype)
        if QUANTIZED[tensor.dtype][1] == 1:
            self._view(integers, storage)
        else:
            self._emit_storage(emitter, storage)
            for field in (offset, tensor.shape, strides):
                emitter.literal(field)
        emitter.out += op.MARK
        emitter.symbol(Symbol("torch", str(scheme)))
        for part in channels:
            self.dump(part)
        for number in numbers:
            emitter.literal(number)
        emitter.out += op.TUPLE
        self._flags(False)

    def _numpy_dtype(self, dtype: str, big_endian: bool) -> None:
        order = "|" if dtypes.ITEM_SIZES[dtype] == 1 else ">" if big_endian else "<"
        self._emitter.call(Symbol("numpy", "dtype"), NUMPY_CODES[dtype], False, True)
        self._emitter.literal((3, order, None, None, None, -1, -1, 0))
        self._emitter.out += op.BUILD

    def _array(self, tensor: Tensor) -> None:
        emitter, traits = self._emitter, tensor.traits
        reverse = Box(tensor.offset, tensor.shape[::-1], tensor.strides[::-1])
        fortran = reverse.is_contiguous and not box_of(tensor).is_contiguous
        size = dtypes.ITEM_SIZES[tensor.dtype]
        data = gathered(tensor.storage.data, size, reverse) if fortran else contents(tensor)
        reconstruct = Symbol(f"{traits.numpy_package}.multiarray", "_reconstruct")
        emitter.call(reconstruct, Symbol("numpy", "ndarray"), (0,), b"b")
        emitter.out += op.MARK
        emitter.literal(1)
        emitter.literal(tensor.shape)
        self._numpy_dtype(tensor.dtype, traits.big_endian)
        emitter.literal(fortran)
        emitter.binary(swapped(data, dtypes.word_size(tensor.dtype)) if traits.big_endian else data)
        emitter.out += op.TUPLE + op.BUILD

    def numpy_scalar(self, scalar: NumpyScalar) -> None:
        self._emitter.symbol(Symbol(f"{scalar.package}.multiarray", "scalar"))
        self._numpy_dtype(scalar.dtype, False)
        self._emitter.binary(inline(scalar.raw))
        self._emitter.out += op.TUPLE2 + op.REDUCE


def emit_persistent_id(emitter: Emitter, storage: PlannedStorage, legacy: bool = False) -> None:
    emitter.out += op.MARK
    emitter.common_text("storage")
    emitter.symbol(storage.kind)
    emitter.text(storage.key)
    emitter.common_text(storage.device)
    emitter.integer(storage.elements)
    if legacy:
        emitter.literal(storage.view)
    emitter.out += op.TUPLE + op.BINPERSID
