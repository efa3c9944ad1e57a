"""Lines that differ only in a layer's number, shown as one: `layers/{0..11}/weight`."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from graftd.transport.connection import Json

    Group = tuple[str, list[Json]]

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?=/|$)")


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [f"{a}..{b}" if b > a + 1 else f"{a},{b}" if b > a else str(a) for a, b in runs]
    return "{" + ",".join(texts) + "}"


def _fold_once(groups: list[Group], likeness: Callable[[Json], Hashable], back: int) -> list[Group]:
    """Join the groups that differ only in the number `back` from the end of each path."""
    joined: dict[tuple[str, int, Hashable], list[tuple[list[int], Group]]] = {}
    for group in groups:
        pieces = [_NUMBER.split(path) for path in group[0].split("\n")]
        has_one = all(len(parts) > 2 * back for parts in pieces)
        numbers = [int(parts[-2 * back]) for parts in pieces] if has_one else []
        for parts in pieces if has_one else ():
            parts[-2 * back] = "\0"
        shift = numbers[-1] - numbers[0] if has_one else 0  # of a rename that renumbers
        key = "\n".join(map("".join, pieces)), shift, likeness(group[1][0])
        joined.setdefault(key, []).append((numbers, group))
    folded = []
    for (text, _, _), members in joined.items():
        if len(members) < 2 or "\0" not in text:
            folded += [group for _, group in members]
            continue
        for side in zip(*(numbers for numbers, _ in members), strict=True):
            text = text.replace("\0", _ranges(list(side)), 1)
        folded.append((text, [item for _, group in members for item in group[1]]))
    return folded


def label(text: str, group: list[Json]) -> str:
    """A group's label on one line, with its size."""
    return text.replace("\n", " -> ") + (f" ({len(group):,})" if len(group) > 1 else "")


def fold(items: Sequence[Json], likeness: Callable[[Json], Hashable] | None) -> list[Group]:
    """Fold alike items into groups, each with a label. A rename's label is two lines."""
    groups = [("\n".join(filter(None, (i.get("old"), i.get("path")))), [i]) for i in items]
    if likeness is not None:
        depth = max((len(_NUMBER.findall(item.get("path", ""))) for item in items), default=0)
        for back in range(min(depth, 4), 0, -1):
            groups = _fold_once(groups, likeness, back)
    return groups
