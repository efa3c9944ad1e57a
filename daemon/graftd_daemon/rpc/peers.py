"""Who is at the other end of a socket, and the second socket that passes shared memory.

asyncio's streams silently drop descriptors, which is why that one is served without them.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys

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


async def _hand_over(peer: socket.socket, offers: Offers) -> None:
    with peer, contextlib.suppress(OSError):
        if identify(peer)[0] == os.getuid():
            async with asyncio.timeout(5):
                ticket = await asyncio.get_running_loop().sock_recv(peer, _TICKET_BYTES)
            blocks = offers.collect(ticket.decode("ascii", "replace"))
            socket.send_fds(peer, [b"\n"], [block.descriptor for block in blocks])


def serve_memory(offers: Offers) -> asyncio.Task[None]:
    """Serve descriptors of shared memory in return for tickets, until the task is cancelled."""
    listener, loop = listen(locations.memory_socket_path()), asyncio.get_running_loop()
    listener.setblocking(False)

    async def accept() -> None:
        with listener:
            async with asyncio.TaskGroup() as peers:
                while True:
                    try:
                        peer, _ = await loop.sock_accept(listener)
                        peers.create_task(_hand_over(peer, offers))
                    except OSError:  # there is no descriptor to spare just now
                        await asyncio.sleep(0.1)

    return loop.create_task(accept())
