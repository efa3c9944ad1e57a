"""What every kind of server gives: a range of an object with its version, and perhaps a listing."""

import asyncio
from typing import NamedTuple

from graftd_daemon.storage.remote.waits import RateLimit

STALL_SECONDS = 30


class Answer(NamedTuple):
    start: int
    content: bytes | memoryview
    size: int  # of the whole object
    version: str  # empty if the server gives none
    mark: str = ""  # what graftd wrote it with, if it did


class Store:
    """A server. `name` is a bucket, or the checkpoint for one opening of which this was made."""

    advice = ""  # for a refusal

    def __init__(self, name: str) -> None:
        self.name = name
        self.limit = RateLimit()
        self.turns = asyncio.Semaphore(64)  # each request under way takes a descriptor

    async def get(self, name: str, start: int, end: int) -> Answer:
        raise NotImplementedError

    def files(self, folder: str) -> list[str] | None:
        """A folder's names, with a / after each folder's. None if the server cannot say."""
        return None

    def has_moved(self) -> bool | None:
        """Whether the name now means another snapshot. None if it has no snapshots."""
        return None
