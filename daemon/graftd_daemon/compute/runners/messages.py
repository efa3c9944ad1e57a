"""What the daemon asks of a runtime's process, and its answer."""

from msgspec import Struct


class Side(Struct):
    title: str
    format: str
    file: str


class Feed(Struct):
    """One input, by its name on each side that takes it.

    `lent` is its name on a side that computes it instead: that side runs first and supplies it.
    """

    names: tuple[str | None, str | None]
    dtype: str | None
    shape: tuple[int | str | None, ...] | None
    file: str | None = None
    literal: object = None
    lent: str | None = None


class Scoring(Struct):
    """How outputs are compared and ranked. `labels` is a file."""

    labels: str | None
    top: int
    atol: float
    rtol: float


class Trial(Struct):
    sides: tuple[Side, Side]
    feeds: list[Feed]
    outputs: list[tuple[str | None, str | None]]
    seed: int
    pixels: str
    scoring: Scoring


class Fed(Struct, rename="camel"):
    name: str
    dtype: str
    shape: list[int]
    source: str


class RankedClass(Struct, rename="camel"):
    index: int
    label: str | None
    score: float


class Produced(Struct, rename="camel"):
    """One side's output. `top` ranks its first row, if it has one score for each class."""

    name: str
    dtype: str
    shape: list[int]
    top: list[RankedClass]
    nans: int = 0


class ComparedOutput(Struct, rename="camel"):
    """How an output differs. `equal` means within the tolerances.

    The figures cover the places that are finite on both sides, and are null if there are none.
    `nonFinite` counts the other places that differ.
    """

    name: str
    edited: Produced | None
    other: Produced | None
    equal: bool = False
    identical: bool = False
    max_difference: float | None = None
    relative_norm: float | None = None
    cosine: float | None = None
    non_finite: int = 0


class Reply(Struct):
    inputs: list[Fed]
    outputs: list[ComparedOutput]
    error: str = ""
