"""Tensors of byte strings, in TensorFlow's layout whichever format they came from.

The one part holds every length as a varint, a checksum of the lengths, then every string.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import Data, inline
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Encoded, Shape, dense
from graftd_protocol.errors import FormatError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

STRING = "string"
RECORDS = "records"  # elements of one length; the first setting is their NumPy description
_MOST_PRINTED = 16 << 20


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(out) + bytes((number,))


def read_varint(buffer: bytes, position: int) -> tuple[int, int]:
    """Read a varint. Returns the number and the position after it."""
    number = 0
    for index, byte in enumerate(buffer[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise FormatError("a stored length is damaged")


def masked(crc: int) -> int:
    """A CRC-32C in the form in which TensorFlow stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def over(data: Data, shape: Shape) -> Encoded:
    return Encoded(fresh(), STRING, STRING, shape, (dense(data, "uint8", (data.nbytes,)),))


def pack(items: Sequence[bytes], shape: Shape) -> Encoded:
    import google_crc32c

    crc = google_crc32c.value(b"".join(len(item).to_bytes(4, "little") for item in items))
    lengths = b"".join(varint(len(item)) for item in items)
    return over(inline(b"".join((lengths, masked(crc).to_bytes(4, "little"), *items))), shape)


def unpack(tensor: Encoded) -> Iterator[bytes]:
    data = contents(tensor.parts[0])
    header, position, lengths = data.read(0, 10 * tensor.count), 0, []
    for _ in range(tensor.count):
        length, position = read_varint(header, position)
        lengths.append(length)
    position += 4
    if position + sum(lengths) != data.nbytes:
        raise FormatError("the lengths in a tensor of strings are damaged")
    for length in lengths:
        yield data.read(position, length)
        position += length


def to_array(tensor: Encoded) -> "NDArray[Any]":
    import numpy as np

    return np.fromiter(unpack(tensor), object, tensor.count).reshape(tensor.shape)


def record_type(tensor: Encoded) -> "np.dtype[Any]":
    from ast import literal_eval

    from numpy.lib.format import descr_to_dtype

    dtype: np.dtype[Any] = descr_to_dtype(literal_eval(str(tensor.settings[0])))
    return dtype


def small_array(tensor: Encoded) -> "NDArray[Any] | None":
    """The strings or records of a tensor, if it has those and they are few enough to print."""
    import numpy as np

    if tensor.encoding not in (STRING, RECORDS) or tensor.nbytes > _MOST_PRINTED:
        return None
    if tensor.encoding == STRING:
        return to_array(tensor)
    raw = contents(tensor.parts[0]).read()
    return np.frombuffer(raw, record_type(tensor)).reshape(tensor.shape)
