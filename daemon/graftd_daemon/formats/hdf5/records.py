"""What the tree of an HDF5 file holds besides tensors.

    layer            a group is a virtual directory
    |- .attrs        hidden: its attributes. Every group has this, so an empty one stays
    |- kernel        a dataset; `Traits.layout` says how it was stored
    `- alias         a link is tied to its target
       `- .link      hidden: present if the link is soft

Each object remembers its origin, so a save can tell what became of it whatever the edits were.
"""

from collections.abc import Mapping, Sequence

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Value
from graftd_daemon.formats.hdf5 import process
from graftd_daemon.formats.hdf5.descriptions import Hdf5Storage, Hdf5Type
from graftd_daemon.storage.sources import Extent
from graftd_protocol.errors import FormatError, from_os_error
from graftd_protocol.paths import Path

ATTRIBUTES = ".attrs"
LINK = ".link"

# The encodings of datasets that are not numbers, strings or records.
NULL = "null"  # it has no dataspace
ELSEWHERE = "external"  # its values are in other files, which are never opened
ITEMS = "hdf5"
UNKNOWN = "opaque"

_MOST_AT_ONCE = 4 << 20


def text_of(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def bytes_of(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeError:
        return text.encode("utf-8", "surrogatepass")


class Hdf5Origin(Stored, frozen=True, tag="Hdf5Origin"):
    mark: str  # stands for one version of one file
    address: int
    path: Path

    @property
    def key(self) -> str:
        return f"{self.mark}:{self.address}"


class Hdf5Layout(Stored, frozen=True, tag="Hdf5Layout"):
    origin: Hdf5Origin
    type: Hdf5Type
    shape: Shape
    storage: Hdf5Storage


class Hdf5Object(Stored, frozen=True, tag="Hdf5Object"):
    """The recipe of an `.attrs`. A copy's container has another `identity` than this."""

    origin: Hdf5Origin
    identity: int
    attribute_types: Mapping[str, bytes]
    members: tuple[str, ...] = ()
    is_ordered: bool = False


class Hdf5Link(Value, frozen=True, tag="Hdf5Link"):
    """A soft link's marker, or an unfollowed link: to nothing, another file or an encloser."""

    target: str
    file: str | None = None
    encloser: Hdf5Origin | None = None
    is_hard: bool = False

    def type_label(self) -> str:
        return "link"

    def describe(self) -> str:
        return f"<link to {self.target}{f' in {self.file}' if self.file else ''}>"


class Hdf5NamedType(Value, frozen=True, tag="Hdf5NamedType"):
    type: Hdf5Type

    def type_label(self) -> str:
        return "datatype"

    def describe(self) -> str:
        return f"<datatype {self.type.dtype}>"


class Hdf5Attribute(Value, frozen=True, tag="Hdf5Attribute"):
    """An attribute that no short literal can stand for."""

    type: bytes
    shape: Shape | None
    packed: bytes
    is_known: bool

    def type_label(self) -> str:
        return "attribute"

    def describe(self) -> str:
        return "<empty>" if self.shape is None else f"<attribute of shape {list(self.shape)}>"


class Hdf5Values(Elementwise, frozen=True, tag="Hdf5Values"):
    """Elements that the library must decompress, convert or fill in."""

    source: Extent
    path: bytes
    item_size: int
    origin: str
    is_written: bool  # false if it is all the fill value

    def inputs(self) -> Sequence[Data]:
        return (self.source,)

    def element_size(self) -> int:
        return self.item_size

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        step = max(_MOST_AT_ONCE // self.item_size, 1) * self.item_size
        try:
            for start in range(0, len(out), step):
                part = out[start : start + step]
                span = first + start // self.item_size, len(part) // self.item_size
                part[:] = process.ask(self.source, "read", self.path, *span, returns=memoryview)
        except FormatError as error:
            name = text_of(self.path).lstrip("/")
            raise FormatError(
                f"{name} cannot be read from {self.source.file.name}: {error}"
            ) from None
        except OSError as error:
            raise from_os_error(error, self.source.file.path) from None


def layout_of(tensor: AnyTensor) -> Hdf5Layout | None:
    layout = tensor.traits.layout
    return layout if isinstance(layout, Hdf5Layout) else None


def is_attributes(node: Node) -> bool:
    is_annotation = node.slot.role == "annotation"
    return (
        is_annotation and isinstance(node.value, Container) and node.value.type_name == "attributes"
    )


def is_link_marker(node: Node) -> bool:
    return node.slot.role == "annotation" and isinstance(node.value, Hdf5Link)
