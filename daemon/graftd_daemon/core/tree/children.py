"""A directory's children, cheap to change however many there are."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

Child = TypeVar("Child")

_COPY_BELOW = 512


class Overlay(Mapping[str, Child]):
    """A large dict and the few changes made to it since. None marks a removal."""

    __slots__ = ("_length", "base", "changes")

    def __init__(self, base: Mapping[str, Child], changes: dict[str, Child | None]) -> None:
        self.base = base
        self.changes = changes
        self._length = len(base) + sum(
            (child is not None) - (name in base) for name, child in changes.items()
        )

    def __getitem__(self, name: str) -> Child:
        child = self.changes[name] if name in self.changes else self.base[name]
        if child is None:
            raise KeyError(name)
        return child

    def __iter__(self) -> Iterator[str]:
        yield from (name for name in self.base if self.changes.get(name, True) is not None)
        for name, child in self.changes.items():
            if child is not None and name not in self.base:
                yield name

    def __len__(self) -> int:
        return self._length


def updated(children: Mapping[str, Child], changes: dict[str, Child | None]) -> Mapping[str, Child]:
    if type(children) is Overlay:
        changes = children.changes | changes
        children = children.base
    if len(children) >= _COPY_BELOW and len(changes) < _COPY_BELOW:
        return Overlay(children, changes)
    merged = dict(children)
    for name, child in changes.items():
        if child is None:
            merged.pop(name, None)
        else:
            merged[name] = child
    return merged


def differing(first: Mapping[str, Child], second: Mapping[str, Child]) -> list[str]:
    """The names whose children are not the very same in both."""
    if type(first) is not Overlay and type(second) is not Overlay:
        names: Mapping[str, Child | None] = {} if first is second else {**first, **second}
    else:
        base, changes = (first.base, first.changes) if type(first) is Overlay else (first, {})
        other, more = (second.base, second.changes) if type(second) is Overlay else (second, {})
        names = changes | more if base is other else {**base, **other, **changes, **more}
    return [name for name in names if first.get(name) is not second.get(name)]
