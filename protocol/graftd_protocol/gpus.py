"""The GPUs that a process sees, by UUID. Each process may number them differently."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from uuid import UUID

from graftd_protocol.errors import DeviceError
from graftd_protocol.units import counted

_NO_DEVICE = 100


def visible() -> list[str] | None:
    """Their UUIDs in this process's order, or None without NVIDIA's driver. This starts CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if failure := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return [] if failure == _NO_DEVICE else None
    # Only the newer call tells the slices of one GPU apart.
    uuid_of = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    found = []
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), index) or uuid_of(uuid, device):
            return None
        found.append(str(UUID(bytes=uuid.raw)))
    return found


@cache
def _visible_to_a_child(*settings: str | None) -> list[str] | None:
    """Starting CUDA in a user's program would fix its choice of GPUs, and break its forks."""
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return None if done.returncode else done.stdout.split()


def identify(name: str) -> str | None:
    """The UUID of what this process calls `cuda` or `cuda:N`, if the driver can tell."""
    kind, colon, digits = name.partition(":")
    if kind != "cuda" or (colon and not digits.isdecimal()):
        return None
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        found, index = visible(), int(digits or torch.cuda.current_device())
    else:
        settings = map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))
        found, index = _visible_to_a_child(*settings), int(digits or 0)
    if found is not None and index >= len(found):
        raise DeviceError(f"there is no {name}: this process sees {seen(len(found))}")
    return None if found is None else found[index]


def seen(count: int) -> str:
    """A number of GPUs, with the setting that limits it."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    cause = "" if setting is None else f", with CUDA_VISIBLE_DEVICES={setting}"
    return counted(count, "GPU") + cause


if __name__ == "__main__":
    if (uuids := visible()) is None:
        sys.exit(1)
    print(*uuids)
