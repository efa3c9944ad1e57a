"""Bring the storages of a `fetch` to a device.

Those that are resident on one are lent by a handle. That is writable by everyone who holds it, so
they are copied unless the caller asks for aliases. The rest come through a small pinned window.
"""

import contextlib
import mmap
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch

from graftd.api.tensors import Receiver, collected, storages_of
from graftd.transport.attachment import Attachment
from graftd_protocol.device_memory import Conveyor, as_bytes, first_line, open_handle
from graftd_protocol.errors import DeviceError, Error, HandleError

Json = dict[str, Any]


def _target(device: Any) -> torch.device:
    try:
        target = torch.device(device)
        if target.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} sees no GPU in this process")
        found = torch.empty(0, device=target).device
    except (RuntimeError, AssertionError) as error:
        raise DeviceError(f"cannot use {device}: {first_line(error)}") from None
    return target if target.type == "cpu" else found


def _end_loan(descriptor: int, device: torch.device, pid: int) -> None:
    try:
        if device.type == "cuda" and pid == os.getpid():
            torch.cuda.synchronize(device)  # kernels may still be reading the memory
    finally:
        os.close(descriptor)


def _borrow(handle: Json, descriptor: int) -> torch.UntypedStorage:
    """Open a block. The daemon keeps it until the last tensor on it is gone."""
    storage = open_handle(handle)
    ending = weakref.finalize(storage, _end_loan, os.dup(descriptor), storage.device, os.getpid())
    ending.atexit = False
    return storage


def _parts(
    copies: list[list[int]], starts: list[int], targets: dict[int, torch.Tensor]
) -> Iterator[tuple[int, torch.Tensor]]:
    """Cut ranges of a block at the borders of its storages."""
    for at, start, nbytes in copies:
        first, last = (bisect_right(starts, place) for place in (start, start + nbytes - 1))
        for own in starts[first - 1 : last]:
            skip = max(start - own, 0)
            yield at + own + skip - start, targets[own][skip : start + nbytes - own]


def _download(
    attachment: Attachment, number: int, descriptor: int, targets: dict[int, torch.Tensor]
) -> None:
    """Fill the storages that start at these offsets. The daemon reads while the device copies."""
    if not (starts := sorted(targets)):
        return
    window = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
    with contextlib.closing(Conveyor(window, targets[starts[0]].device)) as conveyor:
        is_done = False
        while not is_done:
            reply = attachment.call("graftd/download", {"download": number})
            conveyor.send(_parts(reply["copies"], starts, targets))
            is_done = reply["done"]


def _receive(
    attachment: Attachment, fetched: Json, device: torch.device, alias: bool
) -> list[torch.Tensor]:
    made: list[dict[int, torch.Tensor]] = [{} for _ in fetched["blocks"]]
    with collected(fetched) as descriptors:
        pairs = list(zip(fetched["blocks"], descriptors, strict=True))
        lent = [block["cuda"] and _borrow(block["cuda"], descriptor) for block, descriptor in pairs]
        for number, start, nbytes in fetched["regions"]:
            if not nbytes or start in made[number]:
                continue
            if lent[number] is None:
                made[number][start] = torch.empty(nbytes, dtype=torch.uint8, device=device)
                continue
            # A storage of its own, or saving one small tensor would write the whole block.
            raw = as_bytes(lent[number][start : start + nbytes])
            is_there = raw.device == device or (raw.is_cpu and device.type == "cpu")
            made[number][start] = raw if alias and is_there else raw.to(device, copy=True)
        for (block, descriptor), targets in zip(pairs, made, strict=True):
            if block["download"] is not None:
                _download(attachment, block["download"], descriptor, targets)
    storages = storages_of(fetched, device, lambda number, start, _: made[number][start])
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return storages


def _attempt(
    attachment: Attachment, params: Json, device: torch.device, alias: bool
) -> tuple[Json, Receiver]:
    fetched = attachment.ask("fetch", params | {"windowed": True})
    try:
        storages = _receive(attachment, fetched, device, alias)
        return fetched, Receiver(fetched, device, alias, storages)
    finally:
        for block in fetched["blocks"]:
            if block["download"] is not None and attachment.connection:
                with contextlib.suppress(Error):
                    stop = {"download": block["download"], "stop": True}
                    attachment.connection.call("graftd/download", stop)


def fetch_to(
    attachment: Attachment, params: Json, device: Any, alias: bool
) -> tuple[Json, Receiver]:
    """The result of a `fetch`, and what builds its tensors on the device."""
    target = _target(device)
    try:
        # `cpu:N` stands in for a GPU.
        if target.type != "cuda" and (target.type != "cpu" or target.index is None):
            fetched = attachment.ask("fetch", params)
            return fetched, Receiver(fetched, target, alias)
        try:
            return _attempt(attachment, params | {"cuda": True}, target, alias)
        except HandleError as error:
            kind = "are no aliases, and " if alias else ""
            attachment.on_warning(f"resident tensors {kind}were copied through the host: {error}")
        return _attempt(attachment, params, target, alias)
    except torch.OutOfMemoryError:
        pass  # raised below, once the traceback no longer holds what did fit
    raise DeviceError(f"out of memory on {target}; fetch a smaller part")
