"""A small process that kills the daemon if it was told to stop and has not.

Python runs a signal's handler only with the GIL, which a request may hold. The interpreter's C
handler still writes the signal's number to a pipe, and this process reads that pipe. Each byte
there sets a deadline, and the pipe's end means that the daemon has gone.
"""

import contextlib
import os
import select
import signal
import sys

_GRACE_SECONDS = 4
_COMMIT_GRACE_SECONDS = 30
_COMMITTING = b"\0"


class Watchdog:
    """The daemon's handle on the watchdog process. It must be made on the main thread."""

    def __init__(self) -> None:
        import subprocess  # which the process itself does without

        theirs, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=theirs, start_new_session=True)
        os.close(theirs)
        signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)

    def stopping(self, committing: bool = False) -> None:
        """Start the countdown. It is longer if files are being replaced."""
        with contextlib.suppress(OSError):
            os.write(self._pipe, _COMMITTING if committing else bytes([signal.SIGTERM]))


def _watch(daemon: int) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    grace = None
    while select.select([0], [], [], grace)[0]:
        if not (heard := os.read(0, 4096)):
            return
        grace = max(grace or 0, _COMMIT_GRACE_SECONDS if _COMMITTING in heard else _GRACE_SECONDS)
    if os.getppid() == daemon:
        os.kill(daemon, signal.SIGKILL)
        print(f"daemon {daemon} did not stop in {grace} seconds, and was killed", file=sys.stderr)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
