"""What the daemon and the library's process tell each other of a file. Names are bytes."""

import socket
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from graftd_daemon.core.stored import Stored

Shape = tuple[int, ...]
UNLIMITED = -1
NO_FILTER = -1  # in a reply, in the place of an errno


class Hdf5Type(Stored, frozen=True, tag="Hdf5Type"):
    """An HDF5 type. Its `kind` says how values pass between the library and the daemon.

    numbers  as little-endian elements
    records  as the file's own bytes
    strings  as a list of bytes
    items    as nested lists in msgpack, where a reference is {"origin", "region"}
    unknown  not at all
    """

    encoded: bytes  # by H5Tencode
    kind: Literal["numbers", "records", "strings", "items", "unknown"]
    dtype: str
    size: int
    description: str = ""  # NumPy's, for records
    is_plain: bool = False  # the file's bytes are the elements, perhaps big-endian
    big_endian: bool = False


class Hdf5Storage(Stored, frozen=True, tag="Hdf5Storage"):
    chunks: Shape | None = None
    limits: Shape | None = None  # how far each axis may grow, if any may
    filters: tuple[tuple[int, int, Shape], ...] = ()  # code, flags and parameters
    fill: bytes | None = None
    is_compact: bool = False
    external: tuple[tuple[bytes, int, int], ...] = ()  # file, offset and size
    virtual: tuple[tuple[bytes, bytes, bytes, bytes], ...] | None = None


class Attribute(Struct, array_like=True, gc=False):
    """An attribute. `value` is a number, bytes or lists of them; any other is in `packed`."""

    name: bytes
    type: bytes | None  # encoded; None lets the value decide
    value: object = None
    shape: Shape | None = None
    packed: bytes | None = None
    is_known: bool = True


class Link(Struct, array_like=True, gc=False):
    """A group's member: a hard link's address, a soft one's target, or a file and a target."""

    name: bytes
    address: int | None
    target: bytes = b""
    file: bytes | None = None


class Object(Struct, array_like=True, gc=False):
    """A group (with links), a dataset (a type and a storage) or a named type (only a type)."""

    path: bytes
    attributes: list[Attribute]
    is_ordered: bool = False
    links: list[Link] | None = None
    type: int | None = None
    storage: int | None = None
    shape: Shape | None = None
    offset: int | None = None  # of its bytes, if they lie in one piece
    is_written: bool = False
    spilled: list[tuple[int, int]] = []  # ranges of the spill file that make up its values


class Survey(Struct):
    """All that a file holds: its objects by address, the root first."""

    objects: dict[int, Object]
    types: list[Hdf5Type]
    storages: list[Hdf5Storage]
    version: int


class Creation(Struct, array_like=True, gc=False):
    """One name in a new file."""

    kind: Literal["group", "dataset", "type", "hard", "soft", "external"]
    path: bytes
    attributes: list[Attribute] = []
    is_ordered: bool = False
    target: bytes = b""
    file: bytes = b""
    type: bytes | None = None  # encoded; None lets `dtype` decide
    dtype: str = ""
    shape: Shape | None = None
    storage: Hdf5Storage | None = None
    reserve: bool = False  # set its bytes aside, for the daemon to fill


def send(peer: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    body = msgspec.msgpack.encode(message)
    socket.send_fds(peer, [len(body).to_bytes(8, "little")], descriptors)
    peer.sendall(body)


def receive(peer: socket.socket) -> tuple[bytearray, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(peer, 8, 4)
    if len(header) < 8:
        raise EOFError
    body = bytearray(int.from_bytes(header, "little"))
    left = memoryview(body)
    while left:
        if not (count := peer.recv_into(left)):
            raise EOFError
        left = left[count:]
    return body, descriptors
