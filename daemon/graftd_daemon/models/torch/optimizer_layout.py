"""The change that lays out an optimizer for a new list of parameters."""

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.edits.reshape import Shaping
from graftd_daemon.core.edits.split_concat import Batch, Regroup
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.build import build, from_python, nested, sequence
from graftd_daemon.core.tree.node import ITEM, Node, Slot
from graftd_daemon.core.tree.rewrite import Renewer
from graftd_daemon.core.values import Container, Scalar
from graftd_protocol import paths
from graftd_protocol.paths import Path


class Seat(Stored, frozen=True, tag="Seat"):
    """A parameter's new place. Its state comes from `sources`, with `moments` rearranged."""

    key: int | str
    group: int
    name: str | None
    sources: tuple[Path, ...]
    moments: tuple[str, ...] = ()
    by: Shaping | Regroup | None = None
    batch: Batch | None = None
    piece: int = 0


def _state(table: Node, seat: Seat) -> Node:
    sources = [tree.get(table, source) for source in seat.sources]
    children = dict(sources[0].children)
    for name in seat.moments:
        values = [tree.get(source, (name,)).value for source in sources]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if isinstance(seat.by, Shaping):
            new = seat.by.shaped(tensors[0], (*seat.sources[0], name))
        else:
            assert seat.by and seat.batch
            new = seat.by.regrouped(tensors, seat.batch)[seat.piece]
        children[name] = replace(children[name], value=new)
    return replace(sources[0], children=children)


def _with_list(group: Node, name: str, items: list[object]) -> Node:
    old = group.children.get(name)
    if old is None:
        return group
    new = replace(from_python(items), rank=old.rank, slot=old.slot)
    return replace(group, children={**group.children, name: new})


class Reseat(Change, frozen=True, tag="Reseat"):
    """Rewrite an optimizer's state and groups. A group that lost its last parameter goes."""

    optimizer: Path
    seats: tuple[Seat, ...]
    keeps_groups: bool = False  # even those that are empty now

    def _states(self, table: Node) -> Node:
        assert isinstance(table.value, Container)
        entries, used = [], set()
        for seat in self.seats:
            if seat.sources:
                state = _state(table, seat)
                state = Renewer().copy(state) if seat.sources[0] in used else state
                used.add(seat.sources[0])
                slot = ITEM if isinstance(seat.key, str) else Slot(key=Node(Scalar(seat.key)))
                entries.append(nested(str(seat.key), state, slot))
        hidden = [(name, child) for name, child in table.children.items() if child.slot.hidden]
        return build(table.value, entries + [nested(n, child, child.slot) for n, child in hidden])

    def _groups(self, table: Node) -> Node:
        assert isinstance(table.value, Container)
        groups = []
        for number, (_, group) in enumerate(tree.entries(table)):
            seats = [seat for seat in self.seats if seat.group == number]
            if seats or self.keeps_groups or not tree.get(group, ("params",)).children:
                group = _with_list(group, "params", [seat.key for seat in seats])
                groups.append(_with_list(group, "param_names", [seat.name for seat in seats]))
        return sequence(table.value, groups)

    def apply(self, root: Node) -> Node:
        draft, (states, groups) = Draft(root), self.touched()
        draft.assign(states, self._states(tree.get(root, states)))
        draft.assign(groups, self._groups(tree.get(root, groups)))
        return draft.finish()

    def touched(self) -> list[Path]:
        return [(*self.optimizer, "state"), (*self.optimizer, "param_groups")]

    def describe(self) -> list[str]:
        return [f"lay out {paths.spell(self.optimizer)} for {len(self.seats):,} parameters"]
