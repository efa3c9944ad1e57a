"""What is known of the tensor that flows along an edge, without running anything."""

from typing import NamedTuple

from graftd_protocol.paths import printable

Dim = int | str | None  # a size, the name of one, or unknown
Dims = tuple[Dim, ...]


class Signal(NamedTuple):
    dtype: str | None = None
    shape: Dims | None = None
    values: Dims | None = None  # the elements of a short integer tensor, which may be a shape

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype} of unknown shape" if self.dtype else "unknown dtype and shape"
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return printable(f"{self.dtype or 'unknown dtype'} [{sizes}]")

    @property
    def integers(self) -> tuple[int, ...] | None:
        return exact(self.values)


UNKNOWN = Signal()


def exact(dims: Dims | None) -> tuple[int, ...] | None:
    """The same numbers, if all of them are known."""
    known = tuple(size for size in dims or () if isinstance(size, int))
    return known if dims is not None and len(known) == len(dims) else None


def dtypes_differ(first: Signal, second: Signal) -> bool:
    return bool(first.dtype and second.dtype and first.dtype != second.dtype)


def differ(first: Signal, second: Signal) -> bool:
    """Whether they are known not to match."""
    if dtypes_differ(first, second):
        return True
    if first.shape is None or second.shape is None:
        return False
    return len(first.shape) != len(second.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(first.shape, second.shape, strict=True)
    )


def reshapes(old: Signal, new: Signal) -> bool:
    """Whether what was declared for `old` may be false of `new`: a fixed size may now vary."""
    if differ(old, new):
        return True
    if old.shape is None or new.shape is None:
        return False
    return any(isinstance(b, str) and a != b for a, b in zip(old.shape, new.shape, strict=True))


def agree(first: Signal, second: Signal) -> bool:
    """Whether they are known to match. An open first dimension is taken to be the batch."""
    return (
        first[:2] == second[:2]
        and first.dtype is not None
        and first.shape is not None
        and None not in first.shape[1:]
    )


def refined(inferred: Signal, declared: Signal) -> Signal:
    """What was inferred, with its gaps filled from what the file declares."""
    if declared is UNKNOWN or differ(inferred, declared):
        return inferred
    shape = declared.shape if inferred.shape is None else inferred.shape
    if inferred.shape is not None and declared.shape is not None:
        shape = tuple(
            b if a is None or isinstance(b, int) else a
            for a, b in zip(inferred.shape, declared.shape, strict=True)
        )
    return Signal(inferred.dtype or declared.dtype, shape, inferred.values)
