"""Tensors over the daemon's memory.

Host memory is mapped copy-on-write: it costs no copy, and a write changes only this process's
view. A CUDA IPC handle is writable by everyone who holds it, so it is copied on the device unless
the caller asks for an alias.
"""

import hashlib
import mmap
import os
import socket
import warnings
from typing import Any

import torch

from graftd.api.values import HandleError
from graftd.transport import launch
from graftd_protocol import locations, wire
from graftd_protocol.errors import DaemonError, DeviceError, UsageError


def _collect(ticket: str, count: int) -> list[int]:
    peer = launch.try_connect(locations.memory_socket_path())
    descriptors: list[int] = []
    if peer is not None:
        with peer:
            peer.sendall(ticket.encode())
            descriptors = socket.recv_fds(peer, 1, count)[1]
    if len(descriptors) != count:
        for descriptor in descriptors:
            os.close(descriptor)
        raise DaemonError("the daemon's shared memory could not be collected; try again")
    return descriptors


def _open_handle(shared: dict[str, Any]) -> torch.Tensor:
    count = torch.cuda.device_count()
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    if shared["torch"] != str(torch.__version__) or shared["uuid"] not in uuids:
        raise HandleError
    index = uuids.index(shared["uuid"])
    try:
        storage = torch.UntypedStorage._new_shared_cuda(index, *shared["handle"])
    except RuntimeError as error:
        raise HandleError from error
    return torch.empty(0, dtype=torch.uint8, device=f"cuda:{index}").set_(storage)


def _target(device: Any) -> torch.device:
    try:
        target = torch.device("cpu" if device is None else device)
        if target.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} sees no GPU in this process")
        return torch.empty(0, device=target).device
    except (RuntimeError, AssertionError) as error:
        raise DeviceError(f"cannot use {device}: {str(error).splitlines()[0]}") from None


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"torch {torch.__version__} has no dtype {name}")
    return dtype


class Receiver:
    def __init__(self, fetched: dict[str, Any], device: Any, alias: bool) -> None:
        self._device = _target(device)
        self._views = fetched["views"]
        hosted = [block for block in fetched["blocks"] if block["cuda"] is None]
        descriptors = _collect(fetched["ticket"], len(hosted)) if hosted else []
        try:
            maps = [
                mmap.mmap(descriptor, block["bytes"], access=mmap.ACCESS_COPY)
                for descriptor, block in zip(descriptors, hosted, strict=True)
            ]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        blocks = [_open_handle(b["cuda"]) if b["cuda"] else maps.pop(0) for b in fetched["blocks"]]
        seen: set[tuple[int, int]] = set()
        self._storages: list[torch.Tensor] = []
        try:
            for number, start, nbytes in fetched["regions"]:
                is_repeat = (number, start) in seen  # a `cp` shares bytes, and must not be a tie
                seen.add((number, start))
                self._storages.append(
                    self._storage(blocks[number], start, nbytes, is_repeat, alias)
                )
        except torch.OutOfMemoryError:
            self._storages.clear()
            raise DeviceError(f"out of memory on {self._device}; fetch a smaller part") from None
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # before the handles close

    def _storage(
        self, block: Any, start: int, nbytes: int, is_repeat: bool, alias: bool
    ) -> torch.Tensor:
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        if isinstance(block, torch.Tensor):
            return block[start : start + nbytes].to(self._device, copy=is_repeat or not alias)
        mapped = torch.frombuffer(block, dtype=torch.uint8, count=nbytes, offset=start)
        return mapped.to(self._device, copy=is_repeat)

    def build(self, described: dict[str, Any]) -> Any:
        if described["$type"] == "encoded":
            return self._encoded(*described["value"])
        region, dtype, shape, strides, offset, flags = self._views[described["value"]]
        raw, element = self._storages[region], _dtype(dtype)
        offset += raw.storage_offset() // element.itemsize
        tensor = raw.new_empty(0, dtype=element).set_(raw.untyped_storage(), offset, shape, strides)
        tensor = tensor.conj() if "c" in flags else tensor
        tensor = tensor.neg() if "-" in flags else tensor
        return tensor.numpy() if "n" in flags and tensor.is_cpu and dtype != "bfloat16" else tensor

    def _encoded(
        self, encoding: str, dtype: str, shape: list[int], settings: Any, described: Any
    ) -> torch.Tensor:
        parts = [self.build(part) for part in described]
        options: Any = wire.decode(settings)
        if encoding == "meta":
            return torch.empty(shape, dtype=_dtype(dtype), device="meta")
        if encoding == "sparse_coo":
            indices, elements = parts
            return torch.sparse_coo_tensor(indices, elements, shape, check_invariants=True)
        if encoding.startswith("sparse_"):
            bounds, indices, elements = parts
            layout = getattr(torch, encoding)
            return torch.sparse_compressed_tensor(
                bounds, indices, elements, shape, layout=layout, check_invariants=True
            )
        if encoding != "quantized" or options[1] is not None:
            raise UsageError(f"a {dtype} tensor has no Python value here; `export` it instead")
        with warnings.catch_warnings(action="ignore"):
            if len(parts) == 1:
                return torch._make_per_tensor_quantized_tensor(parts[0], *options[3:])
            integers, scales, zeros = parts
            return torch._make_per_channel_quantized_tensor(integers, scales, zeros, options[3])


def _for_upload(value: Any, seen: dict[int, Any]) -> Any:
    """Prepare tensors to be sent: on the CPU, detached, and without the rest of a storage."""
    if type(value) in (list, tuple):
        return type(value)(_for_upload(item, seen) for item in value)
    if type(value) is dict:
        return {key: _for_upload(item, seen) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    if id(value) not in seen:
        tensor = value.detach().cpu() if not value.is_meta else value.detach()
        is_dense = tensor.layout == torch.strided and not tensor.is_meta
        is_slice = is_dense and tensor.untyped_storage().nbytes() > tensor.nbytes
        seen[id(value)] = tensor.clone() if is_slice else tensor
    return seen[id(value)]


def save(values: object, file: Any) -> None:
    torch.save(_for_upload(values, {}), file)


def as_elements(value: Any, dtype: str) -> torch.Tensor:
    """A number, list, array or tensor in a dtype. It may be rounded, but not wrapped or cut."""
    import numpy as np

    try:
        # NumPy keeps a Python float's precision, where torch would make it a float32.
        given = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        given = given.detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"part of a tensor takes numbers or a tensor: {error}") from None
    wanted = _dtype(dtype)
    if given.dtype == wanted:
        return given
    if given.is_complex() and not wanted.is_complex:
        raise UsageError(f"the tensor is {dtype}, which cannot hold complex values")
    cast, wide = (
        given.to(wanted),
        given.to(torch.complex128 if given.is_complex() else torch.double),
    )
    if wanted.is_floating_point or wanted.is_complex:
        lost = wide.isfinite() & (wide.abs() > torch.finfo(wanted).max)
    else:
        lost = cast.double() != wide
    if lost.any():
        raise UsageError(f"the tensor is {dtype}, which cannot hold {wide[lost][0].item():g}")
    return cast


def tensor_digest(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    plain = value.detach()
    if plain.is_quantized or plain.layout != torch.strided:
        plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    flat = torch.empty(0 if plain.is_meta else plain.numel(), dtype=plain.dtype)
    if flat.numel():
        flat.view(plain.shape).copy_(plain)
    return (
        value.dtype,
        value.shape,
        value.stride() if value.layout == torch.strided else value.layout,
        hashlib.sha256(flat.view(torch.uint8).numpy().data).digest(),
    )
