"""A program's module or state dict, as the other checkpoint of `fit` and `diff`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graftd.api import tensors
from graftd_protocol import paths
from graftd_protocol.errors import DiskError, UsageError


def _hollow(value: Any, seen: dict[object, torch.Tensor]) -> Any:
    """Replace tensors by ones of the same shape and ties that hold a single element."""
    if isinstance(value, Mapping):
        return {key: _hollow(item, seen) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    if torch.nn.parameter.is_lazy(value):
        raise UsageError("the module has lazy parameters with no shape yet; run it once first")
    has_address = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_sparse
    tie = (has_address and value.data_ptr()) or id(value), value.device, value.shape
    dtype = torch.float32 if value.is_quantized else value.dtype
    return seen.setdefault(tie, torch.zeros((), dtype=dtype, device="cpu").expand(value.shape))


@contextlib.contextmanager
def as_file(weights: Any, with_values: bool) -> Iterator[str]:
    """Write a temporary checkpoint, and give the `FILE::PATH` that names all of it."""
    if isinstance(weights, torch.nn.Module):
        weights = weights.state_dict(keep_vars=True)
    elif hasattr(weights, "state_dict"):
        weights = weights.state_dict()
    if not isinstance(weights, Mapping):
        kind = type(weights).__name__
        raise UsageError(f"this takes a file, a module or a state dict, and not a {kind}")
    with tempfile.TemporaryDirectory(prefix="graftd-") as folder:
        name = os.path.join(folder, "state_dict.pt")
        try:
            with open(name, "wb") as file:
                tensors.save(dict(weights) if with_values else _hollow(weights, {}), file)
        except OSError as error:
            raise DiskError(f"cannot write {name}: {error.strerror}; set TMPDIR") from None
        # With a bare `/`, diff would look in the state dict for the path that it was given.
        yield paths.escape(name) + "::/."
