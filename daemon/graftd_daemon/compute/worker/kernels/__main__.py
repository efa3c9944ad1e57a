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
    "devices.share": devices.share,
    "devices.lend": devices.lend,
}


def _run(kernel: messages.Kernel, buffer: torch.Tensor, params: dict[str, object]) -> list[object]:
    try:
        with torch.no_grad():
            return [0, _KERNELS[kernel](buffer, **params)]
    except Error as error:
        return [error.code, str(error)]
    except (torch.OutOfMemoryError, MemoryError) as error:
        return [DeviceError.code, f"out of memory; `unload` frees some. {str(error)[:200]}"]
    except Exception as error:
        traceback.print_exc()
        if "CUDA error" in str(error):  # the context is lost for good, so start afresh
            os._exit(1)
        return [Error.code, f"torch could not do that: {str(error).partition(chr(10))[0]}"]


def _serve(peer: socket.socket, descriptor: int) -> None:
    buffer = torch.frombuffer(mmap.mmap(descriptor, messages.BUFFER_BYTES), dtype=torch.uint8)
    os.close(descriptor)
    torch.set_num_threads(1)  # the daemon runs one chunk on each core
    with peer:
        try:
            while True:
                kernel, params = messages.receive(peer)
                messages.send(peer, _run(kernel, buffer, params))
        except (OSError, EOFError):
            pass


def main() -> None:
    warnings.simplefilter("ignore")
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        peer, buffer = descriptors
        threading.Thread(target=_serve, args=(socket.socket(fileno=peer), buffer)).start()
    os._exit(0)


if __name__ == "__main__":
    main()
