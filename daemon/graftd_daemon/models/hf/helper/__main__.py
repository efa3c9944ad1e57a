"""The helper's main loop, and the limits that it sets on itself before it reads any config."""

import gc
import importlib
import os
import resource
import select
import socket
import sys
import threading
import traceback
import warnings
from typing import Any, NoReturn

import msgspec

from graftd_daemon.models.hf.helper import messages
from graftd_protocol.errors import Error, InternalError

_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "critical",
    "USE_HUB_KERNELS": "0",
}
_NETWORK_EVENTS = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"}


def _refuse_network(event: str, _: tuple[object, ...]) -> None:
    if event in _NETWORK_EVENTS:
        raise PermissionError("graftd does not let transformers use the network")


def _refuse_code(*_: object, **__: object) -> NoReturn:
    raise PermissionError("graftd does not run the code that comes with a model")


def _exit_with_daemon(channel: socket.socket) -> None:
    hangup = select.poll()
    hangup.register(channel, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def _import_confined(memory_bytes: int) -> None:
    os.environ.update(_SETTINGS)
    warnings.simplefilter("ignore")
    sys.addaudithook(_refuse_network)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # the package that fetches kernels
    from transformers import dynamic_module_utils

    # Every route to a model's own code passes through this function.
    dynamic_module_utils.get_cached_module_file = _refuse_code
    importlib.import_module("graftd_daemon.models.hf.helper.meta_model")
    if memory_bytes:
        allowed = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if allowed == resource.RLIM_INFINITY or allowed > memory_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, allowed))


def _answer(body: bytes, descriptors: list[int]) -> bytes:
    try:
        module, name, fields = msgspec.msgpack.decode(body, type=tuple[str, str, msgspec.Raw])
        kind: Any = getattr(importlib.import_module(module), name)
        request = msgspec.msgpack.decode(fields, type=kind)
        return msgspec.msgpack.encode([0, request.answer(descriptors)])
    except Error as error:
        return msgspec.msgpack.encode([error.code, str(error)])
    except Exception as error:
        traceback.print_exc()
        return msgspec.msgpack.encode([InternalError.code, f"{type(error).__name__}: {error}"])
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def main(memory_bytes: int) -> None:
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that no prompt reads from the channel
    threading.Thread(target=_exit_with_daemon, args=[channel], daemon=True).start()
    try:
        gc.disable()  # importing makes millions of objects and no garbage
        _import_confined(memory_bytes)
        gc.freeze()
        gc.enable()
    except Exception as error:
        messages.send(channel, f"{type(error).__name__}: {error}".encode())
        return
    messages.send(channel, b"")
    while True:
        try:
            messages.send(channel, _answer(*messages.receive(channel)))
        except (EOFError, ConnectionError):
            os._exit(0)


main(int(sys.argv[1]))
