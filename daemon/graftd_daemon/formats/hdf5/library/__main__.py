"""Serve the daemon's calls on standard input, one at a time, until it goes away."""

import contextlib
import importlib
import os
import resource
import select
import signal
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from graftd_daemon.formats.hdf5 import descriptions
from graftd_daemon.formats.hdf5.library import build, sources, survey, watchdog

_MOST_MEMORY = 12 << 30  # a chunk may have 4 GiB; a damaged length may ask for anything
_KEEP_FILES_SECONDS = 2

_NEW_FILE = build.NewFile()
_CALLS: dict[str, Callable[..., object]] = {
    "names": survey.names,
    "survey": survey.survey,
    "read": sources.read,
    "create": _NEW_FILE.create,
    "write": _NEW_FILE.write,
    "write_items": _NEW_FILE.write_items,
    "copy": _NEW_FILE.copy,
    "finish": _NEW_FILE.finish,
}


def _answer(body: bytearray, descriptors: list[int]) -> tuple[int, str, Any]:
    name, arguments = msgspec.msgpack.decode(body)
    try:
        watchdog.allow()
        return 0, "", _CALLS[name](*descriptors, *arguments)
    except Exception as error:
        failure, sources.Window.failure = sources.Window.failure, 0
        if isinstance(error, sources.MissingFilterError) and not failure:
            return descriptions.NO_FILTER, str(error), None
        reason = error.args[-1] if error.args else type(error).__name__
        return failure, ": ".join([*getattr(error, "__notes__", ()), str(reason)]), None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # more compression filters, if the user has them
    daemon = socket.socket(fileno=0)
    with contextlib.suppress(EOFError, OSError):
        while True:
            if not select.select([daemon], [], [], _KEEP_FILES_SECONDS)[0]:
                sources.close_all()
            descriptions.send(daemon, _answer(*descriptions.receive(daemon)))
    os._exit(0)  # the library would flush its files through an interpreter that is gone


main()
