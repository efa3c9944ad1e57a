"""Work out an optimizer's new slots from what an edit did to its parameters."""

from collections import Counter
from functools import cache, cached_property
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.reorder import (
    SortEntries,
    SortLayers,
    is_number,
    is_stack,
    numbered,
    stored_names,
)
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.edits.trail import Heir, Trail
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch.optimizer_layout import Seat
from graftd_daemon.models.torch.slot_matching import Binding, OptimizerSlot, Weights, parameters_in
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class Claim(NamedTuple):
    """A slot, the tensor that it belonged to, and one that has been made of that."""

    slot: OptimizerSlot | None
    old: Path
    heir: Heir


class AmbiguousError(Exception):
    """The edit treats these tensors differently, and a slot could belong to any of them."""


def _shared(one: Path, other: Path) -> int:
    return len(list(takewhile(bool, map(str.__eq__, one, other))))


def difference(old: Path, new: Path) -> tuple[Path, Path, Path]:
    """The start that two paths share, and what each has between that and their shared end."""
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    return old[:start], old[start : len(old) - end], new[start : len(new) - end]


class Follower:
    def __init__(self, binding: Binding, trail: Trail, root: Node) -> None:
        self.binding, self.trail, self.root = binding, trail, root
        self.names: dict[object, list[Path]] = {}
        for path, tensor in binding.weights.items():
            self.names.setdefault(tensor.tie, []).append(path)
        self.heirs = {path: self._surviving(path) for path in binding.weights}
        self.homes = self._homes()
        self.weights: Weights = {}
        self.order: dict[Path, int] = {}

    def _surviving(self, path: Path) -> list[Heir]:
        found = ((heir, tree.find(self.root, heir.path)) for heir in self.trail.heirs(path))
        return [heir for heir, node in found if node and isinstance(node.value, Tensor | Encoded)]

    def _homes(self) -> list[Path]:
        """Where each state dict is now: wherever most of its tensors went."""
        votes: dict[Path, Counter[Path]] = {}
        for path, heirs in self.heirs.items():
            tally = votes.setdefault(anatomy.home_of(self.trail.before, path), Counter())
            tally.update(anatomy.home_of(self.root, heir.path) for heir in heirs[:1])
        return list(dict.fromkeys(v.most_common(1)[0][0] for v in votes.values() if v))

    def sorts(self) -> list[Change]:
        """The changes that restore the model's order of keys, on which the next edit relies.

        A model lists its layers by number, and a name that comes back has the place that it had.
        """
        stacks, parents = dict[tuple[Path, str], None](), dict[Path, None]()
        arrivals = [h.path for old, heirs in self.heirs.items() for h in heirs if h.path != old]
        arrivals += [path for path in self.trail.touched if tree.find(self.root, path)]
        saved, before = self.trail.saved, self.trail.before
        prefixes = {path[:depth] for path in arrivals for depth in range(1, len(path) + 1)}
        arrived = {path for path in prefixes if not tree.find(before, path)}
        arrived.update(self.trail.touched)
        counts_up = cache(
            lambda at, stem: is_stack(tree.find(saved, at) or tree.find(before, at), stem)
        )
        for path in arrivals:
            home = anatomy.home_of(self.root, (*path, ""))
            for depth in range(len(home), len(path)) if home in self.homes else ():
                stem = (numbered(path[depth]) or (None,))[0]
                if stem == "" or (stem and counts_up(path[:depth], stem)):
                    stacks[path[:depth], stem] = None
                elif path[: depth + 1] in arrived and tree.find(saved, path[: depth + 1]):
                    parents[path[:depth]] = None
        sorts: list[Change] = [SortLayers(*stack) for stack in stacks]
        sorts += [SortEntries(at, stored_names(tree.get(saved, at))) for at in parents]
        return [sort for sort in sorts if sort.apply(self.root) is not self.root]

    def look_at(self, root: Node) -> None:
        self.root = root
        for home in self.homes:
            self.weights |= anatomy.weights_of(home, tree.get(root, home))
        self.order = {path: position for position, path in enumerate(self.weights)}

    def _claims(self, slot: OptimizerSlot | None, path: Path) -> list[Claim]:
        """Make a claim for each distinct tensor that came of a parameter, under any name."""
        found: dict[object, Claim] = {}
        heirs = [
            heir for name in self.names[self.binding.weights[path].tie] for heir in self.heirs[name]
        ]
        present = [heir for heir in heirs if heir.path in self.weights]
        for heir in sorted(present, key=lambda heir: self.order[heir.path]):
            found.setdefault(self.weights[heir.path].tie, Claim(slot, path, heir))
        return list(found.values())

    def _fate(self, path: Path) -> list[object]:
        old = self.binding.weights[path]
        return [
            (claim.heir[1:], self.weights[claim.heir.path].shape == old.shape)
            for claim in self._claims(None, path)
        ]

    def _lineup(self, pick: int) -> list[Claim]:
        """The new parameters in order, if each slot belongs to its first or its last choice."""
        found: dict[object, Claim] = {}
        for slot, choices in zip(self.binding.slots, self.binding.choices, strict=True):
            for claim in self._claims(slot, choices[pick]):
                tie = self.weights[claim.heir.path].tie
                is_unchanged = tie == self.binding.weights[claim.old].tie
                # Two slots may have one first choice. They stay two, unless the edit joined them.
                key = tie if len(choices) == 1 else (tie, slot.key)
                if key not in found or is_unchanged:
                    found[key] = claim
        return self._sorted([*found.values(), *self._newcomers])

    def _sorted(self, claims: list[Claim]) -> list[Claim]:
        return sorted(claims, key=self._place)

    @cached_property
    def _own_order(self) -> dict[Path, int]:
        """Each parameter's slot, if the names show an order other than the model's."""
        rank = {path: position for position, path in enumerate(self.binding.weights)}
        pairs = zip(self.binding.slots, self.binding.choices, strict=True)
        ranks = [(slot.group, rank[choices[0]]) for slot, choices in pairs]
        is_named = self.binding.slots[0].name is not None or self.binding.basis == "link"
        if not is_named or ranks == sorted(ranks):
            return {}
        return {choices[0]: number for number, choices in enumerate(self.binding.choices)}

    def _place(self, claim: Claim) -> tuple[int, ...]:
        own, path, group = self._own_order, claim.heir.path, self.group(claim)
        place = own.get(path, own.get(claim.old, len(own)))
        stack, _, now = difference(claim.old, path) if own and path not in own else ((), (), ())
        if len(now) == 1 and is_number(now[0]):  # a layer number that the optimizer did not have
            return group, self._last_before(group, stack, int(now[0])), int(now[0]) + 1, place
        return group, place, 0, self.order[path]

    def _last_before(self, group: int, stack: Path, layer: int) -> int:
        """The last slot of a group that comes before a layer of a stack."""
        depth = len(stack)
        layers = {
            number: int(path[depth])
            for path, number in self._own_order.items()
            if path[:depth] == stack and path[depth:] and is_number(path[depth])
            if self.binding.slots[number].group == group
        }
        earlier = (number for number in layers if layers[number] < layer)
        return max(earlier, default=min(layers, default=0) - 1)

    def _arrivals(self) -> list[Path]:
        """The parameters that were not made of any tensor that the model had."""
        known = {heir.path for heirs in self.heirs.values() for heir in heirs}
        ties = {self.weights[path].tie for path in known if path in self.weights}
        parameters = parameters_in(self.root, self.weights)
        return [path for path, tensor in parameters.items() if tensor.tie not in ties]

    def _leave_out(self, new: list[Path]) -> None:
        progress.warn(
            f"{paths.spell(self.binding.optimizer)} gets no slot for "
            f"{listed(list(map(paths.spell, new)))}: it is not clear which group would train it"
        )

    @cached_property
    def _newcomers(self) -> list[Claim]:
        new = self._arrivals()
        trained = parameters_in(self.trail.before, self.binding.weights)
        if new and (self.binding.slots[-1].group or len(trained) != len(self.binding.slots)):
            self._leave_out(new)
            return []
        return [Claim(None, path, Heir(path)) for path in new]

    @cached_property
    def _regrouped(self) -> dict[Path, int]:
        """The new groups, by old path, of layers that changed places. A script groups by place."""
        pairs = zip(self.binding.slots, self.binding.choices, strict=True)
        groups = {choices[0]: slot.group for slot, choices in pairs if self.heirs[choices[0]]}
        moves: dict[Path, dict[str, str]] = {}
        for path in groups:
            stack, was, now = difference(path, self.heirs[path][0].path)
            if len(was) == len(now) == 1 and is_number(was[0]) and is_number(now[0]):
                moves.setdefault(stack, {})[was[0]] = now[0]
        found = {}
        for stack, moved in moves.items() if self.binding.is_certain else ():
            depth, layers = len(stack), dict[str, dict[Path, int]]()
            for path, group in groups.items():
                if path[:depth] == stack and path[depth:] and is_number(path[depth]):
                    layers.setdefault(path[depth], {})[path[depth + 1 :]] = group
            new_order = sorted(layers, key=lambda layer: int(moved.get(layer) or layer))
            for layer, place in zip(new_order, sorted(layers, key=int), strict=True):
                own, there = {*layers[layer].values()}, {*layers[place].values()}
                for name, group in layers[layer].items():
                    usual = min(there) if len(own) == len(there) == 1 else group
                    found[(*stack, layer, *name)] = layers[place].get(name, usual)
        return found

    def group(self, claim: Claim) -> int:
        return self._regrouped.get(claim.old, claim.slot.group) if claim.slot else 0

    def _route(self, path: Path) -> list[object]:
        return [self._fate(path), [difference(path, h.path)[1:] for h in self.heirs[path]]]

    def claims(self) -> list[Claim]:
        """The new parameters, in the optimizer's order. Raises `AmbiguousError`."""
        for first_path, *others in self.binding.bundles:
            route = self._route(first_path)
            if odd := [path for path in others if self._route(path) != route]:
                raise AmbiguousError([first_path, *odd])
        for choices in self.binding.choices:
            fates = [self._fate(path) for path in choices] if choices[1:] else []
            if any(fate != fates[0] for fate in fates):
                raise AmbiguousError(choices)
        first, last = self._lineup(0), self._lineup(-1)
        for one, other in zip(first, last, strict=False):
            if one.slot is not other.slot or len(first) != len(last):
                raise AmbiguousError([one.old, other.old])
        return first

    def assumption(self, claims: list[Claim]) -> str:
        """The end of a notice, which says what the new order rests on."""
        is_known = self.binding.slots[0].name is not None or self.binding.basis == "link"
        if is_known and all(claim.slot for claim in claims):
            return ""
        return "; its parameters are taken to be in the order of the keys"

    def _name(self, claim: Claim) -> str | None:
        if self.binding.slots[0].name is None:
            return None
        new = claim.heir.path[len(anatomy.home_of(self.root, claim.heir.path)) :]
        old = claim.old[len(anatomy.home_of(self.trail.before, claim.old)) :]
        if claim.slot is None or claim.slot.name == ".".join(old):
            return ".".join(new)
        if anatomy.unwrapped(old) == anatomy.unwrapped(new):
            return claim.slot.name
        # The stored names lack a prefix that the state dict has, and go on lacking it.
        stored = anatomy.unwrapped(tuple(str(claim.slot.name).split(".")))
        prefix, bare = anatomy.unwrapped(old)[: -len(stored)], anatomy.unwrapped(new)
        return ".".join(bare[len(prefix) :] if bare[: len(prefix)] == prefix else bare)

    def sources(self, claim: Claim) -> list[tuple[Path | None, Path]]:
        """The state and the old path of each parameter that went into a new one."""
        if claim.heir.batch is None or len(claim.heir.batch[0]) == 1:
            return [(claim.slot and claim.slot.state, claim.old)]
        pairs = zip(self.binding.slots, self.binding.choices, strict=True)
        states = {choices[0]: slot.state for slot, choices in pairs}
        return [(states.get(source), source) for source in claim.heir.batch[0]]

    def seat(self, claim: Claim, key: int | str) -> Seat:
        """Make a claim's seat. It has no sources if the old state cannot serve the new tensor."""
        empty = Seat(key, self.group(claim), self._name(claim), ())
        sources, (path, by, batch, piece) = self.sources(claim), claim.heir
        states = tuple(state for state, _ in sources if state is not None)
        if len(states) < len(sources):
            return empty
        if by is None:
            fits = self.weights[path].shape == self.binding.weights[claim.old].shape
            return replace(empty, sources=states) if fits else empty
        moments, table = set(), tree.get(self.trail.before, (*self.binding.optimizer, "state"))
        for state, (_, old) in zip(states, sources, strict=True):
            shapes = {
                name: child.value.shape
                for name, child in tree.get(table, state).children.items()
                if isinstance(child.value, Tensor) and child.value.shape and name != "step"
            }
            if any(shape != self.binding.weights[old].shape for shape in shapes.values()):
                return empty  # factored or quantized moments
            moments.add(tuple(shapes))
        by = replace(by, init="zeros") if isinstance(by, Resize) else by
        seat = replace(empty, sources=states, by=by, batch=batch, piece=piece)
        return replace(seat, moments=moments.pop()) if len(moments) == 1 else empty

    def seats(self, claims: list[Claim]) -> list[Seat]:
        """Seat each claim. Numbers start afresh, as in torch; old files' addresses stay."""
        old = [slot.key for slot in self.binding.slots]
        if isinstance(old[0], str):
            return [self.seat(claim, str(self._name(claim))) for claim in claims]
        if old == list(range(len(old))):
            return [self.seat(claim, number) for number, claim in enumerate(claims)]
        seats, used, spare = [], set(), max(int(key) for key in old)
        for claim in claims:
            is_free = claim.slot is not None and claim.slot.key not in used
            if not is_free:
                spare += 1
            seats.append(self.seat(claim, claim.slot.key if claim.slot and is_free else spare))
            used.add(seats[-1].key)
        return seats
