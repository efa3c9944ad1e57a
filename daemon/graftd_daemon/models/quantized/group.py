"""`Group`: the stored keys of one quantized weight."""

from typing import NamedTuple

from graftd_daemon.core.tensor.tensor import Encoded
from graftd_protocol import paths
from graftd_protocol.errors import Error, FormatError, UsageError
from graftd_protocol.paths import Path


class Group(NamedTuple):
    path: Path  # where the weight would be if it were not quantized, usually MODULE/weight
    stored: tuple[Path, ...]  # its tensors in the tree, the codes first
    scheme: str
    bits: int | None  # of one code
    tensor: Encoded  # with a problem, it has no decoder and the shape of the stored codes
    dtype: str  # what the weight was before it was quantized, as far as the file tells
    problem: str = ""  # why it cannot be decoded
    damaged: Path | None = None  # the key at fault, which may be missing; None if merely unknown
    scales: tuple[Path, ...] = ()  # the stored floats that must be finite

    @property
    def stored_bits(self) -> float | None:
        """The bits that each value takes, with its share of the scales."""
        return None if self.problem else 8 * self.tensor.nbytes / self.tensor.count

    @property
    def names(self) -> list[str]:
        """The entries of the weight's directory that hold it."""
        return list(dict.fromkeys(path[len(self.path) - 1] for path in self.stored))

    def refusal(self) -> Error:
        """The error for an operation that needs the values of a group with a problem."""
        kind = UsageError if self.damaged is None else FormatError
        return kind(f"{paths.spell(self.path)} cannot be decoded: {self.problem}")
