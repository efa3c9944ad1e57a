"""What every edit of a graph must pass."""

from collections import Counter
from collections.abc import Iterable

from graftd_daemon.core import progress
from graftd_daemon.core.tree.node import Node
from graftd_daemon.graph.signals import Signal, agree, differ, dtypes_differ
from graftd_daemon.graph.view import Graph, Port, Vertex, graph_of
from graftd_protocol.errors import ConflictError, UsageError
from graftd_protocol.units import listed


def spelled(things: Iterable[object]) -> str:
    return listed([str(thing) for thing in things], 12)


def repeated_names(graph: Graph) -> set[str]:
    """The names that more than one node, or more than one value, has."""
    operations, found = [vertex.operation for vertex in graph.vertices], set[str]()
    nodes = [each.name for each in operations if each.name]
    for names in (nodes, [name for each in operations for name in each.outputs if name]):
        if len(set(names)) < len(names):
            found.update(name for name, count in Counter(names).items() if count > 1)
    return found


def problems(graph: Graph) -> tuple[str, ...]:
    """Describe a graph's missing inputs and repeated names. No edit adds to these."""
    found = []
    if dangling := graph.dangling():
        inputs = spelled(f"{vertex} reads {name}" for vertex, name in dangling)
        found.append(f"the graph will not load, as an input is missing: {inputs}; `rewire` it")
    if repeated := repeated_names(graph):
        found.append(f"more than one node or value has the name {spelled(sorted(repeated))}")
    return tuple(found)


def problems_of(root: Node) -> tuple[str, ...]:
    return problems(graph_of(root))


def check_match(
    old: Signal, old_name: object, new: Signal, new_name: object, force: bool | None
) -> None:
    """Refuse a source of another dtype, or shape unless forced. None means there is no -f."""
    both = f"{old_name} is {old}, and {new_name} is {new}"
    if dtypes_differ(old, new):
        raise UsageError(f"the dtypes do not match: {both}")
    if differ(old, new):
        if not force:
            how = "`rewire -f` connects" if force is None else "add -f to connect"
            raise UsageError(f"the shapes do not match: {both}; {how} them anyway")
        progress.warn(f"the shapes do not match: {both}")
    elif not agree(old, new):
        progress.notice(
            f"part of the shape or dtype is unknown, so it was not fully checked: {both}"
        )


def check_acyclic(graph: Graph, source: Port, consumers: Iterable[Vertex]) -> None:
    if source.vertex.operation.op in graph.dialect.loop_ops:
        return
    ancestors = graph.reach([source.vertex], graph.forward_sources)
    for consumer in consumers:
        if consumer in ancestors:
            raise UsageError(
                f"that would make a cycle: {source} depends on {consumer}; "
                "choose a source that comes before it"
            )


def check_unused(graph: Graph, names: Iterable[str], spared: Iterable[Vertex] = ()) -> None:
    """Refuse to lose values that something still reads."""
    ignored, readers = set(spared), graph.wiring.readers
    users = {name: [v for v in readers.get(name, ()) if v not in ignored] for name in names}
    lines = [f"{name} feeds {spelled(dict.fromkeys(vs))}" for name, vs in users.items() if vs]
    if lines:
        rest = f"; and {len(lines) - 8:,} more" if len(lines) > 8 else ""
        raise ConflictError(
            f"that would leave a dangling input: {'; '.join(lines[:8])}{rest}. "
            "`bypass` joins the two sides, `rewire` changes one input, and `prune` keeps a part"
        )
