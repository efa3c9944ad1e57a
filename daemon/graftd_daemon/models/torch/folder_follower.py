"""The new slots of a folder's optimizer file, whose order the stored keys do not show."""

from functools import cached_property

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.reshape import Slice
from graftd_daemon.core.edits.trail import Heir, Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.routers import EXPERTS
from graftd_daemon.models.torch import folder_links
from graftd_daemon.models.torch.folder_links import Lineup, expert_of, layer_of
from graftd_daemon.models.torch.optimizer_follower import Claim, Follower, difference
from graftd_daemon.models.torch.optimizer_layout import Seat
from graftd_daemon.models.torch.slot_matching import Binding
from graftd_protocol.paths import Path


class FolderFollower(Follower):
    def __init__(self, binding: Binding, trail: Trail, root: Node) -> None:
        super().__init__(binding, trail, root)
        # Experts that are stored apart are trained as one stack, which goes by its first piece.
        bundles = binding.bundles if binding.basis != "layers" else ()
        self._stacks = {own[0]: order for own in bundles if (order := self._new_order(own))}
        self.heirs |= {first: [Heir(first)] for first in self._stacks}
        rest = tuple(own for own in binding.bundles if own[0] not in self._stacks)
        self.binding = binding._replace(bundles=rest)

    def _new_order(self, pieces: list[Path]) -> list[int]:
        """The old number of each expert, if the edit only removed, moved or copied whole ones."""
        if any(expert_of(path) is None for path in pieces):
            return []
        sources: dict[int | None, list[int]] = {}
        for path in pieces:
            for heir in self.heirs[path]:
                start, was, now = difference(path, heir.path)
                if heir.by or ((was or now) and (start[-1:] != (EXPERTS,) or len(now) != 1)):
                    return []
                sources.setdefault(expert_of(heir.path), []).append(expert_of(path) or 0)
        count = len(set(map(expert_of, pieces)))
        order = [sources.get(number, [-1])[0] for number in range(len(sources))]
        is_whole = sources == {n: [old] * (len(pieces) // count) for n, old in enumerate(order)}
        return order if is_whole and order != list(range(count)) else []

    def seat(self, claim: Claim, key: int | str) -> Seat:
        seat = super().seat(claim, key)
        if claim.old not in self._stacks or not claim.slot or not seat.sources:
            return seat
        state = tree.get(self.trail.before, (*self.binding.optimizer, "state", *seat.sources[0]))
        shapes = {at[0]: t.shape for at, t in tree.tensors(state) if t.shape and at != ("step",)}
        if any(len(shape) != 3 for shape in shapes.values()):  # factored or quantized moments
            return replace(seat, sources=())
        return replace(seat, moments=tuple(shapes), by=Slice((), str(self._stacks[claim.old])))

    @cached_property
    def _new(self) -> Lineup:
        return folder_links.lineup(self.root)

    def sorts(self) -> list[Change]:
        return super().sorts() if self.binding.basis == "keys" else []

    def _is_built(self, claims: list[Claim]) -> bool:
        """Whether the order is the architecture's, and it still knows every name."""
        is_known = self.binding.basis == "architecture" and bool(self._new.name)
        return is_known and all(claim.heir.path in self._new.shapes for claim in claims)

    def _sorted(self, claims: list[Claim]) -> list[Claim]:
        if self._is_built(claims):
            ranks = {path: rank for rank, path in enumerate(self._new.shapes)}
            return sorted(claims, key=lambda claim: (self.group(claim), ranks[claim.heir.path]))
        if self.binding.basis == "keys":
            return super()._sorted(claims)
        # Keep the old order, but for the layers of each stack, which go by their new numbers.
        numbers = {slot: number for number, slot in enumerate(self.binding.slots)}
        starts: dict[tuple[int, Path], int] = {}

        def old_place(claim: Claim) -> int:
            return numbers[claim.slot] if claim.slot else len(numbers)

        def place(claim: Claim) -> tuple[int, int, int]:
            group, layer = self.group(claim), layer_of(claim.heir.path)
            if layer is None:
                return group, old_place(claim), 0
            return group, starts.setdefault((group, layer[0]), old_place(claim)), layer[1]

        return sorted(sorted(claims, key=old_place), key=place)

    @cached_property
    def _trainer_groups(self) -> dict[Path, int | None]:
        """Each new parameter's group, if the optimizer held all the old ones as a Trainer does."""
        old = folder_links.lineup(self.trail.before).groups
        pairs = zip(self.binding.slots, self.binding.choices, strict=True)
        groups = {choices[0]: slot.group for slot, choices in pairs}
        if self.binding.basis != "architecture" or not old or not old.keys() <= groups.keys():
            return {}
        if not any(groups.values()) and any(old.values()):
            return dict.fromkeys(self._new.groups, 0)
        return self._new.groups if all(groups[path] == old[path] for path in old) else {}

    @cached_property
    def _newcomers(self) -> list[Claim]:
        if self.binding.basis == "keys":
            return super()._newcomers
        later_pieces = {path for bundle in self._new.pieces for path in bundle[1:]}
        new = [path for path in self._arrivals() if path not in later_pieces]
        if unplaced := [path for path in new if self._trainer_groups.get(path) is None]:
            self._leave_out(unplaced)
        return [Claim(None, path, Heir(path)) for path in new if path not in unplaced]

    def group(self, claim: Claim) -> int:
        if claim.slot is None and self.binding.basis != "keys":
            return self._trainer_groups[claim.heir.path] or 0
        return super().group(claim)

    def assumption(self, claims: list[Claim]) -> str:
        if self._is_built(claims):
            return f"; its parameters are taken to be in the order of {self._new.name}"
        if self.binding.basis == "keys":
            return super().assumption(claims)
        return "; its parameters are taken to keep their order, and layers to go by their numbers"
