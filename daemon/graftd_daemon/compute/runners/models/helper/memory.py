"""Tensors over the daemon's resident blocks, without a copy.

Host blocks are mapped copy-on-write, anew for each run. A device's blocks can only be shared for
writing, and a save reads them, so a guard stops any operation that would change one.
"""

import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graftd_daemon.compute.runners.models.requests import Memory, Weight
from graftd_protocol.device_memory import as_bytes, open_handle
from graftd_protocol.errors import DeviceError


def _open(block: Memory, descriptors: Sequence[int]) -> torch.Tensor:
    if block.descriptor is not None:
        mapped = mmap.mmap(descriptors[block.descriptor], block.nbytes, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapped, dtype=torch.uint8)
    assert block.handle is not None
    return as_bytes(open_handle(block.handle))


def _lies_in(tensor: object, blocks: list[torch.Tensor]) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    address = tensor.untyped_storage().data_ptr()
    return any(0 <= address - block.data_ptr() < block.nbytes for block in blocks)


class _WriteGuard(TorchDispatchMode):
    def __init__(self, blocks: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._blocks = blocks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            for index, argument in enumerate(func._schema.arguments):
                if not (argument.alias_info and argument.alias_info.is_write):
                    continue
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                targets = value if isinstance(value, list | tuple) else [value]
                if any(_lies_in(target, self._blocks) for target in targets):
                    raise DeviceError(
                        "this model changes its weights as it runs, so it cannot share those on "
                        "a device; `load --to cpu`, and run there"
                    )
        return func(*args, **kwargs)


class Blocks:
    def __init__(self, blocks: list[Memory], descriptors: Sequence[int]) -> None:
        self._all = [_open(block, descriptors) for block in blocks]
        self._writable = [raw for raw, b in zip(self._all, blocks, strict=True) if b.handle]
        # Where the models run. None if everything is in the host's shared memory.
        self.device = max(self._writable, key=len).device if self._writable else None
        if self.device and self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or the first GPU would get a context too

    def guard(self) -> AbstractContextManager[object]:
        return _WriteGuard(self._writable) if self._writable else nullcontext()

    def holds(self, tensor: torch.Tensor) -> bool:
        return _lies_in(tensor, self._all)

    def tensor(self, weight: Weight) -> torch.Tensor:
        storage = self._all[weight.block][weight.start : weight.start + weight.nbytes]
        elements = storage.view(getattr(torch, weight.dtype))
        offset = elements.storage_offset() + weight.offset
        return elements.as_strided(weight.shape, weight.strides, offset)
