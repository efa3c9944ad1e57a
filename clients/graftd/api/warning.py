"""The daemon's notes about harm, as Python warnings."""

import sys
import threading
import warnings
from types import FrameType


class CheckpointWarning(UserWarning):
    """A call succeeded, but something may not load, is stale, did not follow or was lost."""


def _is_internal(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("graftd", "contextlib")


class PendingWarnings(threading.local):
    """A thread's warnings, held until its call ends, since a filter may make one an exception."""

    def __init__(self) -> None:
        self._texts: list[str] = []

    def add(self, *texts: str) -> None:
        self._texts += texts

    def issue(self) -> None:
        """Issue each pending warning once, at the line of the program that called graftd."""
        texts, self._texts = dict.fromkeys(self._texts), []
        frame, level = sys._getframe(), 1
        while frame.f_back and _is_internal(frame):
            frame, level = frame.f_back, level + 1
        for text in texts:
            warnings.warn(text, CheckpointWarning, stacklevel=level)
