"""The worker process. It ends when the daemon does, since that closes its standard input."""

import mmap
import os
import socket
import threading
import traceback
import warnings
from collections.abc import Callable

import torch

from graftd_daemon.compute.worker import messages
from graftd_daemon.compute.worker.kernels import devices, elementwise, low_rank, scans
from graftd_protocol.device_memory import first_line
from graftd_protocol.errors import DeviceError, Error

_KERNELS: dict[messages.Kernel, Callable[..., object]] = {
    "elementwise.evaluate": elementwise.evaluate,
    "low_rank.update": low_rank.update,
    "scans.reduce": scans.reduce,
    "devices.describe": devices.describe,
    "devices.allocate": devices.allocate,
    "devices.upload": devices.upload,
    "devices.download": devices.download,
    "devices.release": devices.release,
    "devices.lend": devices.lend,
}


def _run(kernel: messages.Kernel, buffer: torch.Tensor, params: dict[str, object]) -> list[object]:
    """An error's code or 0, its message or the result, and whether this process must be ended."""
    try:
        with torch.no_grad():
            return [0, _KERNELS[kernel](buffer, **params), False]
    except Error as error:
        return [error.code, str(error), False]
    except (torch.OutOfMemoryError, MemoryError) as error:
        return [DeviceError.code, f"out of memory; `unload` frees some. {str(error)[:200]}", False]
    except Exception as error:
        traceback.print_exc()
        cause = first_line(error)
        if lost := devices.lost():
            outcome = "what was resident on any device is dropped, and the session is intact"
            return [DeviceError.code, f"{lost} failed ({cause}); {outcome}", True]
        if "CUDA" in cause:  # such as a GPU that is full, or that another process has to itself
            return [DeviceError.code, f"the GPU refused: {cause}", False]
        return [Error.code, f"torch could not do that: {cause}", False]


def _serve(peer: socket.socket, descriptor: int) -> None:
    buffer = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
    os.close(descriptor)
    torch.set_num_threads(1)  # the daemon runs one chunk on each core
    with peer:
        try:
            while True:
                kernel, params = messages.receive(peer)
                messages.send(peer, _run(kernel, buffer, params))
        except (OSError, EOFError):
            pass
        finally:
            devices.finish(buffer)


def main() -> None:
    warnings.simplefilter("ignore")
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        peer, buffer = descriptors
        threading.Thread(target=_serve, args=(socket.socket(fileno=peer), buffer)).start()
    os._exit(0)


if __name__ == "__main__":
    main()
