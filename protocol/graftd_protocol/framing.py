"""The Language Server Protocol's framing: headers, a blank line, then a body."""

from graftd_protocol.errors import FrameError

MAX_HEADER_BYTES = 8192
MAX_REQUEST_BYTES = 64 << 20


def header(length: int, packed: bool) -> bytes:
    content_type = b"Content-Type: application/msgpack\r\n" if packed else b""
    return b"Content-Length: %d\r\n%s\r\n" % (length, content_type)


def parse_header(block: bytes) -> tuple[int, bool]:
    """Return the body's length, and whether the body is msgpack."""
    length, packed = None, False
    for line in block.lower().split(b"\r\n"):
        name, _, value = line.partition(b":")
        value = value.strip()
        if name == b"content-length":
            if not value.isdigit() or len(value) > 18:
                raise FrameError(f"malformed frame: Content-Length is {value[:40]!r}, not a count")
            length = int(value)
        elif name == b"content-type":
            packed = value.startswith(b"application/msgpack")
    if length is None:
        raise FrameError("malformed frame: it must start with 'Content-Length: N' and a blank line")
    return length, packed
