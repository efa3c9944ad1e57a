"""Protocol buffers have no signature, so they are told apart by the fields that they start with."""

import re

from graftd_daemon.core.tensor.strings import read_varint
from graftd_daemon.formats.api import Candidate
from graftd_protocol.errors import FormatError

_OP = re.compile(rb"[A-Za-z_][\w.>-]*\Z")
_DEVICES = (b"CPU", b"GPU", b"TPU")
_PRINTABLE = re.compile(rb"[^\x00-\x08\x0e-\x1f]*\Z")
_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+"
_TEXT_GRAPH = re.compile(_COMMENTS + rb"(?:node|versions|library)\s*:?\s*[{<\[]")
_TEXT_MESSAGE = re.compile(_COMMENTS + rb"(?:\w+: *\S+\s+)*+\w+ \{\n")


def _glimpse(raw: bytes) -> tuple[list[tuple[int, bytes]], bool]:
    """The first fields, of which the last may be cut short; and whether all of them were valid."""
    found, at = list[tuple[int, bytes]](), 0
    try:
        while at < len(raw):
            tag, at = read_varint(raw, at)
            if tag < 8 or tag & 7 not in (0, 1, 2, 5):
                return found, False
            size, at = (4 if tag & 4 else 8, at) if tag & 1 else read_varint(raw, at)
            size = size if tag & 7 else 0
            found.append((tag, raw[at : at + size]))
            at += size
    except FormatError:
        return found, len(raw) - at < 10
    return found, True


def graphdef(candidate: Candidate) -> bool:
    fields = _glimpse(candidate.head)[0]
    node = next((value for tag, value in fields if tag == 0x0A), None)
    if node is None or fields[0][0] not in (0x0A, 0x12, 0x18, 0x22):
        return False
    parts = dict(_glimpse(node)[0])
    name, op = parts.get(0x0A), parts.get(0x12, b"")
    # An ONNX node has its operation where a NodeDef has its device.
    is_onnx = bool(re.match(rb"[A-Z]\w*\Z", parts.get(0x22, b""))) and parts[0x22] not in _DEVICES
    return bool(name and _PRINTABLE.match(name) and _OP.match(op) and not is_onnx)


def text(candidate: Candidate) -> bool:
    return bool(_TEXT_GRAPH.match(candidate.head))


def onnx(candidate: Candidate) -> bool:
    fields = _glimpse(candidate.head)[0]
    tags = [tag for tag, _ in fields]
    before = fields[: tags.index(0x3A)] if 0x3A in tags else fields
    if tags[:1] == [0x08] and 0x3A in tags and candidate.path.endswith(".onnx"):
        return True
    return (
        tags[:1] == [0x08]
        and tags.count(0x08) == 1
        and all(tag in (0x08, 0x12, 0x1A, 0x22, 0x28, 0x32, 0x42, 0x72) for tag, _ in before)
        and all(_PRINTABLE.match(value) for tag, value in before if tag < 0x40)
        and (0x3A in tags or tags[-1] == 0x32 or candidate.path.endswith(".onnx"))
    )


def other_kind(candidate: Candidate) -> str | None:
    """Say what kind of protocol buffer a file is, given that it is not a graph."""
    fields, is_valid = _glimpse(candidate.head)
    tags = [tag for tag, _ in fields]
    is_named_so = candidate.path.endswith((".pb", ".onnx", ".meta", ".pbtxt", ".caffemodel"))
    if not _TEXT_MESSAGE.match(candidate.head):
        if not (tags and is_valid and (is_named_so or (tags[0] < 0x20 and tags[1:]))):
            return None
        if tags[:2] == [0x08, 0x12] and fields[1][1][:1] in (b"\n", b"\x12"):
            return "this is a SavedModel, not a frozen GraphDef; open its folder, or freeze it"
        if tags[0] == 0x0A and candidate.path.endswith(".meta"):
            return (
                "this is a MetaGraphDef, not a frozen GraphDef; open its checkpoint, or freeze it"
            )
    return "this is a protobuf of another kind: neither a GraphDef nor an ONNX model"
