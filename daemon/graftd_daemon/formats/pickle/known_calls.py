"""The calls that stand for tensors, arrays and other plain values.

Each is matched strictly. One that differs in any way stays an object, and is written back as it
was read.
"""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple, TypeGuard

from msgspec.structs import replace

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import Data, inline, swapped
from graftd_daemon.core.tensor.geometry import fits_storage
from graftd_daemon.core.tensor.tensor import (
    PLAIN,
    Encoded,
    Shape,
    Storage,
    Tensor,
    Traits,
    contiguous_strides,
    dense,
)
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, NumpyScalar, Python2String, Scalar, Symbol, Value
from graftd_daemon.encodings.sparse import Sparse
from graftd_daemon.encodings.torch_quantized import TorchQuantized
from graftd_daemon.formats.pickle import latin1
from graftd_daemon.formats.pickle.recipes import NUMPY_DTYPES, QUANTIZED, STORAGE_DTYPES
from graftd_daemon.formats.pickle.vm import NO_STATE, Call, Pairs
from graftd_protocol.errors import FormatError

_GRADIENT = Traits(requires_grad=True)
_PARAMETERS = {flag: Traits(requires_grad=flag, parameter=True) for flag in (False, True)}
_SPARSE_PARTS = {"coo": 2, "csr": 3, "csc": 3, "bsr": 3, "bsc": 3}


class StorageId(NamedTuple):
    """The persistent id by which a torch pickle refers to bytes kept beside it."""

    key: str
    dtype: str | None  # None for an untyped storage
    device: str
    nbytes: int
    offset: int  # old files have views of storages
    view_count: int | None = None
    identity: int | None = None  # for the tensor that stands for a view pickled on its own

    @property
    def item_size(self) -> int:
        return _item_size(self.dtype)


def _item_size(dtype: str | None) -> int:
    return dtypes.ITEM_SIZES[QUANTIZED[dtype][0] if dtype in QUANTIZED else dtype or "uint8"]


def text(raw: Any) -> str | None:
    return raw if type(raw) is str else raw.text if type(raw) is Python2String else None


def name_of(raw: Any) -> str:
    """The dotted name of a class or function, or of the one that a call calls."""
    symbol = raw.function if type(raw) is Call else raw
    return f"{symbol.module}.{symbol.name}" if type(symbol) is Symbol else ""


def storage_id(raw: Any) -> StorageId | None:
    if type(raw) is not tuple or len(raw) not in (5, 6) or text(raw[0]) != "storage":
        return None
    kind, key, device, count = raw[1], text(raw[2]), text(raw[3]), raw[4]
    if type(kind) is not Symbol or key is None or device is None or not _is_count(count):
        return None
    dtype = STORAGE_DTYPES.get(kind.name)
    if dtype is None and kind.name != "UntypedStorage":
        return None
    if len(raw) == 5:
        return StorageId(key, dtype, device, count * _item_size(dtype), 0)
    view = raw[5]
    offset = view[1] if type(view) is tuple and len(view) == 3 and _is_count(view[1]) else 0
    length = view[2] if type(view) is tuple and len(view) == 3 and _is_count(view[2]) else None
    return StorageId(key, dtype, device, count * _item_size(dtype), offset, length)


def _is_count(raw: Any) -> bool:
    return type(raw) is int and 0 <= raw < 1 << 63


def _is_shape(raw: Any) -> TypeGuard[Shape]:
    if type(raw) is not tuple or len(raw) > MAX_RANK:
        return False
    for size in raw:  # noqa: SIM110 (twice for every tensor, so a generator is too slow)
        if type(size) is not int or not 0 <= size < 1 << 63:
            return False
    return True


def _is_bare(call: Call) -> bool:
    return call.state is NO_STATE and not call.items and not call.elements and not call.kwargs


def _no_hooks(raw: Any) -> bool:
    if type(raw) is Call:
        return (
            _is_bare(raw)
            and type(raw.args) is tuple
            and all(type(a) is list and not a for a in raw.args)
        )
    return raw is None or (type(raw) is Pairs and not raw.items)


def _torch_name(raw: Any) -> str | None:
    return raw.name if type(raw) is Symbol and raw.module == "torch" else None


class Recogniser:
    def __init__(
        self,
        lift: Callable[[Any], Node],
        storage: Callable[[Call], tuple[Storage, StorageId] | None],
    ) -> None:
        self._lift = lift
        self._storage = storage
        self._forms: dict[Hashable, Tensor] = {}
        self._readers: dict[str, Callable[[Call], Value | None]] = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor,
            "torch._utils._rebuild_parameter": self._parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            "torch._utils._rebuild_meta_tensor_no_storage": self._meta,
            "torch.storage._load_from_bytes": self._bare_storage,
            "_codecs.encode": self._bytes,
            "__builtin__.bytes": self._bytes,
            "__builtin__.complex": self._complex,
            "builtins.complex": self._complex,
        }
        for package in ("numpy.core", "numpy._core"):
            self._readers[f"{package}.multiarray._reconstruct"] = self._array
            self._readers[f"{package}.numeric._frombuffer"] = self._array
            self._readers[f"{package}.multiarray.scalar"] = self._numpy_scalar

    def repeated(self, call: Call) -> Tensor | None:
        """A tensor that is an earlier one but for its storage, and so needs few checks."""
        like = self._forms.get(call.form)
        if like is None or not (_is_bare(call) and _is_bare(call.args[5])):
            return None
        found = self._storage(call.args[0])
        if found is None or found[0].data.nbytes != like.storage.data.nbytes:
            return None
        dtype, traits = like.dtype, like.traits
        return Tensor(fresh(), found[0], dtype, like.shape, like.strides, like.offset, traits)

    def value(self, call: Call) -> Value | None:
        if call.opcode == "persistent":
            return self._bare_storage(call)
        reader = self._readers.get(name_of(call))
        if (
            reader is None
            or call.opcode != "reduce"
            or not (_is_bare(call) or reader == self._array)
        ):
            return None
        return reader(call)

    def _view(self, args: tuple[Any, ...], dtype: str | None, traits: Traits) -> Tensor | None:
        stored, offset, shape, strides = args[:4]
        found = self._storage(stored) if type(stored) is Call else None
        if not (found and _is_count(offset) and _is_shape(shape) and _is_shape(strides)):
            return None
        storage, described = found
        dtype = dtype or described.dtype or "uint8"
        if dtype not in dtypes.ITEM_SIZES or len(shape) != len(strides):
            return None
        tensor = Tensor(fresh(), storage, dtype, shape, strides, offset + described.offset, traits)
        if not fits_storage(tensor):
            raise FormatError(
                f"a tensor of shape {list(shape)} reaches past the {storage.data.nbytes:,} bytes "
                f"of its storage, {described.key}"
            )
        return tensor

    def _tensor(self, call: Call) -> Tensor | None:
        args, name = call.args, call.function.name
        if name == "_rebuild_tensor":
            return self._view(args, None, PLAIN) if len(args) == 4 else None
        required = 7 if name == "_rebuild_tensor_v3" else 6
        if not required <= len(args) <= required + 1 or not _no_hooks(args[5]):
            return None
        dtype = (_torch_name(args[6]) or "unknown") if required == 7 else None
        traits = _GRADIENT if args[4] is True else PLAIN
        if len(args) > required and args[-1] is not None:
            items = args[-1].items if type(args[-1]) is Pairs else [None, None]
            flags = {
                text(key): flag is True for key, flag in zip(items[::2], items[1::2], strict=True)
            }
            if set(flags) - {"conj", "neg"}:
                return None
            traits = replace(
                traits, conjugate=flags.get("conj", False), negative=flags.get("neg", False)
            )
        tensor = self._view(args, dtype, traits)
        if tensor and call.form:
            self._forms[call.form] = tensor
        return tensor

    def _parameter(self, call: Call) -> Value | None:
        stateful = call.function.name.endswith("state")
        if len(call.args) != 3 + stateful or not _no_hooks(call.args[2]):
            return None
        inner = self._lift(call.args[0]).value
        if not isinstance(inner, Tensor | Encoded) or inner.traits.family != "torch":
            return None
        if inner.traits.subclass or inner.traits.parameter:
            return None
        traits = _PARAMETERS[call.args[1] is True]
        if stateful or inner.traits is not PLAIN:
            attributes = self._lift(call.args[3]) if stateful else None
            flags = {"conjugate": inner.traits.conjugate, "negative": inner.traits.negative}
            traits = replace(traits, attributes=attributes, **flags)
        return replace(inner, identity=fresh(), traits=traits)

    def _subclass(self, call: Call) -> Value | None:
        if len(call.args) != 4 or type(call.args[1]) is not Symbol:
            return None
        function, kind, args, state = call.args
        if type(args) is not tuple or not name_of(function).startswith("torch._utils._rebuild"):
            return None
        inner = self.value(Call("reduce", function, args))
        if not isinstance(inner, Tensor | Encoded) or inner.traits.parameter:
            return None
        return replace(
            inner, traits=replace(inner.traits, subclass=kind, attributes=self._lift(state))
        )

    def _bare_storage(self, call: Call) -> Value | None:
        found = self._storage(call)
        if found is None or found[1].dtype in QUANTIZED:
            return None
        storage, described = found
        shape = (storage.data.nbytes // described.item_size,)
        traits = Traits(family="storage" if described.dtype else "untyped storage")
        identity = described.identity or fresh()
        return Tensor(identity, storage, described.dtype or "uint8", shape, (1,), 0, traits)

    def _tensors(self, raws: tuple[Any, ...]) -> tuple[Tensor, ...] | None:
        values = tuple(self._lift(raw).value for raw in raws)
        tensors = tuple(value for value in values if isinstance(value, Tensor))
        return tensors if len(tensors) == len(values) else None

    def _quantized(self, call: Call) -> Value | None:
        args = call.args
        found = self._storage(args[0]) if len(args) == 7 and type(args[0]) is Call else None
        if found is None or found[1].dtype not in QUANTIZED or type(args[4]) is not tuple:
            return None
        dtype, (scheme, *parameters) = found[1].dtype, args[4] or (None,)
        integer, packing = QUANTIZED[dtype]
        layout = args if packing == 1 else (args[0], 0, (found[1].nbytes,), (1,))
        integers = self._view(layout, integer, PLAIN)
        if integers is None or not (
            _is_shape(args[2]) and _is_shape(args[3]) and _is_count(args[1])
        ):
            return None
        settings: tuple[Any, ...]
        parts: tuple[Tensor, ...] | None
        if len(parameters) == 2 and all(type(number) in (int, float) for number in parameters):
            parts, settings = (), (*parameters,)
        elif len(parameters) == 3 and type(parameters[2]) is int:
            parts, settings = self._tensors((*parameters[:2],)), (parameters[2],)
        else:
            return None
        if parts is None or _torch_name(scheme) is None:
            return None
        packed_layout = (args[1], args[3]) if packing > 1 else (None, None)
        settings = (scheme.name, *packed_layout, *settings)
        stored = (integers, *parts)
        return Encoded(
            fresh(), "quantized", dtype, args[2], stored, settings, PLAIN, TorchQuantized()
        )

    def _sparse(self, call: Call) -> Value | None:
        if len(call.args) != 2 or name_of(call.args[0]) != "torch.serialization._get_layout":
            return None
        layout, fields = call.args
        named = text(layout.args[0]) if type(layout) is Call and layout.args else None
        kind = (named or "").removeprefix("torch.sparse_")
        count = _SPARSE_PARTS.get(kind)
        if count is None or type(fields) is not tuple or len(fields) <= count:
            return None
        parts, size, extra = self._tensors(fields[:count]), fields[count], fields[count + 1 :]
        if name_of(size) == "torch.Size" and type(size) is Call and size.args:
            size = size.args[0]
        if parts is None or not _is_shape(size) or any(type(flag) is not bool for flag in extra):
            return None
        return Encoded(
            fresh(), f"sparse_{kind}", parts[-1].dtype, size, parts, extra, PLAIN, Sparse()
        )

    def _meta(self, call: Call) -> Value | None:
        if len(call.args) != 4 or not (dtype := _torch_name(call.args[0])):
            return None
        _, shape, strides, gradient = call.args
        if not _is_shape(shape) or not _is_shape(strides):
            return None
        traits = _GRADIENT if gradient is True else PLAIN
        return Encoded(fresh(), "meta", dtype, shape, (), (strides,), traits)

    def _bytes(self, call: Call) -> Value | None:
        data = bytes_of(call)
        if data is None:
            return None
        return Scalar(data.read()) if data.nbytes < 1 << 20 else Blob(data, "bytes")

    def _complex(self, call: Call) -> Value | None:
        plain = len(call.args) == 2 and all(type(part) is float for part in call.args)
        return Scalar(complex(*call.args)) if plain else None

    def _array(self, call: Call) -> Value | None:
        if call.function.name == "_frombuffer" and len(call.args) == 4 and _is_bare(call):
            raw, descriptor, shape, order = call.args
            fortran = text(order) == "F" if text(order) in ("C", "F") else None
        elif type(call.state) is tuple and len(call.state) == 5 and len(call.args) == 3:
            _, shape, descriptor, fortran, raw = call.state
            if name_of(call.args[0]) != "numpy.ndarray":
                return None
        else:
            return None
        element = _numpy_dtype(descriptor)
        if element is None or not _is_shape(shape) or type(fortran) not in (bool, int):
            return None
        dtype, big_endian = element
        nbytes = prod(shape) * dtypes.ITEM_SIZES[dtype]
        data = bytes_of(raw, nbytes)
        if data is None or data.nbytes != nbytes:
            return None
        traits = Traits("numpy", numpy_package=_package(call), big_endian=big_endian)
        data = swapped(data, dtypes.word_size(dtype)) if big_endian else data
        tensor = dense(data, dtype, shape, traits=traits)
        return replace(tensor, strides=contiguous_strides(shape[::-1])[::-1]) if fortran else tensor

    def _numpy_scalar(self, call: Call) -> Value | None:
        element = _numpy_dtype(call.args[0]) if len(call.args) == 2 else None
        data = bytes_of(call.args[1]) if element and not element[1] else None
        if element is None or data is None or data.nbytes != dtypes.ITEM_SIZES[element[0]]:
            return None
        return NumpyScalar(element[0], data.read(), _package(call))


def _package(call: Call) -> str:
    return str(call.function.module.rpartition(".")[0])


def _numpy_dtype(raw: Any) -> tuple[str, bool] | None:
    """A numeric dtype's name, and whether it is big-endian."""
    if type(raw) is not Call or name_of(raw) != "numpy.dtype" or type(raw.args) is not tuple:
        return None
    dtype = NUMPY_DTYPES.get(text(raw.args[0]) or "") if raw.args else None
    if dtype is None or type(raw.state) is not tuple or len(raw.state) != 8:
        return None
    return (dtype, text(raw.state[1]) == ">") if all(x is None for x in raw.state[2:5]) else None


def bytes_of(raw: Any, nbytes: int | None = None) -> Data | None:
    """Bytes, in any of the ways that pickles spell them. `nbytes` saves counting them."""
    if type(raw) is bytes or type(raw) is Python2String:
        return inline(raw if isinstance(raw, bytes) else raw.raw)
    if type(raw) is Blob:
        return None if raw.kind == "str" else raw.data
    if type(raw) is not Call or type(raw.args) is not tuple:
        return None
    if name_of(raw) == "__builtin__.bytes" and not raw.args:
        return inline(b"")
    if name_of(raw) != "_codecs.encode" or len(raw.args) != 2 or text(raw.args[1]) != "latin1":
        return None
    characters = raw.args[0]
    if type(characters) is Blob and characters.kind == "str":
        return latin1.decoded(characters.data, nbytes)
    try:
        return inline(characters.encode("latin-1")) if type(characters) is str else None
    except UnicodeError:
        return None
