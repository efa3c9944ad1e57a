"""Write a new file. Plain datasets are only given room: the daemon streams their bytes."""

from typing import Any

import h5py
import msgspec
import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5o, h5p, h5r, h5s, h5t, h5z

from graftd_daemon.formats.hdf5.descriptions import (
    UNLIMITED,
    Attribute,
    Creation,
    Hdf5Storage,
    Shape,
)
from graftd_daemon.formats.hdf5.library import elements, sources, watchdog

_ORDERED = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
_VERSIONS = {0: "earliest", 1: "earliest", 2: "v108"}


def _space(shape: Shape | None, limits: Shape | None = None) -> Any:
    if not shape:
        return h5s.create(h5s.NULL if shape is None else h5s.SCALAR)
    most = limits and tuple(h5s.UNLIMITED if size == UNLIMITED else size for size in limits)
    return h5s.create_simple(tuple(shape), most)


def _settings(kind: Any, is_ordered: bool) -> Any:
    settings = h5p.create(kind)
    settings.set_obj_track_times(False)
    if is_ordered:
        settings.set_attr_creation_order(_ORDERED)
        if kind is not h5p.DATASET_CREATE:  # h5py's property classes raise on `!=`
            settings.set_link_creation_order(_ORDERED)
    return settings


def _apply(storage: Hdf5Storage, settings: Any, stored: Any) -> None:
    if storage.chunks:
        settings.set_chunk(storage.chunks)
    elif storage.is_compact:
        settings.set_layout(h5d.COMPACT)
    for code, flags, parameters in storage.filters:
        # Chunks are copied as they are, so the filter need not be installed.
        optional = 0 if h5z.filter_avail(code) else h5z.FLAG_OPTIONAL
        settings.set_filter(code, flags | optional, parameters)
    for external in storage.external:
        settings.set_external(*external)
    for here, file, name, there in storage.virtual or ():
        settings.set_virtual(h5s.decode(here), file, name, h5s.decode(there))
    if storage.fill is not None:
        settings.set_fill_value(np.frombuffer(storage.fill, stored.dtype))


def _literal(value: object, stored: Any) -> tuple[Any, Any, Any]:
    """An array, its type in memory, and its type in the file: `stored` if that holds it."""
    given = np.array(value, object)
    items = given.ravel().tolist()
    kind = stored and elements.classify(stored).kind
    if all(isinstance(item, bytes) for item in items) and (items or kind == "strings"):
        stored = elements.fitted(
            stored if kind == "strings" else elements.new_type("string"),
            max(map(len, items), default=0),
        )
        array, memory = elements.string_buffer(stored, items)
        return array.reshape(given.shape), memory, stored
    array = np.array(value)
    if array.dtype.kind == "f" and all(isinstance(item, int) for item in items) and items:
        array = np.array(value, np.uint64)
    if kind == "numbers":
        with np.errstate(all="ignore"):
            cast = array.astype(stored.dtype)
        is_rounded = cast.dtype.kind == "f" and (np.isfinite(cast) == np.isfinite(array)).all()
        if is_rounded or (cast == array).all():
            return cast, h5t.py_create(cast.dtype), stored
    return array, h5t.py_create(array.dtype), h5t.py_create(array.dtype, logical=True)


class NewFile:
    _file: Any
    _creations: list[Creation]

    def create(
        self,
        descriptor: int,
        creations: Any,
        places: dict[str, bytes],
        user_block: int,
        version: int,
    ) -> list[int | None]:
        """Make the file's objects, the root first. Return the offset of each that is reserved."""
        watchdog.allow(len(creations) * 1000)
        self._creations = msgspec.convert(creations, list[Creation])
        self._places, self._dangling = places, 0
        self._file = h5py.File(
            sources.Window(descriptor),
            "w",
            libver=(_VERSIONS.get(version, "v110"), "latest"),
            userblock_size=user_block or None,
            track_order=self._creations[0].is_ordered,
            rdcc_nbytes=0,
        )
        self._utf8 = h5p.create(h5p.LINK_CREATE)
        self._utf8.set_char_encoding(h5t.CSET_UTF8)
        return [None, *map(self._make, self._creations[1:])]

    def _make(self, new: Creation) -> int | None:
        watchdog.allow()
        root, link = self._file.id, None if new.path.isascii() else self._utf8
        if new.kind == "group":
            h5g.create(root, new.path, link, _settings(h5p.GROUP_CREATE, new.is_ordered))
        elif new.kind == "hard":
            root.links.create_hard(new.path, root, new.target, link)
        elif new.kind == "soft":
            root.links.create_soft(new.path, new.target, link)
        elif new.kind == "external":
            root.links.create_external(new.path, new.file, new.target, link)
        elif new.kind == "type":
            elements.decoded(new.type or b"").commit(root, new.path, link)
        else:
            stored = elements.decoded(new.type) if new.type else elements.new_type(new.dtype)
            storage = new.storage or Hdf5Storage()
            settings = _settings(h5p.DATASET_CREATE, new.is_ordered)
            _apply(storage, settings, stored)
            if new.reserve:
                settings.set_alloc_time(h5d.ALLOC_TIME_EARLY)
                settings.set_fill_time(h5d.FILL_TIME_NEVER)
            space = _space(new.shape, storage.limits)
            dataset = h5d.create(root, new.path, stored, space, settings, link)
            return dataset.get_offset() if new.reserve else None
        return None

    def write(self, path: bytes, starts: Shape, sizes: Shape, values: bytes | list[bytes]) -> None:
        """Write a box of numbers, records or strings into a dataset."""
        dataset = h5d.open(self._file.id, path)
        stored = dataset.get_type()
        if isinstance(values, list):
            array, memory = elements.string_buffer(stored, values)
        else:
            array, memory = np.frombuffer(values, np.uint8), elements.memory_type(stored)
        watchdog.allow(array.nbytes)
        dataset.write(*sources.selection(dataset, starts, sizes), array, memory)

    def _refer(self, origin: str, region: Any) -> object:
        if origin not in self._places:
            self._dangling += 1
            return None
        kind = h5r.DATASET_REGION if region else h5r.OBJECT
        return h5r.create(self._file.id, self._places[origin], kind, region)

    def _restored(self, packed: bytes, stored: Any) -> tuple[Any, Any]:
        watchdog.allow(len(packed) * 10)
        array = elements.restored(msgspec.msgpack.decode(packed), stored.dtype, self._refer)
        return array, h5t.py_create(stored.dtype)

    def write_items(self, path: bytes, packed: bytes) -> None:
        dataset = h5d.open(self._file.id, path)
        dataset.write(h5s.ALL, h5s.ALL, *self._restored(packed, dataset.get_type()))

    def copy(self, descriptor: int, identity: list[int], source: bytes, path: bytes) -> None:
        """Copy a dataset's written chunks, still compressed and with their checksums."""
        old, _ = sources.opened(descriptor, identity).dataset(source)
        new, places = h5d.open(self._file.id, path), list[Shape]()
        watchdog.allow(old.get_storage_size())
        if hasattr(old, "chunk_iter"):
            old.chunk_iter(lambda chunk: places.append(chunk.chunk_offset))
        else:
            places = [old.get_chunk_info(n).chunk_offset for n in range(old.get_num_chunks())]
        for place in places:
            watchdog.allow()
            skipped_filters, chunk = old.read_direct_chunk(place)
            new.write_direct_chunk(place, chunk, skipped_filters)

    def _attach(self, holder: Any, attribute: Attribute) -> None:
        stored, shape = attribute.type and elements.decoded(attribute.type), attribute.shape
        if attribute.packed is None:
            array, memory, stored = _literal(attribute.value, stored)
            shape = array.shape
        elif shape is not None and elements.classify(stored).kind == "items":
            array, memory = self._restored(attribute.packed, stored)
        else:
            array = np.frombuffer(attribute.packed, np.uint8)
            memory = array.size and elements.memory_type(stored)
        created = h5a.create(holder, attribute.name, stored, _space(shape))
        if shape is not None and 0 not in shape:
            created.write(array, memory)

    def finish(self) -> int:
        """Write the attributes, which may refer to anything, and close. Count null references."""
        for new in self._creations:
            holder = new.attributes and h5o.open(self._file.id, new.path)
            for attribute in new.attributes:
                watchdog.allow()
                try:
                    self._attach(holder, attribute)
                except Exception as error:
                    where = (attribute.name + b" of " + new.path).decode("utf-8", "replace")
                    error.add_note(f"the attribute {where}")
                    raise
        h5f.flush(self._file.id)
        self._file.close()
        self._creations = []
        return self._dangling
