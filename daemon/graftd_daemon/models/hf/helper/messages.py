"""The frames between the daemon and a helper: a body, then any number of descriptors."""

import socket
import struct
from collections.abc import Sequence

_HEADER = struct.Struct("<QI")


def send(channel: socket.socket, body: bytes, descriptors: Sequence[int] = ()) -> None:
    channel.sendall(_HEADER.pack(len(body), len(descriptors)) + body)
    for descriptor in descriptors:  # one at a time, since a message holds only a few hundred
        socket.send_fds(channel, [b"d"], [descriptor])


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    length, count = _HEADER.unpack(_read(channel, _HEADER.size))
    body = _read(channel, length)
    return body, [each for _ in range(count) for each in socket.recv_fds(channel, 1, 1)[1]]


def _read(channel: socket.socket, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (part := channel.recv(length - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return bytes(data)
