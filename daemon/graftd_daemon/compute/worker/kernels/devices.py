"""Keep bytes on a device, and let other processes at them."""

import mmap
import os
from typing import Any

import torch

from graftd_daemon.compute.worker.kernels.operands import held, resident
from graftd_daemon.storage import system
from graftd_protocol import gpus
from graftd_protocol.device_memory import Conveyor, cuda_handle
from graftd_protocol.errors import DeviceError, HandleError

_conveyors: dict[int, Conveyor] = {}  # by the address of a channel's buffer
_handles: dict[int, dict[str, Any]] = {}
_used: set[torch.device] = set()  # the GPUs on which this process has had a context
# The shared memory behind each block on `cpu:N`, which stands in for a GPU.
_descriptors: dict[int, int] = {}


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise DeviceError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise DeviceError(f"tensors can be loaded to cpu or cuda, not to {name}")
    if not torch.cuda.is_available():
        built = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise DeviceError(f"cannot use {name}: the daemon's torch {torch.__version__} {built}")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise DeviceError(f"there is no {name}: the daemon sees {gpus.seen(count)}")
    return torch.device("cuda", device.index or 0)


def describe(_: torch.Tensor, name: str, uuid: str | None) -> list[Any]:
    """The device's full name here, and its memory if it has its own."""
    if uuid is not None:
        if uuid not in (uuids := gpus.visible() or []):
            raise DeviceError(
                f"your {name} is GPU-{uuid}, and the daemon was started where it sees only "
                f"{gpus.seen(len(uuids))}. `graftd daemon stop`, and start it where it sees both "
                "yours and those, or give this job a daemon of its own with GRAFTD_HOME"
            )
        name = f"cuda:{uuids.index(uuid)}"
    device = _device(name)
    total = None if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory
    return [str(device), total]


def allocate(buffer: torch.Tensor, number: int, name: str, nbytes: int) -> None:
    if (device := _device(name)).type == "cuda":
        resident[number] = torch.empty(nbytes, dtype=torch.uint8, device=device)
        _used.add(device)
    else:
        _descriptors[number] = descriptor = system.shared_memory(nbytes)
        resident[number] = torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)


def lost() -> torch.device | None:
    """A GPU whose context has failed for good, as after an illegal access or an ECC error."""
    for device in list(_used):
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return device
    return None


def upload(buffer: torch.Tensor, number: int, copies: list[list[int]]) -> None:
    """Wait for the last call's copies, and start these. The daemon reads on meanwhile."""
    block = held(number)
    if buffer.data_ptr() not in _conveyors:
        _conveyors[buffer.data_ptr()] = Conveyor(buffer, block.device)
    parts = ((at, block[start : start + nbytes]) for at, start, nbytes in copies)
    _conveyors[buffer.data_ptr()].send(parts)


def finish(buffer: torch.Tensor) -> None:
    """Let go of the buffer of a channel that has closed."""
    if conveyor := _conveyors.pop(buffer.data_ptr(), None):
        conveyor.close()


def download(buffer: torch.Tensor, number: int, start: int, nbytes: int) -> None:
    buffer[:nbytes].copy_(held(number)[start : start + nbytes])


def release(_: torch.Tensor, number: int) -> None:
    _handles.pop(number, None)
    if (descriptor := _descriptors.pop(number, None)) is not None:
        os.close(descriptor)
    block = resident.pop(number, None)
    if block is not None and block.is_cuda:
        with torch.cuda.device(block.device):  # or it would make a context on the first GPU
            del block
            torch.cuda.empty_cache()


def lend(_: torch.Tensor, number: int) -> dict[str, Any]:
    """What `open_handle` takes. The error's message is a clause that says why there is none."""
    block = held(number)
    if not block.is_cuda:
        file = f"/proc/{os.getpid()}/fd/{_descriptors[number]}"
        if not os.path.exists(file):
            raise DeviceError("this system has no /proc")
        return {"torch": str(torch.__version__), "file": file}
    if number not in _handles:
        try:
            _handles[number] = cuda_handle(block)
        except HandleError as error:
            raise DeviceError(str(error)) from None
    return _handles[number]
