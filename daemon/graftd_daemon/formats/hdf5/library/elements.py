"""HDF5's types, and their values to and from plain data."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5o, h5r, h5s, h5t
from numpy.typing import NDArray

from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.formats.hdf5.descriptions import Hdf5Type


def _is_portable(dtype: "np.dtype[Any]", in_sequence: bool = False) -> bool:
    """Whether plain data holds its values exactly. h5py misreads big-endian sequences."""
    if dtype.names:
        return all(_is_portable(dtype[name], in_sequence) for name in dtype.names)
    if dtype.subdtype:
        return _is_portable(dtype.base, in_sequence)
    if isinstance(inner := h5py.check_vlen_dtype(dtype), np.dtype):
        return _is_portable(inner, True)
    is_number = dtype.kind in "biuf" and dtype.itemsize <= 8
    return dtype.kind in "OS" or (is_number and (dtype.isnative or not in_sequence))


def _description(dtype: "np.dtype[Any]") -> object:
    """Like `dtype.descr`, which refuses fields out of order and warns of h5py's metadata."""
    if not dtype.fields:
        return dtype.str
    fields: list[tuple[Any, ...]] = []
    end = 0
    for name, (inner, offset, *_) in sorted(dtype.fields.items(), key=lambda item: item[1][1]):
        if offset > end:
            fields.append(("", f"|V{offset - end}"))
        fields.append((name, _description(inner.base), inner.shape))
        end = offset + inner.itemsize
    return [*fields, ("", f"|V{dtype.itemsize - end}")] if dtype.itemsize > end else fields


def decoded(encoded: bytes) -> Any:
    """Decode a type. It is copied, since h5py knows a list of references only in a copy."""
    return h5t.decode(encoded).copy()


@lru_cache(maxsize=256)
def _classified(encoded: bytes) -> Hdf5Type:
    stored = decoded(encoded)
    size = stored.get_size()
    if stored.get_class() == h5t.STRING:
        return Hdf5Type(encoded, "strings", "string", size)
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        if any(map(stored.detect_class, (h5t.VLEN, h5t.REFERENCE, h5t.STRING))):
            return Hdf5Type(encoded, "unknown", "unknown", size)
        dtype = np.dtype(f"V{size}")
    if dtype.name in ITEM_SIZES:
        is_plain = stored == h5t.py_create(dtype, logical=True)
        return Hdf5Type(
            encoded, "numbers", dtype.name, dtype.itemsize, "", is_plain, ">" in dtype.str
        )
    if dtype.hasobject:
        name = "compound" if dtype.names else "reference" if h5py.check_ref_dtype(dtype) else "vlen"
        return Hdf5Type(encoded, "items" if _is_portable(dtype) else "unknown", name, size)
    name = "compound" if dtype.names else "array" if dtype.subdtype else dtype.name
    dtype = np.dtype([("values", dtype)]) if dtype.subdtype else dtype
    described = _description(dtype) if dtype.itemsize == size else f"|V{size}"
    return Hdf5Type(encoded, "records", name, size, repr(described), True)


def classify(stored: Any) -> Hdf5Type:
    return _classified(stored.encode())


def memory_type(stored: Any) -> Any:
    """The type in memory of stored numbers or records."""
    known = classify(stored)
    if known.kind == "records":
        return stored
    return h5t.py_create(stored.dtype.newbyteorder("<"))


def new_type(dtype: str) -> Any:
    """The HDF5 type for a dtype. As in Keras, bfloat16 and float8 are opaque bytes."""
    if dtype == "string":
        return h5t.py_create(h5py.string_dtype(), logical=True)
    is_opaque = dtype == "bfloat16" or dtype.startswith("float8")
    return h5t.py_create(np.dtype(f"V{ITEM_SIZES[dtype]}" if is_opaque else dtype), logical=True)


def string_buffer(stored: Any, items: list[bytes] | int) -> tuple[NDArray[Any], Any]:
    """An array of these strings, or of so many empty ones, and its type in memory."""
    is_variable = stored.is_variable_str()
    dtype = stored.dtype if is_variable else f"S{stored.get_size()}"
    array = np.zeros(items, dtype) if isinstance(items, int) else np.array(items, dtype)
    return array, h5t.py_create(dtype) if is_variable else stored


def fitted(stored: Any, longest: int) -> Any:
    """Widen a string type, if need be, to hold `longest` bytes."""
    stored = stored.copy()
    if not stored.is_variable_str() and longest > stored.get_size():
        stored.set_size(longest + (stored.get_strpad() == h5t.STR_NULLTERM))
    return stored


def plain(value: Any, file: Any, mark: str) -> object:
    """Convert a value that holds sequences or references to nested lists."""
    if isinstance(value, h5r.Reference):
        try:
            target = h5r.dereference(value, file)
            origin = target and f"{mark}:{h5o.get_info(target).addr}"
        except (OSError, KeyError, ValueError, RuntimeError):
            origin = None
        has_region = origin and isinstance(value, h5r.RegionReference)
        region = h5r.get_region(value, file).encode() if has_region else None
        return {"origin": origin or None, "region": region}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
        return value.tolist()
    if isinstance(value, np.ndarray | np.void):
        return [plain(item, file, mark) for item in value]  # type: ignore[union-attr]
    return value.item() if isinstance(value, np.generic) else value


def restored(
    items: list[Any], dtype: "np.dtype[Any]", refer: Callable[[str, Any], object]
) -> NDArray[Any]:
    """The reverse of `plain`, for a list of values. `refer` makes a reference to an origin."""
    array = np.zeros(len(items), dtype)
    if dtype.subdtype:
        for _ in dtype.shape:
            items = [inner for item in items for inner in item]
        return restored(items, dtype.base, refer).reshape(array.shape)
    if dtype.names:
        for number, name in enumerate(dtype.names):
            array[name] = restored([item[number] for item in items], dtype[name], refer)
        return array
    inner, reference = h5py.check_vlen_dtype(dtype), h5py.check_ref_dtype(dtype)
    for number, item in enumerate(items):
        if reference:
            region = item["region"] and h5s.decode(item["region"])
            item = (item["origin"] and refer(item["origin"], region)) or reference()
        array[number] = restored(item, inner, refer) if isinstance(inner, np.dtype) else item
    return array
