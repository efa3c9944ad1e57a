"""An optimizer's slots follow their parameters, so that training resumes where it stopped."""

from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.reorder import (
    SortEntries,
    SortLayers,
    is_stack,
    numbered,
    stored_names,
)
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.edits.trail import Heir, Trail
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch import optimizer_links, schedulers
from graftd_daemon.models.torch.optimizer_layout import Reseat, Seat
from graftd_daemon.models.torch.optimizer_links import Binding, OptimizerSlot, Weights
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed


class _Claim(NamedTuple):
    """A slot, the tensor that it belonged to, and one that has been made of that."""

    slot: OptimizerSlot | None
    old: Path
    heir: Heir


class _AmbiguousError(Exception):
    pass


class _Follower:
    def __init__(self, binding: Binding, trail: Trail, root: Node) -> None:
        self.binding, self.trail, self.root = binding, trail, root
        self.table = tree.get(trail.before, (*binding.optimizer, "state"))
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

    def _claims(self, slot: OptimizerSlot | None, path: Path) -> list[_Claim]:
        """Make a claim for each distinct tensor that came of a parameter, under any name."""
        found: dict[object, _Claim] = {}
        heirs = [
            heir for name in self.names[self.binding.weights[path].tie] for heir in self.heirs[name]
        ]
        present = [heir for heir in heirs if heir.path in self.weights]
        for heir in sorted(present, key=lambda heir: self.order[heir.path]):
            found.setdefault(self.weights[heir.path].tie, _Claim(slot, path, heir))
        return list(found.values())

    def _fate(self, path: Path) -> list[object]:
        old = self.binding.weights[path]
        return [
            (claim.heir[1:], self.weights[claim.heir.path].shape == old.shape)
            for claim in self._claims(None, path)
        ]

    def _lineup(self, pick: int) -> list[_Claim]:
        """The new parameters in order, if each slot belongs to its first or its last choice."""
        found: dict[object, _Claim] = {}
        for slot, choices in zip(self.binding.slots, self.binding.choices, strict=True):
            for claim in self._claims(slot, choices[pick]):
                tie = self.weights[claim.heir.path].tie
                is_unchanged = tie == self.binding.weights[claim.old].tie
                # Two slots may have one first choice. They stay two, unless the edit joined them.
                key = tie if len(choices) == 1 else (tie, slot.key)
                if key not in found or is_unchanged:
                    found[key] = claim
        claims = [*found.values(), *self._newcomers()]
        return sorted(claims, key=self._place)

    @cached_property
    def _own_order(self) -> dict[Path, int]:
        """Each parameter's slot, if the stored names show an order other than the model's."""
        rank = {path: position for position, path in enumerate(self.binding.weights)}
        pairs = zip(self.binding.slots, self.binding.choices, strict=True)
        ranks = [(slot.group, rank[choices[0]]) for slot, choices in pairs]
        if self.binding.slots[0].name is None or ranks == sorted(ranks):
            return {}
        return {choices[0]: number for number, choices in enumerate(self.binding.choices)}

    def _place(self, claim: _Claim) -> tuple[int, int, int]:
        own, path = self._own_order, claim.heir.path
        return self._group(claim), own.get(path, own.get(claim.old, len(own))), self.order[path]

    def _newcomers(self) -> list[_Claim]:
        known = {heir.path for heirs in self.heirs.values() for heir in heirs}
        ties = {self.weights[path].tie for path in known if path in self.weights}
        parameters = optimizer_links.parameters_in(self.root, self.weights)
        new = [path for path, tensor in parameters.items() if tensor.tie not in ties]
        trained = optimizer_links.parameters_in(self.trail.before, self.binding.weights)
        if new and (self.binding.slots[-1].group or len(trained) != len(self.binding.slots)):
            progress.warn(
                f"{paths.spell(self.binding.optimizer)} gets no slot for "
                f"{listed(list(map(paths.spell, new)))}: it is not clear which group would train it"
            )
            return []
        return [_Claim(None, path, Heir(path)) for path in new]

    @staticmethod
    def _group(claim: _Claim) -> int:
        return claim.slot.group if claim.slot else 0

    def claims(self) -> list[_Claim]:
        for choices in self.binding.choices:
            fates = [self._fate(path) for path in choices] if choices[1:] else []
            if any(fate != fates[0] for fate in fates):
                raise _AmbiguousError(choices)
        first, last = self._lineup(0), self._lineup(-1)
        for one, other in zip(first, last, strict=False):
            if one.slot is not other.slot or len(first) != len(last):
                raise _AmbiguousError([one.old, other.old])
        return first

    def _name(self, claim: _Claim) -> str | None:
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

    def _sources(self, claim: _Claim) -> list[tuple[Path | None, Path]]:
        """The state and the old path of each parameter that went into a new one."""
        if claim.heir.batch is None or len(claim.heir.batch[0]) == 1:
            return [(claim.slot and claim.slot.state, claim.old)]
        pairs = zip(self.binding.slots, self.binding.choices, strict=True)
        states = {choices[0]: slot.state for slot, choices in pairs}
        return [(states.get(source), source) for source in claim.heir.batch[0]]

    def seat(self, claim: _Claim, key: int | str) -> Seat:
        """Make a claim's seat. It has no sources if the old state cannot serve the new tensor."""
        empty = Seat(key, self._group(claim), self._name(claim), ())
        sources, (path, by, batch, piece) = self._sources(claim), claim.heir
        states = tuple(state for state, _ in sources if state is not None)
        if len(states) < len(sources):
            return empty
        if by is None:
            fits = self.weights[path].shape == self.binding.weights[claim.old].shape
            return replace(empty, sources=states) if fits else empty
        moments = set()
        for state, (_, old) in zip(states, sources, strict=True):
            shapes = {
                name: child.value.shape
                for name, child in tree.get(self.table, state).children.items()
                if isinstance(child.value, Tensor) and child.value.shape and name != "step"
            }
            if any(shape != self.binding.weights[old].shape for shape in shapes.values()):
                return empty  # factored or quantized moments
            moments.add(tuple(shapes))
        by = replace(by, init="zeros") if isinstance(by, Resize) else by
        seat = replace(empty, sources=states, by=by, batch=batch, piece=piece)
        return replace(seat, moments=moments.pop()) if len(moments) == 1 else empty

    def seats(self, claims: list[_Claim]) -> list[Seat]:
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


def _report(
    binding: Binding, claims: list[_Claim], seats: list[Seat], emptied: set[int]
) -> list[str]:
    pairs = list(zip(claims, seats, strict=True))
    kept = list(dict.fromkeys(claim.slot for claim in claims if claim.slot))
    counts = {
        "removed": len(binding.slots) - len(kept),
        "added": len(claims) - len(kept),
        "reshaped": sum(bool(seat.moments) for seat in seats),
        "reset": sum(bool(c.slot and c.slot.state and not seat.sources) for c, seat in pairs),
        "renamed": sum(bool(c.slot and c.slot.name != seat.name) for c, seat in pairs),
    }
    lines = [f"{counted(count, 'slot')} {what}" for what, count in counts.items() if count]
    survivors = set(kept)
    if kept != [slot for slot in binding.slots if slot in survivors]:
        lines.append("slots reordered")
    return lines + [f"group {number} dropped, as it is empty" for number in sorted(emptied)]


def _changes_layout(trail: Trail, root: Node) -> bool:
    """Whether any model lost a tensor, gained one, or had one reshaped."""

    def shapes(top: Node) -> list[object]:
        return [
            tensor.shape for model in anatomy.models_in(top).values() for tensor in model.values()
        ]

    return bool(shapes(root)) and shapes(root) != shapes(trail.before)


def _notice_objects(trail: Trail, root: Node) -> None:
    """Warn of each optimizer that was pickled as an object, since it cannot follow an edit."""
    for at, node in anatomy.parts_of(root):
        is_object = is_kind(node, "object") and anatomy.is_optimizer(node)
        if is_object and _changes_layout(trail, root):
            progress.warn(
                f"{paths.spell(at)} is a pickled object, and is left as it is, so it no longer "
                "fits the model; only an optimizer's `state_dict()` follows"
            )


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    _notice_objects(trail, root)
    for binding in optimizer_links.bindings(trail.before):
        at = trail.new_path(binding.optimizer)
        node = None if at is None else tree.find(root, at)
        if at is None or node is None or not anatomy.is_optimizer(node):
            continue
        label = paths.spell(at)
        if optimizer_links.slots_of(node) != binding.slots:
            continue  # the command has edited the optimizer itself
        if not binding.choices:
            if _changes_layout(trail, root):
                progress.warn(
                    f"{label} is left as it is: its slots match no model in this checkpoint"
                )
            continue
        follower = _Follower(binding, trail, root)
        if not follower.homes:
            continue
        for sort in follower.sorts():
            root = apply(sort)
        follower.look_at(root)
        try:
            claims = follower.claims()
        except _AmbiguousError as error:
            choices = listed([paths.spell(path) for path in error.args[0]], 3)
            progress.warn(
                f"{label} is left as it is, and may no longer load: it stores no names, and by "
                f"order and shape the link is ambiguous between {choices}"
            )
            continue
        seats = follower.seats(claims)
        emptied = {slot.group for slot in binding.slots} - {seat.group for seat in seats}
        if report := _report(binding, claims, seats, emptied):
            groups = len(node.children["param_groups"].children)
            root = apply(Reseat(at, tuple(seats)))
            is_assumed = binding.slots[0].name is None or any(not claim.slot for claim in claims)
            text = f"{label} follows: {', '.join(report)}"
            if is_assumed:
                text += "; its parameters are taken to be in the order of the keys"
            progress.notice(text)
            for change in schedulers.without_groups(trail.before, root, groups, emptied):
                root = apply(change)
