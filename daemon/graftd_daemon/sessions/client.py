"""A connected program, as sessions see it."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graftd_daemon.core.tree.node import Node
    from graftd_daemon.sessions.session import Session
    from graftd_daemon.sessions.transfers import Download, Upload
    from graftd_protocol.paths import Path

Notify = Callable[[str, dict[str, object]], None]

_numbers = itertools.count(1)


@dataclass
class Read:
    node: "Node"
    reloads: int  # of its session at the time
    digest: str | None = None


class Client:
    def __init__(self, notify: Notify, pid: int | None = None) -> None:
        self.id = next(_numbers)
        self.author = f"client {self.id}"
        self.program = ""
        self.pid = pid
        self.notify = notify  # safe to call from any thread, and never waits
        self.uploads: dict[int, Upload] = {}
        self.downloads: dict[int, Download] = {}
        # Each node as it last fetched it, oldest first: what it puts may be computed from these.
        self.reads: dict[Session, dict[Path, Read]] = {}
        # The objects that it was only given descriptions of, and where they were, by handle.
        self.opaque: dict[str, tuple[Path, Node]] = {}
        self._salt = os.urandom(8).hex()  # a handle means nothing on another connection

    def handle_for(self, path: "Path", node: "Node") -> str:
        """Remember an object, so that the client can assign it back."""
        handle = f"{self._salt}-{id(node):x}-{hash(path):x}"
        self.opaque[handle] = path, node
        return handle
