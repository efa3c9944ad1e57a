"""The program that runs regular expressions for `patterns`. It imports nothing of graftd's.

A request is (operation, pattern, replacement, names), and a reply is (problem, results). Both are
marshalled, since names may hold lone surrogates, and preceded by their length in eight bytes.
"""

import contextlib
import marshal
import re
import resource
import signal
import sys
from typing import IO, Any

_MOST_BYTES = 512 << 20


def send(stream: IO[bytes], message: Any) -> None:
    body = marshal.dumps(message)
    stream.write(len(body).to_bytes(8, "little") + body)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read one message. Raises EOFError if the other side has ended."""
    return marshal.loads(stream.read(int.from_bytes(stream.read(8), "little")))


def _apply(operation: str, pattern: str, replacement: str, names: list[str]) -> list[Any]:
    compiled = re.compile(pattern)
    if operation == "sub":
        return [compiled.sub(replacement, name) for name in names]
    matches = compiled.search if operation == "search" else compiled.fullmatch
    return [matches(name) is not None for name in names]


def _serve(seconds: float) -> None:
    with contextlib.suppress(ValueError, OSError):  # it is already lower, or this is macOS
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    # The timer's signal ends this process, so it cannot spin on after the daemon was killed.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while True:
        request = receive(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            send(sys.stdout.buffer, (None, _apply(*request)))
        except MemoryError:
            send(sys.stdout.buffer, (f"it needs more than {_MOST_BYTES >> 20} MiB of memory", []))
        except (re.error, IndexError, OverflowError, RecursionError, ValueError) as error:
            send(sys.stdout.buffer, (str(error), []))


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve(float(sys.argv[1]))
