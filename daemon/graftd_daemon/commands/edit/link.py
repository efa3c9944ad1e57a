"""`link`: say which parameters an optimizer holds."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Record, edit
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Put, tensor_at
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch import folder_links, optimizer_links
from graftd_daemon.models.torch.link_record import LinkSlots
from graftd_daemon.models.torch.slot_matching import OptimizerSlot, Shapes, by_order, is_parameter
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Groups = dict[int, list[OptimizerSlot]]


class LinkedGroup(Record, kw_only=True):
    group: int
    parameters: list[str]


class Linked(Edited, kw_only=True):
    """The parameters of each group that has any, in the order of its slots."""

    groups: list[LinkedGroup]


def _patterns_by_group(patterns: list[str], groups: Groups, count: int) -> dict[int, str]:
    """Give each group its pattern. Empty groups need none, and braces may stand for several."""
    for given in (patterns, [each for text in patterns for each in select.expand_braces(text)]):
        if len(given) == len(groups):
            return dict(zip(groups, given, strict=True))
        if len(given) == count:
            return {number: given[number] for number in groups}
    sizes = listed([str(len(slots)) for slots in groups.values()], 8)
    raise UsageError(
        f"it has {counted(len(groups), 'group')}, of {sizes} parameters, so link needs "
        f"{counted(len(groups), 'pattern')}; join paths as in {{a,b}}"
    )


def _file_order(root: Node) -> Shapes:
    """Every tensor that could be a parameter, in stored order."""
    return {
        path: tensor.shape
        for weights in anatomy.models_in(root).values()
        for path, tensor in weights.items()
        if is_parameter(root, path, tensor)
    }


def _matches(root: Node, pattern: str, order: Shapes) -> Shapes:
    """The parameters that a pattern names, in the model's order. A tie is one parameter."""
    selected, found = select.select_tensors(root, pattern), {}
    ties = {tensor.tie for _, tensor in selected}
    homes = {anatomy.home_of(root, path) for path, _ in selected}
    for path, shape in order.items():
        if (tie := tensor_at(root, path).tie) in ties and anatomy.home_of(root, path) in homes:
            ties.remove(tie)
            found[path] = shape
    return found


def _as_written(root: Node, pattern: str, matched: Shapes) -> Shapes:
    found: Shapes = {}
    for choice in select.expand_braces(pattern):
        found |= _matches(root, choice, matched)
    return found


def _settled(groups: Groups, candidates: dict[int, list[Shapes]], others: set[Path]) -> list[Path]:
    """Each slot's parameter. What one group takes, or another optimizer has, settles the rest."""
    chosen: dict[int, list[Path]] = {}
    while len(chosen) < len(groups):
        count, rivals = len(chosen), list[Path]()
        for number in (number for number in groups if number not in chosen):
            taken = {path for found in chosen.values() for path in found}
            fits = [
                fit
                for shapes in candidates[number]
                for gone in (taken | others, taken)
                if (
                    fit := by_order(groups[number], {p: shapes[p] for p in shapes if p not in gone})
                )
            ]
            if not fits:
                raise UsageError(_misfit(number, groups[number], candidates[number][0], taken))
            if open_choices := next((each for each in fits[0] if each[1:]), None):
                rivals = rivals or open_choices
                continue
            chosen[number] = [choices[0] for choices in fits[0]]
            if any(fit != fits[0] and sorted(fit) == sorted(fits[0]) for fit in fits):
                progress.warn(
                    f"group {number} is linked in the model's order, and would also fit in the "
                    "order of the braces; --as-written takes that"
                )
        if len(chosen) == count:
            names = listed([paths.spell(path) for path in rivals], 3)
            raise UsageError(f"a slot could still be any of {names}; name only those it trains")
    return [path for number in groups for path in chosen[number]]


def _misfit(number: int, slots: list[OptimizerSlot], shapes: Shapes, taken: set[Path]) -> str:
    free = [list(shape) for path, shape in shapes.items() if path not in taken]
    wanted = ["unknown" if slot.shape is None else str(list(slot.shape)) for slot in slots]
    return (
        f"group {number} has {counted(len(slots), 'slot')}, of shapes {listed(wanted)}; its "
        f"pattern gives {counted(len(free), 'parameter')} that no other group has"
        + (f", of shapes {listed(list(map(str, free)))}" if free else "")
    )


def _store(call: Call, at: Path, groups: Groups, parameters: list[Path]) -> None:
    names = (".".join(path[len(anatomy.home_of(call.root, path)) :]) for path in parameters)
    values = [
        ((*at, "param_groups", n, "param_names"), [next(names) for _ in groups.get(int(n), ())])
        for n in tree.listing(tree.get(call.root, (*at, "param_groups")))
    ]
    call.edit.apply(Put(tuple((p, from_python(value)) for p, value in values), "its names"))


@edit(
    "link",
    "Edit",
    "link optimizer 'model/{layers/3,head}'",
    "link optimizer model/layers/0 model/layers/1",
    "link ema/shadow_params model",
    since="0.2.0",
)
def link(
    call: Call,
    optimizer: Annotated[str, Arg("OPTIMIZER", "path", "a torch optimizer, or a list of tensors")],
    patterns: Annotated[list[str], Arg("PATTERN", "path", "the parameters of each group")],
    as_written: Annotated[
        bool, Flag("--as-written", "order a group as its braces are, and not as the model is")
    ] = False,
    store: Annotated[
        bool, Flag("--store", "also write the names into the groups, as torch's `param_names`")
    ] = False,
) -> Linked:
    """Say which parameters an optimizer holds, where the file cannot show it, so that it follows.

    A pattern may match more than its group holds, if order and shape settle the rest. The link
    lasts until the next save, or with --store for good.
    """
    root = call.root
    at, node = select.select_one(root, optimizer)
    is_optimizer = anatomy.is_optimizer(node)
    slots = (optimizer_links.slots_of if is_optimizer else optimizer_links.slots_of_list)(node)
    if not slots:
        raise UsageError(f"{paths.spell(at)} is neither a torch optimizer nor a list of tensors")
    if store and not is_optimizer:
        raise UsageError("a list has no place for names, so --store needs an optimizer")
    groups: Groups = {}
    for slot in slots:
        groups.setdefault(slot.group, []).append(slot)
    count = len(node.children["param_groups"].children) if is_optimizer else 1
    known = folder_links.lineup(root) if node.slot.hidden else None
    order, candidates = known.shapes if known else _file_order(root), {}
    for number, pattern in _patterns_by_group(patterns, groups, count).items():
        matched = _matches(root, pattern, order)
        written = _as_written(root, pattern, matched)
        candidates[number] = [written] if as_written else [matched, written]
    bound = optimizer_links.bindings(root) if is_optimizer else ()
    others = {c[0] for b in bound if b.optimizer != at and b.is_certain for c in b.choices}
    parameters = _settled(groups, candidates, others)
    if known and known.reason and not as_written and not folder_links.keeps_order(root):
        progress.warn(
            f"{known.reason}, so tensors of one shape are linked in the order of their names; "
            "--as-written takes the order of the braces"
        )
    ranks = {path: rank for rank, path in enumerate(order)}
    places = [(slot.group, ranks[path]) for slot, path in zip(slots, parameters, strict=True)]
    is_built = bool(known and known.name) and places == sorted(places)
    if store:
        _store(call, at, groups, parameters)
    call.edit.apply(LinkSlots(at, tuple(parameters), is_built))
    spelled = map(paths.spell, parameters)
    return Linked(
        groups=[
            LinkedGroup(group=number, parameters=[next(spelled) for _ in members])
            for number, members in groups.items()
        ]
    )
