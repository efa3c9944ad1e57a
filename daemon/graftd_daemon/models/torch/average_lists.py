"""A list of averaged weights, such as `shadow_params`, follows the parameters that it lists."""

from collections.abc import Callable

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, tensor_at
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.edits.reshape import Shaping
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tree.build import sequence
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import Renewer
from graftd_daemon.core.values import Container
from graftd_daemon.models import anatomy, weight_copies
from graftd_daemon.models.torch import link_record, optimizer_links
from graftd_daemon.models.torch.optimizer_follower import AmbiguousError, Claim, Follower
from graftd_daemon.models.torch.optimizer_layout import Seat
from graftd_daemon.models.torch.slot_matching import Binding
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed


class Relist(Change, frozen=True, tag="Relist"):
    """Rewrite a list of tensors. Here a seat's sources are whole paths."""

    holder: Path
    seats: tuple[Seat, ...]

    def apply(self, root: Node) -> Node:
        items = []
        for seat in self.seats:
            tensors = [require_dense(tensor_at(root, path), path) for path in seat.sources]
            if isinstance(seat.by, Shaping):
                tensors = [seat.by.shaped(tensors[0], seat.sources[0])]
            elif seat.by and seat.batch:
                tensors = [seat.by.regrouped(tensors, seat.batch)[seat.piece]]
            items.append(Renewer().copy(Node(tensors[0])))
        container, draft = tree.get(root, self.holder).value, Draft(root)
        assert isinstance(container, Container)
        draft.assign(self.holder, sequence(container, items))
        return draft.finish()

    def touched(self) -> list[Path]:
        return [self.holder]

    def describe(self) -> list[str]:
        return [f"lay out {paths.spell(self.holder)} for {len(self.seats):,} parameters"]


def _bindings(root: Node) -> list[Binding]:
    found = weight_copies.directories(root)[1:]
    averages = [at for at, node in found if weight_copies.is_average(at[-1], node)]
    lists = [
        (at, slots)
        for at, node in found
        if anatomy.LINK in node.children or any(weight_copies.is_within(at, a) for a in averages)
        if (slots := optimizer_links.slots_of_list(node))
    ]
    models = anatomy.models_in(root) if lists else {}
    return [optimizer_links.bind(root, at, slots, models) for at, slots in lists]


def _seat(follower: Follower, at: Path, number: int, claim: Claim) -> Seat:
    """A claim's seat. A tensor that the old average cannot give starts as the model's."""
    path, by, batch, piece = claim.heir
    start = Seat(number, 0, None, (path,))
    sources = [state for state, _ in follower.sources(claim)]
    is_replaced = claim.slot and not by and claim.slot.shape != follower.weights[path].shape
    if None in sources or is_replaced:
        return start
    own = tuple((*at, *state) for state in sources if state)
    return replace(start, sources=own, by=by, batch=batch, piece=piece)


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    for binding in _bindings(trail.before):
        at = trail.new_path(binding.optimizer)
        node = None if at is None else tree.find(root, at)
        if at is None or node is None or not binding.choices:
            continue
        follower = Follower(binding, trail, root)
        if optimizer_links.slots_of_list(node) != binding.slots or not follower.homes:
            continue
        for sort in follower.sorts():
            root = apply(sort)
        follower.look_at(root)
        try:
            claims = follower.claims()
        except AmbiguousError as error:
            rivals = listed([paths.spell(path) for path in error.args[0]], 3)
            progress.warn(
                f"{paths.spell(at)} is left as it is: by order and shape the link is ambiguous "
                f"between {rivals}. `undo`, and `link` can settle it"
            )
            continue
        seats = [_seat(follower, at, number, claim) for number, claim in enumerate(claims)]
        old = [(((*at, str(slot.key)),), None) for slot in binding.slots]
        if [(seat.sources, seat.by) for seat in seats] != old:
            root = apply(Relist(at, tuple(seats)))
            size = counted(len(seats), "tensor")
            progress.notice(f"{paths.spell(at)} follows: {size}{follower.assumption(claims)}")
        if link := link_record.renewed(binding, at, [claim.heir.path for claim in claims], root):
            root = apply(link)
