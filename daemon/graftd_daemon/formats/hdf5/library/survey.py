"""Describe every object of a file. Only hard links are followed, so no other file is opened."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, BinaryIO

import google_crc32c
import msgspec
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t

from graftd_daemon.core.limits import MAX_NODES
from graftd_daemon.core.tensor.strings import masked, varint
from graftd_daemon.formats.hdf5.descriptions import (
    UNLIMITED,
    Attribute,
    Hdf5Storage,
    Hdf5Type,
    Link,
    Object,
    Shape,
    Survey,
)
from graftd_daemon.formats.hdf5.library import elements, sources, watchdog

_MOST_LISTED_NUMBERS = 1024
_STRINGS_AT_ONCE = 4096


def names(descriptor: int, identity: list[int]) -> list[bytes]:
    """The names of a file's objects, in the order of h5py's `visit`."""
    found: list[bytes] = []

    def note(name: bytes) -> None:
        found.append(name)
        if len(found) % 1000 == 0:
            watchdog.allow()

    h5o.visit(sources.opened(descriptor, identity).file.id, note)
    return found


def _storage(dataset: Any, settings: Any, space: Any, known: Hdf5Type) -> dict[str, Any]:
    layout, fields = settings.get_layout(), dict[str, Any]()
    if layout == h5d.CHUNKED:
        fields["chunks"] = settings.get_chunk()
        fields["filters"] = tuple(
            settings.get_filter(n)[:3] for n in range(settings.get_nfilters())
        )
    elif layout == h5d.COMPACT:
        fields["is_compact"] = True
    elif layout == h5d.VIRTUAL:
        fields["virtual"] = tuple(
            (
                settings.get_virtual_vspace(n).encode(),
                settings.get_virtual_filename(n).encode("utf-8", "surrogateescape"),
                settings.get_virtual_dsetname(n).encode("utf-8", "surrogateescape"),
                settings.get_virtual_srcspace(n).encode(),
            )
            for n in range(settings.get_virtual_count())
        )
    elif count := settings.get_external_count():
        fields["external"] = tuple(map(settings.get_external, range(count)))
    if (limits := space.get_simple_extent_dims(True)) != space.shape:
        fields["limits"] = tuple(UNLIMITED if n == h5s.UNLIMITED else n for n in limits)
    has_fill = settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if has_fill and known.kind in ("numbers", "records") and not dataset.dtype.subdtype:
        fill = np.zeros(1, dataset.dtype)
        settings.get_fill_value(fill)
        fields["fill"] = fill.tobytes()
    return fields


class _Surveyor:
    def __init__(self, file: Any, mark: str, spill: BinaryIO) -> None:
        self._file, self._mark, self._spill = file, mark, spill
        self._types: dict[bytes, int] = {}
        self._storages: dict[tuple[Any, ...], int] = {}
        self.survey = Survey({}, [], [], file.get_create_plist().get_version()[0])

    def visit_all(self) -> None:
        pending = [(h5o.get_info(self._file).addr, b"/")]
        for address, path in pending:
            if address in self.survey.objects:
                continue
            watchdog.allow()
            try:
                found = self.survey.objects[address] = self._object(path)
            except Exception as error:
                error.add_note(f"{path.decode('utf-8', 'replace')} is damaged")
                raise
            for link in found.links or ():
                if link.address is not None:
                    pending.append((link.address, path.rstrip(b"/") + b"/" + link.name))

    def _object(self, path: bytes) -> Object:
        handle = h5o.open(self._file, path)
        settings = handle.get_create_plist()
        is_named_type = isinstance(handle, h5t.TypeID)
        by_creation = not is_named_type and bool(settings.get_attr_creation_order())
        index = int(by_creation)
        attributes = [
            self._attribute(h5a.open(handle, index=number, index_type=index))
            for number in range(h5a.get_num_attrs(handle))
        ]
        found = Object(path, attributes, by_creation)
        if isinstance(handle, h5g.GroupID):
            found.is_ordered = bool(settings.get_link_creation_order())
            found.links = self._links(handle, found.is_ordered)
        elif is_named_type:
            found.type = self._type_number(handle)
        else:
            with sources.decompressing(handle, path):
                self._dataset(handle, settings, found)
        return found

    def _links(self, group: Any, by_creation: bool) -> list[Link]:
        seen: list[tuple[bytes, int, int]] = []
        group.links.iterate(
            lambda name, info: seen.append((name, info.type, info.u)),
            info=True,
            idx_type=int(by_creation),
        )
        watchdog.allow(len(seen) * 100)
        links = []
        for name, kind, address in seen:
            if not name or b"/" in name or name == b".":
                raise ValueError(f"it has a member called {name!r}")
            if kind == h5l.TYPE_HARD:
                links.append(Link(name, address))
            elif kind == h5l.TYPE_SOFT:
                links.append(Link(name, None, group.links.get_val(name)))
            else:
                file, target = group.links.get_val(name)
                links.append(Link(name, None, target, file))
        return links

    def _type_number(self, stored: Any) -> int:
        known = elements.classify(stored)
        if known.encoded not in self._types:
            self._types[known.encoded] = len(self._types)
            self.survey.types.append(known)
        return self._types[known.encoded]

    def _dataset(self, dataset: Any, settings: Any, found: Object) -> None:
        stored, space = dataset.get_type(), dataset.get_space()
        found.type, found.shape = self._type_number(stored), space.shape
        known = self.survey.types[found.type]
        fields = _storage(dataset, settings, space, known)
        found.storage = self._storages.setdefault(tuple(fields.items()), len(self._storages))
        if found.storage == len(self.survey.storages):
            self.survey.storages.append(Hdf5Storage(**fields))
        if found.shape is None or "virtual" in fields or "external" in fields:
            return
        count = prod(found.shape)
        if known.kind in ("strings", "items") and count > MAX_NODES * 10:
            raise ValueError(f"it claims to have {count:,} elements of varying length")
        if known.kind == "strings":
            found.spilled = self._spill_strings(dataset, stored, found.shape)
        elif known.kind == "items":
            watchdog.allow(count * 100)
            read = partial(dataset.read, h5s.ALL, h5s.ALL)
            found.spilled = [self._put(self._items(dataset, found.shape, read))]
        elif "chunks" in fields or dataset.get_storage_size():
            found.is_written = True
            found.offset = (
                dataset.get_offset() if known.is_plain and set(fields) <= {"fill"} else None
            )

    def _put(self, content: bytes) -> tuple[int, int]:
        return self._spill.tell(), self._spill.write(content)

    def _spill_strings(self, dataset: Any, stored: Any, shape: Shape) -> list[tuple[int, int]]:
        """Copy strings to the spill file, laid out as `core.tensor.strings` reads them."""
        lengths, crc, start = bytearray(), 0, self._spill.tell()
        step = max(min(_STRINGS_AT_ONCE, (4 << 20) // stored.get_size()), 1)
        for first in range(0, prod(shape), step):
            watchdog.allow()
            for starts, sizes in sources.boxes(shape, first, min(first + step, prod(shape))):
                array, memory = elements.string_buffer(stored, prod(sizes))
                dataset.read(*sources.selection(dataset, starts, sizes), array, memory)
                items = [item or b"" for item in array.tolist()]
                crc = google_crc32c.extend(crc, np.array(list(map(len, items)), "<u4").tobytes())
                lengths += b"".join(varint(len(item)) for item in items)
                self._spill.writelines(items)
        text = start, self._spill.tell() - start
        return [self._put(bytes(lengths) + masked(crc).to_bytes(4, "little")), text]

    def _items(self, holder: Any, shape: Shape, read: Callable[[Any, Any], None]) -> bytes:
        array = np.zeros(prod(shape), holder.dtype)
        if array.size:
            read(array, h5t.py_create(holder.dtype))
        return msgspec.msgpack.encode(elements.plain(array, self._file, self._mark))

    def _attribute(self, attribute: Any) -> Attribute:
        stored, shape = attribute.get_type(), attribute.shape
        known = elements.classify(stored)
        found = Attribute(attribute.name, known.encoded, None, shape, b"", known.kind != "unknown")
        if shape is None or not found.is_known:
            return found
        count = prod(shape)
        if known.kind == "items":
            found.packed = self._items(attribute, shape, attribute.read)
            return found
        if known.kind == "strings":
            array, memory = elements.string_buffer(stored, count)
        else:
            memory = elements.memory_type(stored)
            array = np.zeros(count * memory.get_size(), np.uint8)
        if count:
            attribute.read(array, memory)
        is_number = known.kind == "numbers" and not known.dtype.startswith("complex")
        is_listed = known.kind == "strings" or (is_number and count <= _MOST_LISTED_NUMBERS)
        if is_listed and (count or shape == (0,)):
            array = array.view(known.dtype) if is_number else array
            found.value, found.packed = array.reshape(shape).tolist(), None
        else:
            found.packed = array.tobytes()
        return found


def survey(descriptor: int, spill_descriptor: int, identity: list[int], mark: str) -> Survey:
    """Describe a file, spilling values of varying length. `mark` starts references' origins."""
    with open(spill_descriptor, "wb", closefd=False) as spill:
        surveyor = _Surveyor(sources.opened(descriptor, identity).file.id, mark, spill)
        surveyor.visit_all()
    return surveyor.survey
