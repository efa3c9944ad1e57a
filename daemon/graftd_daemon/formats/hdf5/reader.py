"""The library's survey of a file, as a tree."""

import posixpath
import re
import tempfile
from collections.abc import Callable
from functools import cached_property
from itertools import count
from math import prod

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.limits import MAX_DEPTH, MAX_NODES
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Data, inline, join, swapped
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Traits, dense
from graftd_daemon.core.tree.build import build, from_python, nested
from graftd_daemon.core.tree.node import ANNOTATION, NO_CHILDREN, Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats.hdf5 import process, records
from graftd_daemon.formats.hdf5.descriptions import Attribute, Hdf5Type, Link, Object, Survey
from graftd_daemon.formats.hdf5.records import (
    Hdf5Attribute,
    Hdf5Layout,
    Hdf5Link,
    Hdf5NamedType,
    Hdf5Object,
    Hdf5Origin,
    Hdf5Values,
    text_of,
)
from graftd_daemon.formats.hdf5.rows import user_block_size
from graftd_daemon.formats.hdf5.rules import Hdf5File
from graftd_daemon.storage.sources import Extent, SourceFile, truncated
from graftd_protocol.errors import FormatError
from graftd_protocol.paths import Path

_MOST_SOFT_LINKS = 16  # in a row, as in the library
_TRUNCATED = re.compile(r"truncated file: eof = \d+, .*stored_eof = (\d+)")
_MOST_REPEATED = MAX_NODES // 20


def _decoded(value: object) -> object:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return text_of(value) if isinstance(value, bytes) else value


def _attribute_node(attribute: Attribute) -> Node:
    if attribute.packed is None:
        return from_python(_decoded(attribute.value), None)
    described = attribute.type or b"", attribute.shape, attribute.packed, attribute.is_known
    return Node(Hdf5Attribute(*described))


def _free(name: str, taken: dict[str, Node]) -> str:
    while name in taken:
        name += "~"
    return name


class _Lifter:
    def __init__(
        self, source: Extent, survey: Survey, spill: int, mark: str, guard: Callable[[Data], Data]
    ) -> None:
        self._source, self._survey, self._spill_descriptor = source, survey, spill
        self._mark, self._guard = mark, guard
        self._root = next(iter(survey.objects))
        self._ranks = count()
        self._tensors: dict[int, AnyTensor] = {}
        self._attributes: dict[int, Node] = {}
        self._members: dict[int, dict[bytes, Link]] = {}
        self._enclosing: set[int] = set()
        self._repeats = 0

    @cached_property
    def _spill(self) -> SourceFile:
        return SourceFile(self._source.file.path, self._spill_descriptor)

    def tree(self, conventions: Hdf5File) -> Node:
        if self._survey.objects[self._root].links is None:
            raise FormatError("it is damaged: its root is not a group")
        container = Container("dict", fresh(), "/", recipe=conventions)
        return Node(container, self._node(self._root, ()).children)

    def _origin(self, address: int) -> Hdf5Origin:
        path = text_of(self._survey.objects[address].path)
        return Hdf5Origin(self._mark, address, tuple(filter(None, path.split("/"))))

    def _resolved(self, group: int, link: Link, budget: list[int]) -> int | None:
        if link.address is not None or link.file is not None or not budget[0]:
            return link.address
        budget[0] -= 1
        address: int | None = self._root if link.target.startswith(b"/") else group
        for name in link.target.split(b"/"):
            if address is not None and name not in (b"", b"."):
                if address not in self._members:
                    links = self._survey.objects[address].links or ()
                    self._members[address] = {link.name: link for link in links}
                step = self._members[address].get(name)
                address = self._resolved(address, step, budget) if step else None
        return address

    def _linked(self, group: int, link: Link, path: Path) -> Node:
        address, target = self._resolved(group, link, [_MOST_SOFT_LINKS]), text_of(link.target)
        if address is None:
            file = None if link.file is None else text_of(link.file)
            return Node(Hdf5Link(target, file), NO_CHILDREN, next(self._ranks))
        if address in self._enclosing:
            origin = self._origin(address)
            target = target or posixpath.join("/", *origin.path)
            loop = Hdf5Link(target, None, origin, link.address is not None)
            return Node(loop, NO_CHILDREN, next(self._ranks))
        node = self._node(address, path)
        if link.address is not None:
            return node
        children = dict(node.children)
        marker = Node(Hdf5Link(target), NO_CHILDREN, next(self._ranks), ANNOTATION)
        children[_free(records.LINK, children)] = marker
        return replace(node, children=children)

    def _node(self, address: int, path: Path) -> Node:
        found, rank = self._survey.objects[address], next(self._ranks)
        self._repeats += address in self._attributes or address in self._tensors
        if len(path) > MAX_DEPTH // 2 or self._repeats > _MOST_REPEATED:
            raise FormatError("its groups are nested too deeply, or linked too many times")
        value: AnyTensor | Hdf5NamedType | None = None
        children: dict[str, Node] = {}
        attributes = found.attributes
        if found.links is not None:
            progress.current().advance()
            self._enclosing.add(address)
            for link in found.links:
                name = text_of(link.name)
                children[name] = self._linked(address, link, (*path, name))
            self._enclosing.remove(address)
        else:
            stored = self._survey.types[found.type or 0]
            if found.storage is None:
                value = Hdf5NamedType(stored)
            else:
                stored, attributes = _with_stated_dtype(stored, attributes)
                if address not in self._tensors:
                    self._tensors[address] = self._tensor(address, found, stored)
                value = self._tensors[address]
        if attributes or not isinstance(value, AnyTensor):
            if address not in self._attributes:
                self._attributes[address] = self._attributes_node(address, attributes, children)
            own = replace(self._attributes[address], rank=rank, slot=ANNOTATION)
            children[_free(records.ATTRIBUTES, children)] = own
        return Node(value, children or NO_CHILDREN, rank if value else 0)

    def _attributes_node(
        self, address: int, attributes: list[Attribute], members: dict[str, Node]
    ) -> Node:
        identity, types = fresh(), {text_of(a.name): a.type or b"" for a in attributes}
        is_ordered = self._survey.objects[address].is_ordered
        known = Hdf5Object(self._origin(address), identity, types, tuple(members), is_ordered)
        container = Container("dict", identity, None, "attributes", known)
        return build(container, (nested(text_of(a.name), _attribute_node(a)) for a in attributes))

    def _tensor(self, address: int, found: Object, stored: Hdf5Type) -> AnyTensor:
        storage, shape = self._survey.storages[found.storage or 0], found.shape or ()
        origin = self._origin(address)
        traits = Traits(layout=Hdf5Layout(origin, stored, shape, storage))
        nbytes = prod(shape) * stored.size
        if nbytes >= 2**63 or max(shape, default=0) >= 2**63:
            raise FormatError(f"{text_of(found.path)} has the impossible shape {list(shape)}")
        if found.shape is None or storage.external or storage.virtual is not None:
            encoding = records.NULL if found.shape is None else records.ELSEWHERE
            return Encoded(fresh(), encoding, stored.dtype, shape, (), (), traits)
        if stored.kind == "unknown":
            return Encoded(fresh(), records.UNKNOWN, stored.dtype, shape, (), (), traits)
        data = self._guard(self._data(found, stored, nbytes, origin))
        if stored.kind == "numbers":
            return dense(data, stored.dtype, shape, traits=traits)
        by_kind = {"strings": strings.STRING, "records": strings.RECORDS, "items": records.ITEMS}
        parts = (dense(data, "uint8", (data.nbytes,)),)
        settings = (stored.description,) if stored.description else ()
        return Encoded(fresh(), by_kind[stored.kind], stored.dtype, shape, parts, settings, traits)

    def _data(self, found: Object, stored: Hdf5Type, nbytes: int, origin: Hdf5Origin) -> Data:
        source = self._source
        if found.spilled:
            return join([self._spill.extent(*span) for span in found.spilled])
        if found.offset is None:
            return Hdf5Values(nbytes, source, found.path, stored.size, origin.key, found.is_written)
        if found.offset + nbytes > source.nbytes:
            raise FormatError(f"{text_of(found.path)} is damaged: it lies outside the file")
        data = source.part(found.offset, nbytes)
        return swapped(data, dtypes.word_size(stored.dtype)) if stored.big_endian else data


def _with_stated_dtype(
    stored: Hdf5Type, attributes: list[Attribute]
) -> tuple[Hdf5Type, list[Attribute]]:
    """Give opaque bytes the dtype that an attribute states, as Keras stores bfloat16."""
    if stored.dtype.startswith("void"):
        for stated in attributes:
            dtype = str(_decoded(stated.value))
            is_narrow = dtype == "bfloat16" or dtype in dtypes.FLOAT8
            if stated.name == b"dtype" and is_narrow and dtypes.ITEM_SIZES[dtype] == stored.size:
                rest = [attribute for attribute in attributes if attribute is not stated]
                return replace(stored, kind="numbers", dtype=dtype, description=""), rest
    return stored, attributes


def _explained(error: FormatError, source: Extent) -> FormatError:
    if match := _TRUNCATED.search(str(error)):
        return truncated(int(match[1]), source.nbytes)
    if "already open for write" in str(error):
        return FormatError(
            "a program is writing it, or died while it was; wait, or run `h5clear -s` on a copy"
        )
    if "is damaged" in str(error):
        return error
    return FormatError(f"it is truncated or damaged: {error}")


def names(source: Extent) -> list[str]:
    try:
        return list(map(text_of, process.ask(source, "names", returns=list[bytes])))
    except FormatError as error:
        raise _explained(error, source) from None


def tree_of(source: Extent, guard: Callable[[Data], Data] = lambda data: data) -> Node:
    """Read an HDF5 file's tree. `guard` may add a checksum to each dataset's bytes."""
    mark = f"{source.nbytes:x}-{source.file.stamp.modified:x}"
    with tempfile.TemporaryFile() as spill:
        try:
            survey = process.ask(source, "survey", mark, files=[spill.fileno()], returns=Survey)
        except FormatError as error:
            raise _explained(error, source) from None
        start = user_block_size(source)
        user_block = source.part(0, start) if start else inline(b"")
        tops = {text_of(link.name) for link in next(iter(survey.objects.values())).links or ()}
        conventions = Hdf5File(user_block, survey.version, "vars" in tops)
        return _Lifter(source, survey, spill.fileno(), mark, guard).tree(conventions)
