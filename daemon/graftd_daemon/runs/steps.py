"""The training step of each checkpoint of a run, and the order that follows from it."""

import os
import re
from collections.abc import Sequence
from math import inf

Column = Sequence[int | None]  # a number for each checkpoint, where it has one

_PATTERNS = (
    re.compile(r"(?:step|iter|iteration|update)s?[-_=]?(\d{1,18})", re.I),
    re.compile(r"epochs?[-_=]?(\d{1,18})", re.I),
)
_WHOLE_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)\d{1,18}(?!\.?\d)")
_RANK = re.compile(r"(?:rank|world_size)[-_]?[\d_]+", re.I)
_EXTENSION = re.compile(r"\.[a-z]\w*$")


def _shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 (by character is what is meant)


def short_names(files: Sequence[str]) -> list[str]:
    """Each path without the folders that all of them share."""
    if len(files) == 1:
        return [os.path.basename(files[0])]
    start = _shared_start([file + "/" for file in files]).rfind("/") + 1
    return [file[start:] or "." for file in files]


def in_names(names: Sequence[str]) -> list[int | None]:
    """The number that each name calls a step or an epoch, or else the first that tells it apart."""
    names = [_RANK.sub("rank_", name) for name in names]
    shared = len(_shared_start(names).rstrip("0123456789.")) if names[1:] else 0

    def number(name: str) -> int | None:
        for pattern in _PATTERNS:
            if found := pattern.findall(name):
                return int(found[-1])
        found = _WHOLE_NUMBER.findall(_EXTENSION.sub("", name)[shared:])
        return int(found[0] if names[1:] else found[-1]) if found else None

    return list(map(number, names))


def _agree(known: Column, other: Column) -> bool:
    return all(a == b for a, b in zip(known, other, strict=True) if None not in (a, b))


def settled(stored: Column, named: Column, epochs: Column) -> list[int | None]:
    """Take the first kind of number that the run has. Another fills its gaps if the two agree."""
    steps = list(stored)
    for other in (named, epochs):
        if _agree(steps, other):
            steps = [b if a is None else a for a, b in zip(steps, other, strict=True)]
    return steps


def order(steps: Column, named: Column) -> list[int]:
    """The checkpoints' positions in step order.

    One without a step follows the one that its name follows. With no number at all, it is last.
    """
    by_name = sorted(range(len(steps)), key=lambda n: inf if named[n] is None else named[n] or 0)
    places: dict[int, float] = {}
    place = -inf
    for number in by_name:
        if (step := steps[number]) is not None:
            place = step
        places[number] = inf if step is None and named[number] is None else place
    return sorted(by_name, key=places.__getitem__)
