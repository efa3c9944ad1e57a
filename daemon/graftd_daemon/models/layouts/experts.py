"""The two layouts of a mixture's experts: three matrices for each, or two tensors for all.

Fused, `gate_up_proj` is [experts, 2 * inner, hidden] with the gate first, and `down_proj` is
[experts, hidden, inner]. A fused pair of other shapes is not taken for one.
"""

from collections.abc import Mapping
from typing import NamedTuple

from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.models.key_match import Key, Shapes, pair_up
from graftd_daemon.models.layouts.table import Table, Weight, joined, put

_FUSED = ("gate_up_proj", "down_proj")
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class _Block(NamedTuple):
    home: Key  # it ends in `experts`
    names: tuple[str, ...]
    sizes: Shape  # experts, inner, hidden

    @property
    def shapes(self) -> Shapes:
        count, inner, hidden = self.sizes
        if self.names == _FUSED:
            fused = (count, 2 * inner, hidden), (count, hidden, inner)
            return {(*self.home, name): shape for name, shape in zip(_FUSED, fused, strict=True)}
        own = list(zip(self.names, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True))
        return {(*self.home, str(n), name, "weight"): s for n in range(count) for name, s in own}


def _block(home: Key, members: Shapes) -> _Block | None:
    """Recognise the tensors of an `experts` directory, if they are all of one layout."""
    candidates = []
    if len(down := members.get((*home, "down_proj"), ())) == 3:
        candidates.append(_Block(home, _FUSED, (down[0], down[2], down[1])))
    for names in _SPELLINGS:
        if len(gate := members.get((*home, "0", names[0], "weight"), ())) == 2:
            candidates.append(_Block(home, names, (len(members) // 3, *gate)))
    return next((block for block in candidates if block.shapes == members), None)


def _blocks(shapes: Mapping[Key, Shape]) -> dict[Key, _Block]:
    homes: dict[Key, Shapes] = {}
    for key, shape in shapes.items():
        if "experts" in key:
            homes.setdefault(key[: key.index("experts") + 1], {})[key] = shape
    return {home: block for home, own in homes.items() if (block := _block(home, own))}


def _converted(weights: list[Weight], old: _Block, new: _Block) -> list[Weight]:
    if old.names == new.names == _FUSED or _FUSED not in (old.names, new.names):
        return [weight.because("the same expert") for weight in weights]
    if new.names == _FUSED:
        gates_and_ups = [weight for n, weight in enumerate(weights) if n % 3 < 2]
        pairs = zip((gates_and_ups, weights[2::3]), new.shapes.values(), strict=True)
        return [joined(own, shape).because("experts fused, gate first") for own, shape in pairs]
    both, down = (weight.because("experts split, gate first") for weight in weights)
    return [each for n in range(old.sizes[0]) for each in (*both.at(n).halves(), down.at(n))]


def convert(table: Table, wanted: Shapes) -> Table:
    """Fuse, split or rename experts as `wanted` has them. Their routers move with them."""
    own, theirs = _blocks({key: weight.shape for key, weight in table.items()}), _blocks(wanted)
    pairs = [(home, home) for home in own if home in theirs]
    pairings = pair_up(
        {home: block.sizes for home, block in own.items() if home not in theirs},
        {home: block.sizes for home, block in theirs.items() if home not in own},
    )
    pairs += [(pairing.old, pairing.new) for pairing in pairings if pairing.sure]
    rest, made, modules = dict(table), Table(), dict[Key, Key]()
    for old, new in ((own[a], theirs[b]) for a, b in pairs):
        if old.sizes == new.sizes and (old.names != new.names or old.home[-2:] != new.home[-2:]):
            weights = _converted([rest.pop(key) for key in old.shapes], old, new)
            made |= dict(zip(new.shapes, weights, strict=True))
            modules[old.home[:-1]] = new.home[:-1]
    for key, weight in rest.items():
        beside = (modules[key[:n]] + key[n:] for n in range(len(key)) if key[:n] in modules)
        new_key = next(beside, key) if modules and key not in wanted else key
        is_moved = new_key != key and new_key in wanted
        put(made, *((new_key, weight.because("beside its experts")) if is_moved else (key, weight)))
    return made
