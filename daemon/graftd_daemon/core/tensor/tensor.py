"""A tensor is a view of a storage: dtype, shape, strides and offset over some bytes."""

from collections.abc import Hashable
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.stored import Stored, fresh
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.values import Symbol, Value

if TYPE_CHECKING:
    from graftd_daemon.core.tensor.encoding import Encoding
    from graftd_daemon.core.tree.node import Node

Shape = tuple[int, ...]


class Storage(Stored, frozen=True, tag="Storage"):
    """The bytes under a tensor. Storages with one identity are saved as one."""

    identity: int
    data: Data
    device: str = "cpu"


class Traits(Stored, frozen=True, tag="Traits"):
    """What the framework knows of a tensor besides its values."""

    family: str = "torch"  # or "numpy"; or "storage" or "untyped storage", pickled on its own
    requires_grad: bool = False
    parameter: bool = False
    conjugate: bool = False
    negative: bool = False
    subclass: Symbol | None = None
    attributes: "Node | None" = None
    numpy_package: str = "numpy.core"
    big_endian: bool = False
    layout: Stored | None = None  # how its file stored it, for a save in the same format


PLAIN = Traits()


class Tensor(Value, frozen=True, tag="Tensor"):
    """A dense tensor. Strides and offset count elements; `identity` is the Python object's."""

    identity: int
    storage: Storage
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0
    traits: Traits = PLAIN

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def device(self) -> str:
        return self.storage.device

    @property
    def parts(self) -> tuple["Tensor", ...]:
        return (self,)

    @property
    def tie(self) -> Hashable:
        """A key that is equal for tied tensors: identical views of one storage, and not slices."""
        if not self.count:
            return self.identity
        flags = self.traits.conjugate, self.traits.negative
        return self.storage.identity, self.dtype, self.shape, self.strides, self.offset, flags


class Encoded(Value, frozen=True, tag="Encoded"):
    """A tensor whose bytes are not its elements: sparse, quantized, or without data."""

    identity: int
    encoding: str
    dtype: str
    shape: Shape
    parts: tuple[Tensor, ...]
    settings: tuple[int | float | str | bool | Shape | None, ...] = ()
    traits: Traits = PLAIN
    decoder: "Encoding | None" = None  # None if its elements are not numbers

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def device(self) -> str:
        return self.parts[0].device if self.parts else "meta"

    @property
    def tie(self) -> Hashable:
        layout = self.encoding, self.dtype, self.shape, self.settings
        return (*layout, *(part.tie for part in self.parts)) if self.parts else self.identity


AnyTensor = Tensor | Encoded


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def dense(
    data: Data, dtype: str, shape: Shape, device: str = "cpu", traits: Traits = PLAIN
) -> Tensor:
    """A new tensor whose elements are `data`, in row-major order."""
    identity = fresh()
    storage = Storage(identity, data, device)
    return Tensor(identity, storage, dtype, shape, contiguous_strides(shape), 0, traits)
