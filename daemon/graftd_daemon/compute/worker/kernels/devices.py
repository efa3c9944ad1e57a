"""Keep bytes on a device, and let other processes at them."""

import mmap
import os
from typing import Any

import torch

from graftd_daemon.compute.worker.kernels.operands import held, resident
from graftd_daemon.storage import system
from graftd_protocol.errors import DeviceError

# Kept mapped for good: unmapping memory that CUDA has pinned would leave it a stale address.
_pinned: dict[int, torch.Tensor] = {}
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
    if (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"there is no {name}: the daemon sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", device.index or 0)


def describe(_: torch.Tensor, name: str) -> list[Any]:
    """The device's full name, and its memory if it has its own."""
    device = _device(name)
    total = None if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory
    return [str(device), total]


def allocate(buffer: torch.Tensor, number: int, name: str, nbytes: int) -> None:
    if (device := _device(name)).type == "cuda":
        resident[number] = torch.empty(nbytes, dtype=torch.uint8, device=device)
    else:
        _descriptors[number] = descriptor = system.shared_memory(nbytes)
        resident[number] = torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)


def upload(buffer: torch.Tensor, number: int, start: int, nbytes: int) -> None:
    target = held(number)
    if target.is_cuda and buffer.data_ptr() not in _pinned:
        # Pinned memory copies at the bus's full speed. If pinning is refused, copies still work.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        runtime.cudaHostRegister(buffer.data_ptr(), buffer.numel(), 0)
        _pinned[buffer.data_ptr()] = buffer
    target[start : start + nbytes].copy_(buffer[:nbytes])


def download(buffer: torch.Tensor, number: int, start: int, nbytes: int) -> None:
    buffer[:nbytes].copy_(held(number)[start : start + nbytes])


def release(_: torch.Tensor, number: int) -> None:
    block = resident.pop(number, None)
    if number in _descriptors:
        os.close(_descriptors.pop(number))
    if block is not None and block.is_cuda:
        del block
        torch.cuda.ipc_collect()  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()


def share(_: torch.Tensor, number: int) -> dict[str, Any] | None:
    """A CUDA IPC handle as plain data, or None where there can be none.

    The GPU is named by its UUID, since each process may number the GPUs differently.
    """
    block = held(number)
    if not block.is_cuda:
        return None
    torch.cuda.synchronize(block.device)
    try:
        _index, *handle = block.untyped_storage()._share_cuda_()  # type: ignore[no-untyped-call]
    except RuntimeError:  # cudaMallocAsync, WSL2, or expandable segments in a container
        return None
    uuid = str(torch.cuda.get_device_properties(block.device).uuid)
    return {"uuid": uuid, "torch": str(torch.__version__), "handle": handle}


def lend(buffer: torch.Tensor, number: int) -> dict[str, Any] | None:
    """Like `share`, and for a block on `cpu:N` the file through which it can be mapped."""
    if held(number).is_cuda:
        return share(buffer, number)
    file = f"/proc/{os.getpid()}/fd/{_descriptors[number]}"
    return {"file": file} if os.path.exists(file) else None
