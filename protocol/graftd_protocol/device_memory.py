"""Both ends of a device's memory: copying into it from a window, and sharing it by a handle.

This imports torch, so it is for programs, the worker and the model helper, and not the daemon.
"""

import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from graftd_protocol.errors import HandleError

_PORTABLE = 1  # pinned for every GPU's context
# A process that closes a handle counts down in this file, and goes on quietly if there is none.
_NO_COUNTER = b"/graftd-keeps-count"


class Conveyor:
    """Copies to a device from a window of shared memory, whose halves are filled in turn."""

    def __init__(self, window: torch.Tensor, device: torch.device) -> None:
        self._window, self._device = window, device
        self.is_pinned = device.type == "cuda" and self._succeeds(
            lambda runtime: runtime.cudaHostRegister(window.data_ptr(), window.nbytes, _PORTABLE)
        )

    def _succeeds(self, call: Callable[[Any], Any]) -> bool:
        """Call the runtime on a spare thread: a refusal would fail this thread's next kernel."""

        def on_device() -> bool:
            torch.cuda.set_device(self._device)  # or it would make a context on the first GPU
            return int(call(torch.cuda.cudart())) == 0  # type: ignore[no-untyped-call]

        with ThreadPoolExecutor(1) as spare:
            return spare.submit(on_device).result()

    def send(self, copies: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Wait for the other half's copies, and start filling tensors from these offsets."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        for at, target in copies:
            target.copy_(self._window[at : at + target.nbytes], non_blocking=self.is_pinned)

    def close(self) -> None:
        """Wait for the last copies, and unpin the window so that it can be unmapped."""
        try:
            self.send(())
        finally:
            if self.is_pinned:
                self.is_pinned = False
                self._succeeds(lambda runtime: runtime.cudaHostUnregister(self._window.data_ptr()))


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _uuid(device: int | torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def cuda_handle(block: torch.Tensor) -> dict[str, Any]:
    """A handle as plain data, which any number of processes may open while the block lives.

    torch's own count of a handle's users never falls if one is killed or does not open it, and
    then the memory is never freed. So that count is ended here, and the daemon keeps its own.
    """
    torch.cuda.synchronize(block.device)  # so the handle needs no event
    try:
        shared = block.untyped_storage()._share_cuda_()  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # as on WSL2
        raise HandleError(f"the driver gives no handle ({first_line(error)})") from None
    _, memory, nbytes, offset, counter, counter_offset, event, _ = shared
    torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
    fields = [memory, nbytes, offset, _NO_COUNTER, 0, event, False]
    return {"torch": str(torch.__version__), "uuid": _uuid(block.device), "handle": fields}


def open_handle(handle: dict[str, Any]) -> torch.UntypedStorage:
    """Another process's block, for reading and writing. One on `cpu:N` is named by a `file`."""
    if handle["torch"] != str(torch.__version__):
        raise HandleError(f"the daemon has torch {handle['torch']}, not {torch.__version__}")
    try:
        if "file" in handle:
            with open(handle["file"], "r+b") as file:
                mapped = mmap.mmap(file.fileno(), 0)
            return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
        uuids = [_uuid(index) for index in range(torch.cuda.device_count())]
        if handle["uuid"] not in uuids:
            raise HandleError(f"this process does not see GPU-{handle['uuid']}")
        index = uuids.index(handle["uuid"])
        storage: torch.UntypedStorage = torch.UntypedStorage._new_shared_cuda(
            index, *handle["handle"]
        )
    except (OSError, RuntimeError) as error:
        raise HandleError(f"the handle does not open ({first_line(error)})") from None
    return storage


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
