"""A mixture's router has a row for each expert, which goes wherever that expert does."""

from collections.abc import Iterable, Iterator, Mapping

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Move, Remove
from graftd_daemon.core.edits.reorder import is_number, peers
from graftd_daemon.core.edits.reshape import Slice, selections
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

EXPERTS = "experts"
_ROUTERS = ("gate", "router", "e_score_correction_bias", "expert_bias", "moe_statics")

Orders = Mapping[Path, list[int]]  # for each directory of experts, the old number in each place


def count_of(root: Node, experts: Path) -> int | None:
    """How many experts there are: numbered without a gap, or on the first axis of each tensor."""
    node = tree.find(root, experts)
    if node is None or experts[-1:] != (EXPERTS,):
        return None
    if numbers := [int(name) for name in node.children if is_number(name)]:
        return len(numbers) if max(numbers) + 1 == len(numbers) else None
    tensors = [tensor for _, tensor in tree.tensors(node)]
    sizes = {tensor.shape[:1] for tensor in tensors}
    is_fused = len(sizes) == 1 and () not in sizes and any(len(t.shape) > 2 for t in tensors)
    return tensors[0].shape[0] if is_fused else None


def has_router(root: Node, stack: Path) -> bool:
    beside = tree.get(root, stack[:-1]).children
    return stack[-1] == EXPERTS and any(name in beside for name in _ROUTERS)


def _routers(root: Node, experts: Path) -> list[tuple[Path, int]]:
    """The tensors beside the experts that have a part for each, with its axis. Warns of others."""
    home, count = experts[:-1], count_of(root, experts)
    found, left = [], []
    for name, node in tree.get(root, home).children.items():
        if name == EXPERTS or "shared" in name or node.slot.hidden:
            continue
        for at, tensor in tree.tensors(node, (*home, name)):
            axis = 1 if tensor.shape == (1, count) else 0
            # A square kernel has its experts on the other axis.
            if name in _ROUTERS and tensor.shape[axis:][:1] == (count,) and at[-1] != "kernel":
                found.append((at, axis))
            elif count in tensor.shape:
                left.append(paths.spell(at))
    if found and left:
        progress.warn(
            f"left as it is, though it may have a part for each expert: {listed(left, 3)}"
        )
    return found


def following(root: Node, orders: Orders) -> list[Slice]:
    """The slices that give each router the rows of its experts, in their new order."""
    routers = {experts: _routers(root, experts) for experts in orders}
    if lone := [paths.spell(experts) for experts, own in routers.items() if not own]:
        progress.warn(f"no router was found beside {listed(lone, 2)}; if it has one, `slice` it")
    if names := [paths.spell(at) for own in routers.values() for at, _ in own]:
        progress.notice(f"the routers follow: {listed(names, 2)}")
    chosen = ((at, axis, orders[home]) for home, own in routers.items() for at, axis in own)
    return selections(root, chosen)


def after_removal(root: Node, removed: Iterable[Path]) -> Orders:
    gone: dict[Path, set[int]] = {}
    for path in removed:
        if path[-2:-1] == (EXPERTS,) and is_number(path[-1]):
            gone.setdefault(path[:-1], set()).add(int(path[-1]))
    counts = {experts: count_of(root, experts) or 0 for experts in gone}
    kept = {at: [n for n in range(count) if n not in gone[at]] for at, count in counts.items()}
    return {experts: order for experts, order in kept.items() if order}


def after_insertion(root: Node, place: Path, copied: list[Path]) -> list[Slice]:
    """The slices that give each copy of an expert the router's row of its original."""
    experts = place[:-1]
    if not is_number(place[-1]) or not (count := count_of(root, experts)):
        return []
    if not copied or any(path[:-1] != experts or not is_number(path[-1]) for path in copied):
        progress.warn(f"the router of {paths.spell(experts)} has no row for the new experts")
        return []
    order = list(range(count))
    order[int(place[-1]) : int(place[-1])] = [int(path[-1]) for path in copied]
    return following(root, {experts: order})


def keeping(root: Node, orders: Orders) -> Iterator[Change]:
    """The changes that keep these experts, fused or not."""
    removed, moved, fused = list[Path](), list[tuple[Path, Path]](), []
    for experts, order in orders.items():
        node, kept = tree.get(root, experts), {str(old): str(new) for new, old in enumerate(order)}
        if len(kept) < len(order):
            raise UsageError("an expert is listed twice; `cp --insert` makes a copy of one")
        if "0" not in node.children:
            fused += [(at, 0, order) for at, _ in tree.tensors(node, experts)]
            continue
        removed += [(*experts, n) for n in node.children if is_number(n) and n not in kept]
        moved += [((*experts, old), (*experts, new)) for old, new in kept.items() if old != new]
    changes = (*selections(root, fused), Remove(tuple(removed)), Move(tuple(moved)))
    return (change for change in changes if change.touched())


def common_count(root: Node, experts: Path) -> int | None:
    """The number of experts in each layer of the stack around `experts`, if they agree on it."""
    counts = {count_of(root, at) for at in peers(root, experts)}
    if len(counts) > 1 and None not in counts:
        progress.warn(
            f"the layers now have {listed(sorted(map(str, counts)))} experts, and a config has one "
            "number for all; the model loads once they agree"
        )
    return counts.pop() if len(counts) == 1 else None
