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
    """Map each old name to the member that stands for it now, trying the guesses in order."""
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
    """Match old layers to new ones: by origin first, then by name."""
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
    """Return the shapes of a layer's weights, or None if they are the `count` that it had."""
    tensors = [weight.value for weight in weights if isinstance(weight.value, AnyTensor)]
    is_same = len(tensors) == count and all(
        former_name(layer, weight)
        and (layout := records.layout_of(tensor))
        and layout.shape == tensor.shape
        for weight, tensor in zip(weights, tensors, strict=False)
    )
    return None if is_same else [tensor.shape for tensor in tensors]


def first_weight(weights: list[Member]) -> tuple[Shape, Shape] | None:
    """Return the shape that a layer's first weight has, and the one that it had in the file."""
    tensor = weights[0].value if weights else None
    if not isinstance(tensor, AnyTensor):
        return None
    layout = records.layout_of(tensor)
    return tensor.shape, (layout.shape or () if layout else ())
