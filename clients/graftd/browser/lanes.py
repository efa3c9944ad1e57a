"""Threads that wait for the daemon, so that the keyboard never does."""

import ctypes
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from graftd.transport.attachment import Attachment
from graftd.transport.connection import SharedConnection
from graftd_protocol.errors import CancelledError

Answer = TypeVar("Answer")
Post = Callable[[Callable[[], None]], None]  # runs a function on the keyboard's thread
_Job = tuple[int, Callable[[], Any], Callable[[Any], None]]


class Lane:
    """One thread's jobs, in order. Answers and errors are posted to the keyboard's thread."""

    def __init__(
        self, attachment: Attachment, post: Post, on_error: Callable[[Exception], None]
    ) -> None:
        self._attachment, self._post, self._on_error = attachment, post, on_error
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._round = 0
        self.waiting = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def add(self, job: Callable[[], Answer], then: Callable[[Answer], None]) -> None:
        self.waiting += 1
        self._jobs.put((self._round, job, then))

    def cancel(self) -> None:
        """Ask the daemon to stop the call that is under way. Its outcome is still delivered."""
        if self.waiting and isinstance(self._attachment.connection, SharedConnection):
            self._attachment.connection.cancel(self._thread)

    def interrupt(self) -> None:
        """Do as Ctrl-C does. A signal would reach only the keyboard's thread, not a Python line."""
        thread = self._thread.ident or 0
        stack = traceback.walk_stack(sys._current_frames()[thread])
        if any(frame.f_code.co_filename == "<py>" for frame, _ in stack):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
            )
        self.cancel()

    def drop(self) -> None:
        """Lose interest in all earlier jobs."""
        self._round += 1
        self.cancel()

    def replace(self, job: Callable[[], Answer], then: Callable[[Answer], None]) -> None:
        self.drop()
        self.add(job, then)

    def close(self) -> None:
        self.drop()
        self._jobs.put(None)

    def _deliver(self, number: int, outcome: Callable[[], None] | None) -> None:
        self.waiting -= 1
        if outcome and number == self._round:
            outcome()

    def _serve(self) -> None:
        while item := self._jobs.get():
            number, job, then = item
            try:
                outcome = partial(then, job()) if number == self._round else None
            except KeyboardInterrupt:
                outcome = partial(self._on_error, CancelledError("cancelled"))
            except Exception as error:
                outcome = partial(self._on_error, error)
            self._post(partial(self._deliver, number, outcome))
