"""Commands that move, copy and remove nodes."""

from itertools import islice
from typing import Annotated

from graftd_daemon.commands.edit import graft
from graftd_daemon.commands.framework import other_checkpoint, weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Force, edit
from graftd_daemon.core import tree
from graftd_daemon.core.edits import rename
from graftd_daemon.core.edits.change import Copy, Move, Pairs, Remove
from graftd_daemon.core.edits.reorder import SortLayers, numbered
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Located, Node, is_kind
from graftd_daemon.core.values import Container
from graftd_daemon.graph import address
from graftd_daemon.models import routers
from graftd_daemon.models.quantized import guard
from graftd_protocol import paths
from graftd_protocol.errors import ExistsError, NotFoundError, UsageError
from graftd_protocol.paths import Path

Sources = Annotated[list[str], Arg("SRC", "path", "nodes or patterns")]
Destination = Annotated[
    str, Arg("DEST", "path", "a new name, or a directory; one that ends in / is made if missing")
]
Recursive = Annotated[bool, Flag("-r -R", "accepted from habit: directories are always included")]


def select_all(root: Node, patterns: list[str]) -> list[Located]:
    if not patterns:
        raise UsageError("name at least one node")
    return select.outermost([match for text in patterns for match in weights.stored(root, text)])


def _is_directory(root: Node, destination: str) -> bool:
    existing = tree.find(root, select.destination(root, destination))
    return not paths.split(destination)[-1] or bool(existing and not existing.is_leaf)


def route(root: Node, sources: list[Path], destination: str) -> Pairs:
    """Where each source goes: into a directory under its own name, or to a new name."""
    target = select.destination(root, destination)
    existing = tree.find(root, target)
    if _is_directory(root, destination):
        holder = existing and existing.value
        if isinstance(holder, Container) and holder.is_sequence and existing:
            end = len(tree.listing(existing))
            return tuple((path, (*target, str(end + n))) for n, path in enumerate(sources))
        pairs = tuple((path, target + path[-1:]) for path in sources)
    elif len(sources) > 1:
        raise UsageError(
            f"{len(sources):,} nodes cannot all be called {paths.spell(target)}; "
            "end the destination with / to make it a directory"
        )
    else:
        pairs = ((sources[0], target),)
    arrivals: dict[Path, Path] = {}
    for source, new in pairs:
        if arrivals.setdefault(new, source) != source:
            both = f"{paths.spell(arrivals[new])} and {paths.spell(source)}"
            raise ExistsError(f"{both} would both become {paths.spell(new)}")
    return pairs


def _wrapped(root: Node, source: Path, target: Path, into: Path) -> Pairs:
    """`mv model model/model`. A container stays where it is, and its entries move down."""
    node = tree.get(root, source)
    if tree.find(root, into) is not None and into[: len(source)] == source:
        raise UsageError(f"cannot move {paths.spell(source)} into itself")
    if isinstance(node.value, Container) and node.value.separator:
        return tuple(((*source, name), (*target, name)) for name in tree.listing(node))
    return ((source, target),)


@edit(
    "mv", "Edit", "mv features backbone/", "mv 'module/*' /", "mv model model/model", follows=True
)
def move(call: Call, sources: Sources, destination: Destination, force: Force = False) -> None:
    """Move or rename nodes.

    An existing directory receives each source under its own name, and a list receives it at its
    end. Entries keep their place in the file's order, and a state dict's `_metadata` follows. In an
    ONNX model it also renames a value, such as an output of the graph.
    """
    root, pairs = call.root, list[tuple[Path, Path]]()
    try:
        selected = [path for path, _ in select_all(root, sources)]
    except NotFoundError:
        if sources[1:] or not (change := address.value_renaming(root, sources[0], destination)):
            raise
        call.edit.apply(change)
        return
    destination = weights.stored_destination(root, sources[0], destination)
    into = select.destination(root, destination)
    if len(selected) > 1:  # `mv * backbone/` may match the destination too
        selected = [path for path in selected if path != into]
    if () in selected:
        raise UsageError("the root cannot be moved; name its entries, as in `mv /* DEST/`")
    for source, target in route(root, selected, destination):
        if source == target:
            raise UsageError(
                f"{paths.spell(source)} is already there; to move its entries up, "
                f"use `mv {paths.spell(source)}/* {paths.spell(source[:-1])}`"
            )
        is_below_itself = target[: len(source)] == source
        pairs += _wrapped(root, source, target, into) if is_below_itself else [(source, target)]
    call.edit.apply(Move(tuple(pairs), force))


def _graft(call: Call, sources: list[str], destination: str, force: bool) -> None:
    found = [other_checkpoint.resolve(call, text) for text in sources]
    target = select.destination(call.root, destination)
    is_directory = _is_directory(call.root, destination)
    chosen = []
    for checkpoint in call.others.values():
        matches = [m for other in found if other.checkpoint is checkpoint for m in other.matches]
        nodes = dict(select.outermost(matches))
        if () in nodes and is_directory:  # a root has no name to go under
            root = nodes[()]
            if not root.is_directory:
                raise UsageError(
                    f"{checkpoint.path} is one value without a name; "
                    f"give it one, as in {paths.spell((*target, 'NAME'))}"
                )
            if tree.find(call.root, target) is None:
                destination = paths.spell(target)
            else:
                nodes = {(n,): child for n, child in root.children.items() if not child.slot.hidden}
        guard.warn_of_parts(checkpoint.root, nodes)
        chosen.append((checkpoint, nodes))
    pairs = iter(route(call.root, [path for _, nodes in chosen for path in nodes], destination))
    for checkpoint, nodes in chosen:
        graft.graft(call, checkpoint, nodes, tuple(islice(pairs, len(nodes))), force)


def _insert(call: Call, sources: list[str], place: Path, is_foreign: bool) -> None:
    """Add copies after the last layer, and then move them into place."""
    if is_foreign:
        others = [other_checkpoint.resolve(call, text) for text in sources]
        found = [(other.checkpoint, match) for other in others for match in other.matches]
    else:
        found = [(call.session.checkpoint, match) for match in select_all(call.root, sources)]
    spare, move = rename.making_room(call.root, place, len(found))
    selected, stack = [path for _, (path, _) in found], place[:-1]
    if () in selected and not is_foreign:
        raise UsageError("the root cannot be copied; name a layer")
    if is_foreign:
        for (checkpoint, (path, node)), target in zip(found, spare, strict=True):
            guard.warn_of_parts(checkpoint.root, [path])
            graft.graft(call, checkpoint, {path: node}, ((path, target),), False)
    else:
        call.edit.apply(Copy(tuple(zip(selected, spare, strict=True))))
    if move.pairs:
        call.edit.apply(move)
        if not is_kind(tree.get(call.root, stack), "list", "tuple"):
            call.edit.apply(SortLayers(stack, (numbered(place[-1]) or ("",))[0]))
    if call.follows:
        for change in routers.after_insertion(call.root, place, [] if is_foreign else selected):
            call.edit.apply(change)


@edit(
    "cp",
    "Edit",
    "cp model ema",
    "cp layers/3 layers/4",
    "cp layers/{2..3} layers/4 --insert",
    "cp other.pt::/encoder /backbone",
    follows=True,
)
def copy(
    call: Call,
    sources: Sources,
    destination: Destination,
    force: Force = False,
    recursive: Recursive = False,
    insert: Annotated[
        bool, Flag("--insert", "DEST is a numbered layer; move it and later ones up")
    ] = False,
) -> None:
    """Copy nodes, from this checkpoint or from another.

    It takes no time or memory, and the copy is independent of the original when saved. A source
    written FILE::PATH is grafted from that file, whatever its format.
    """
    foreign = [text for text in sources if other_checkpoint.is_other(text)]
    if 0 < len(foreign) < len(sources):
        raise UsageError("copy from this checkpoint and from others in separate commands")
    if insert:
        _insert(call, sources, select.destination(call.root, destination), bool(foreign))
        return
    if foreign:
        _graft(call, sources, destination, force)
        return
    selected = [path for path, _ in select_all(call.root, sources)]
    if () in selected:
        raise UsageError("the root cannot be copied; name its entries, as in `cp /* DEST/`")
    destination = weights.stored_destination(call.root, sources[0], destination)
    call.edit.apply(Copy(route(call.root, selected, destination), force))


@edit(
    "rm",
    "Edit",
    "rm optimizer",
    "rm '**/num_batches_tracked'",
    "rm --renumber layers/{8..11}",
    follows=True,
)
def remove(
    call: Call,
    paths: Annotated[list[str], Arg("PATH", "path", "nodes or patterns")],
    recursive: Recursive = False,
    renumber: Annotated[bool, Flag("--renumber", "move later layers down into the gaps")] = False,
) -> None:
    """Remove nodes, with all that is below them."""
    targets = [path for path, _ in select_all(call.root, paths)]
    shifts = rename.closing_gaps(call.root, targets) if renumber and () not in targets else []
    orders = routers.after_removal(call.root, targets) if renumber and call.follows else {}
    for change in (*routers.following(call.root, orders), Remove(tuple(targets)), *shifts):
        call.edit.apply(change)
