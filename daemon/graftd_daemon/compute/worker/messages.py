"""What the daemon and its worker send each other: a length, then msgpack."""

import socket
from typing import Any, Literal

import msgspec

BUFFER_BYTES = 16 << 20

Kernel = Literal[
    "elementwise.evaluate",
    "low_rank.update",
    "scans.reduce",
    "devices.describe",
    "devices.allocate",
    "devices.upload",
    "devices.download",
    "devices.release",
    "devices.lend",
]


def send(peer: socket.socket, message: object) -> None:
    body = msgspec.msgpack.encode(message)
    peer.sendall(len(body).to_bytes(4, "little") + body)


def _exactly(peer: socket.socket, count: int) -> bytes:
    received = b""
    while len(received) < count:
        chunk = peer.recv(count - len(received), socket.MSG_WAITALL)
        if not chunk:
            raise EOFError
        received += chunk
    return received


def receive(peer: socket.socket) -> Any:
    return msgspec.msgpack.decode(_exactly(peer, int.from_bytes(_exactly(peer, 4), "little")))
