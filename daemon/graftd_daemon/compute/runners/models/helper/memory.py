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
from graftd_protocol.errors import DeviceError


def _open(block: Memory, descriptors: Sequence[int]) -> mmap.mmap | torch.UntypedStorage:
    if block.descriptor is not None:
        return mmap.mmap(descriptors[block.descriptor], block.nbytes, access=mmap.ACCESS_COPY)
    assert block.handle is not None
    if "file" in block.handle:
        with open(block.handle["file"], "r+b") as file:
            return mmap.mmap(file.fileno(), block.nbytes)
    uuids = [
        str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())
    ]
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared_cuda(
        uuids.index(block.handle["uuid"]), *block.handle["handle"]
    )
    return storage


def _as_bytes(source: mmap.mmap | torch.UntypedStorage) -> torch.Tensor:
    if isinstance(source, mmap.mmap):
        return torch.frombuffer(source, dtype=torch.uint8)
    return torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)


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
        self._all = [_as_bytes(_open(block, descriptors)) for block in blocks]
        self._writable = [raw for raw, b in zip(self._all, blocks, strict=True) if b.handle]
        # Where the models run. None if everything is in the host's shared memory.
        self.device = max(self._writable, key=len).device if self._writable else None

    def guard(self) -> AbstractContextManager[object]:
        return _WriteGuard(self._writable) if self._writable else nullcontext()

    def holds(self, tensor: torch.Tensor) -> bool:
        return _lies_in(tensor, self._all)

    def tensor(self, weight: Weight) -> torch.Tensor:
        storage = self._all[weight.block][weight.start : weight.start + weight.nbytes]
        elements = storage.view(getattr(torch, weight.dtype))
        offset = elements.storage_offset() + weight.offset
        return elements.as_strided(weight.shape, weight.strides, offset)
