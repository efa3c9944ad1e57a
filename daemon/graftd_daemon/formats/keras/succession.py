"""Which of a group's members now stands for each name that Keras knew in it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.formats.hdf5 import records
from graftd_daemon.formats.hdf5.outline import Member

Guess = Callable[[str, Member], str | None]


def former_name(holder: Member, member: Member) -> str | None:
    """The path below `holder` that a member, or what it is a copy of, had in the file."""
    outer, inner = holder.origin, member.origin
    if not outer or not inner or outer.mark != inner.mark:
        return None
    is_below = inner.path[: len(outer.path)] == outer.path
    return "/".join(inner.path[len(outer.path) :]) if is_below else None


def heirs(names: Iterable[str], members: dict[str, Member], *guesses: Guess) -> dict[str, str]:
    """For each old name that has one, the name of its heir. An earlier guess beats a later one."""
    free, left, found = set(names), dict(members), {}
    for guess in guesses:
        for name, member in list(left.items()):
            if (old := guess(name, member)) in free:
                found[old] = name
                free.remove(old)
                del left[name]
    return found


class Layers(NamedTuple):
    """`added` gives each new layer, and the old one that it is a copy of, if any."""

    kept: dict[str, str]
    removed: list[str]
    added: dict[str, str | None]

    @property
    def renamed(self) -> dict[str, str]:
        return {old: new for old, new in self.kept.items() if old != new}


def layers(holder: Member, names: list[str]) -> Layers:
    """A moved layer is itself, whatever its name. Otherwise a layer is what it is called."""
    groups = {name: member for name, member in holder.members.items() if member.value is None}
    kept = heirs(
        names,
        groups,
        lambda _, member: former_name(holder, member) if member.is_original else None,
        lambda name, _: name,
        lambda _, member: former_name(holder, member),
    )
    taken, listed = set(kept.values()), set(names)
    unlisted = set(holder.known.members if holder.known else ()) - listed
    sources = {n: former_name(holder, m) for n, m in groups.items() if n not in taken}
    added = {n: old if old in listed else None for n, old in sources.items() if n not in unlisted}
    return Layers(kept, [name for name in names if name not in kept], added)


def changed_shapes(layer: Member, weights: list[Member], count: int) -> list[Shape] | None:
    """The shapes of a layer's weights, unless they are the `count` that it was opened with."""
    tensors = [weight.value for weight in weights if isinstance(weight.value, AnyTensor)]
    is_same = len(tensors) == count and all(
        former_name(layer, weight)
        and (layout := records.layout_of(tensor))
        and layout.shape == tensor.shape
        for weight, tensor in zip(weights, tensors, strict=False)
    )
    return None if is_same else [tensor.shape for tensor in tensors]
