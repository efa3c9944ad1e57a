"""End this process if the library loops. It counts CPU time, so a slow disk does no harm."""

import signal

_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 1 << 20


def allow(nbytes: int = 0) -> None:
    """Start the clock again, for a step that handles this much data."""
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND)
