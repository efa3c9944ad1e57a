"""Who is at the other end of a socket, and the second socket that passes shared memory.

asyncio's streams silently drop descriptors, which is why that one is served by a plain thread.
"""

import contextlib
import os
import socket
import struct
import sys
import threading

from graftd_daemon.rpc.startup import listen
from graftd_daemon.sessions.transfers import Offers
from graftd_protocol import locations

_TICKET_BYTES = 32


def identify(peer: socket.socket) -> tuple[int, int | None]:
    """The peer's user id, and its process id where the system tells."""
    if sys.platform == "linux":
        pid, user, _ = struct.unpack(
            "3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return user, pid
    return struct.unpack_from("2I", peer.getsockopt(0, 1, 76))[1], None  # LOCAL_PEERCRED


def umask_of(pid: int | None) -> int:
    """A client's present umask. Where the system does not tell, one that shares nothing."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    return 0o077


def _hand_over(peer: socket.socket, offers: Offers) -> None:
    with peer, contextlib.suppress(OSError):
        if identify(peer)[0] == os.getuid():
            peer.settimeout(5)
            blocks = offers.collect(peer.recv(_TICKET_BYTES).decode("ascii", "replace"))
            socket.send_fds(peer, [b"\n"], [block.descriptor for block in blocks])


def serve_memory(offers: Offers) -> socket.socket:
    """A client sends a ticket and gets descriptors. Shutting the returned socket down ends it."""
    listener = listen(locations.memory_socket_path())

    def accept() -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                peer = listener.accept()[0]
                threading.Thread(target=_hand_over, args=(peer, offers), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener
