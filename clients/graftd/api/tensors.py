"""Tensors over the daemon's memory, and tensors on their way to it.

Host memory is mapped copy-on-write: it costs no copy, and a write changes only this process's view.
"""

import contextlib
import hashlib
import mmap
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graftd.transport import launch
from graftd_protocol import locations, wire
from graftd_protocol.errors import DaemonError, UsageError


@contextlib.contextmanager
def collected(fetched: dict[str, Any]) -> Iterator[list[int]]:
    """The descriptor of each block of a `fetch`."""
    count, descriptors = len(fetched["blocks"]), list[int]()
    try:
        if count and (peer := launch.try_connect(locations.memory_socket_path())):
            with peer:
                peer.sendall(fetched["ticket"].encode())
                descriptors = socket.recv_fds(peer, 1, count)[1]
        if len(descriptors) != count:
            raise DaemonError("the daemon's shared memory could not be collected; try again")
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"torch {torch.__version__} has no dtype {name}")
    return dtype


def storages_of(
    fetched: dict[str, Any], device: Any, bytes_at: Callable[[int, int, int], torch.Tensor]
) -> list[torch.Tensor]:
    """The bytes of each region. `bytes_at` takes its block's number, its start and its size."""
    seen: set[tuple[int, int]] = set()
    storages = []
    for number, start, nbytes in fetched["regions"]:
        if not nbytes:
            storages.append(torch.empty(0, dtype=torch.uint8, device=device))
            continue
        raw = bytes_at(number, start, nbytes)
        # A `cp` shares bytes, and must not be a tie.
        storages.append(raw.clone() if (number, start) in seen else raw)
        seen.add((number, start))
    return storages


def _mapped_storages(fetched: dict[str, Any]) -> list[torch.Tensor]:
    """The bytes of each region, on the CPU."""
    with collected(fetched) as descriptors:
        maps = [mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY) for descriptor in descriptors]

    def mapped(number: int, start: int, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(maps[number], dtype=torch.uint8, count=nbytes, offset=start)

    return storages_of(fetched, "cpu", mapped)


class Receiver:
    """Builds the tensors of a `fetch`, over `storages` if its regions are already on the device.

    Otherwise they are mapped, and `alias` makes no difference.
    """

    def __init__(
        self,
        fetched: dict[str, Any],
        device: Any,
        alias: bool,
        storages: list[torch.Tensor] | None = None,
    ) -> None:
        if storages is None:
            target = "cpu" if device is None else device
            storages = [raw.to(target) for raw in _mapped_storages(fetched)]
        self._views, self._storages = fetched["views"], storages

    def build(self, described: dict[str, Any]) -> Any:
        if described["$type"] == "encoded":
            encoding, dtype, shape, settings, parts = described["value"]
            return _encoded(encoding, dtype, shape, settings, list(map(self.build, parts)))
        region, dtype, shape, strides, offset, flags = self._views[described["value"]]
        raw = self._storages[region]
        tensor = raw.new_empty(0, dtype=_dtype(dtype))
        tensor.set_(raw.untyped_storage(), offset, shape, strides)
        tensor = tensor.conj() if "c" in flags else tensor
        tensor = tensor.neg() if "-" in flags else tensor
        return tensor.numpy() if "n" in flags and tensor.is_cpu and dtype != "bfloat16" else tensor


def _encoded(
    encoding: str, dtype: str, shape: list[int], settings: Any, parts: list[Any]
) -> torch.Tensor:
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
