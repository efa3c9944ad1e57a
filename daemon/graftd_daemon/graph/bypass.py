"""Cut nodes out of a graph, and join the data that entered them to whatever they fed."""

from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.graph import hints, validity
from graftd_daemon.graph.model import OUTPUT, Operation
from graftd_daemon.graph.signals import agree, differ, reshapes
from graftd_daemon.graph.splice import Splice
from graftd_daemon.graph.surgery import orphans, removal
from graftd_daemon.graph.view import Graph, Port, Vertex
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

Cut = dict[Vertex, None]


class _Feeds(NamedTuple):
    """What reaches one vertex of the cut from outside it."""

    data: list[Port]
    controls: list[str]


def _outside(graph: Graph, cut: Cut, vertex: Vertex) -> list[Vertex]:
    return [consumer for consumer in graph.consumers(vertex) if consumer not in cut]


def _within(graph: Graph, cut: Cut, starts: list[Vertex]) -> Cut:
    return graph.reach(starts, lambda v: [source for source in graph.sources(v) if source in cut])


def _feeds(graph: Graph, cut: Cut, vertex: Vertex) -> _Feeds:
    operations = [member.operation for member in _within(graph, cut, [vertex])]
    data = graph.ports(name for each in operations for name in each.inputs + each.captures)
    controls = graph.ports(name for each in operations for name in each.controls)
    return _Feeds(
        [port for port in dict.fromkeys(data) if port.vertex not in cut],
        [port.name for port in controls if port.vertex not in cut],
    )


def _without_shared_weights(graph: Graph, cut: Cut) -> Cut:
    """Take out of a cut the weights that nodes outside it also use."""
    leaving = [vertex for vertex in cut if _outside(graph, cut, vertex)]
    shared = [vertex for vertex in leaving if graph.is_static(vertex)]
    if not shared or all(map(graph.is_static, cut)):
        return cut
    progress.notice(f"kept {validity.spelled(shared)}, which other nodes use")
    kept = _within(graph, cut, shared)
    return {vertex: None for vertex in cut if vertex not in kept}


def _data_input(graph: Graph, exit: Port, candidates: list[Port], force: bool) -> Port:
    if not candidates:
        raise UsageError(
            f"no data enters {exit} from outside the cut, so there is nothing to join; "
            "`replace` makes it a constant or a placeholder"
        )
    wanted = graph.signal(exit)
    if len(candidates) > 1:
        candidates = [port for port in candidates if not graph.is_static(port.vertex)] or candidates
    fitting = [port for port in candidates if not differ(graph.signal(port), wanted)]
    if wanted.shape is None:  # a scalar beside other data is a setting, such as a rate
        fitting = [port for port in fitting if graph.signal(port).shape != ()] or fitting
    if len(fitting) == 1 or len(candidates) == 1:
        return (fitting or candidates)[0]
    lines = [f"  {port}  {graph.signal(port)}" for port in (fitting or candidates)[:20]]
    heading = (
        f"several inputs could stand in for {exit}, which is {wanted}; choose one with --from:"
        if fitting
        else f"no input matches {exit}, which is {wanted}; "
        + ("choose one with --from:" if force else "--from with -f connects one anyway:")
    )
    raise UsageError("\n".join([heading, *lines]))


def _joins(graph: Graph, cut: Cut, given: list[Port], force: bool) -> dict[Port, Port]:
    exits = [port for v in cut for port in graph.used(v, _outside(graph, cut, v))]
    joins = {}
    for exit in exits:
        candidates = _feeds(graph, cut, exit.vertex).data
        chosen = [port for port in given if port in candidates or len(exits) == 1]
        joins[exit] = source = _data_input(graph, exit, chosen or candidates, force)
        if source.vertex in cut:
            raise UsageError(f"{source} is itself cut out; --from takes a node that stays")
        if source not in candidates:
            validity.check_acyclic(graph, source, _outside(graph, cut, exit.vertex))
        validity.check_match(graph.signal(exit), exit, graph.signal(source), source, force)
    if unused := [port for port in given if port not in joins.values()]:
        raise UsageError(f"--from {unused[0]} feeds nothing that leaves the cut")
    return joins


def _controls(graph: Graph, cut: Cut, joins: dict[Port, Port]) -> dict[Vertex, tuple[str, ...]]:
    """New control inputs, so that what ran before a cut node runs before its consumers."""
    found: dict[Vertex, list[str]] = {}
    for vertex in cut:
        consumers = _outside(graph, cut, vertex)
        if not consumers:
            continue
        feeds, name = _feeds(graph, cut, vertex), vertex.operation.name
        data = [source for exit, source in joins.items() if exit.vertex is vertex]
        data = data or [port for port in feeds.data if not graph.is_static(port.vertex)]
        for consumer in consumers:
            controls = found.setdefault(consumer, list(consumer.operation.controls))
            controls += feeds.controls
            if name in controls:
                controls[:] = [each for each in controls if each != name]
                controls += [port.vertex.operation.name for port in data]
    unique = {vertex: tuple(dict.fromkeys(names)) for vertex, names in found.items()}
    return {vertex: names for vertex, names in unique.items() if names != vertex.operation.controls}


def _stand_ins(joins: dict[Port, Port]) -> dict[Path, Operation]:
    """The Identity nodes that keep the names of the graph's outputs in a cut."""
    found = {}
    for exit, source in joins.items():
        old = exit.vertex.operation
        results = tuple(d for d in old.declarations if (d.role, d.name) == (OUTPUT, exit.name))
        if results:
            first = exit.vertex.path not in found
            path = exit.vertex.path if first else (*exit.vertex.path, str(exit.number))
            found[path] = Operation(
                old.name if first else "",
                "Identity",
                (source.name,),
                outputs=(exit.name,),
                declarations=results,
            )
    return found


def bypass(graph: Graph, vertices: list[Vertex], given: list[Port], force: bool) -> Splice:
    cut = _without_shared_weights(graph, dict.fromkeys(vertices))
    joins = _joins(graph, cut, given, force)
    controls, stand_ins = _controls(graph, cut, joins), _stand_ins(joins)
    spared = {source.vertex for source in joins.values()}
    spared |= {port.vertex for names in controls.values() for port in graph.ports(names)}
    # What fed an end of the graph is its new end, and not dead.
    for end in (vertex for vertex in cut if not graph.consumers(vertex)):
        if not end.operation.results:
            fed = _feeds(graph, cut, end).data
            spared |= {port.vertex for port in fed if not graph.is_static(port.vertex)}
    if not spared and not any(graph.sources(vertex) for vertex in cut):
        raise UsageError(f"no data enters {validity.spelled(cut)}; `rm` removes unused nodes")
    gone = [
        vertex for vertex in (*cut, *orphans(graph, cut, spared)) if vertex.path not in stand_ins
    ]
    consumers = [each for exit in joins for each in _outside(graph, cut, exit.vertex)]
    splice = Splice(
        tuple(f"use {source} in place of {exit}" for exit, source in joins.items()),
        redirected=tuple((exit.name, source.name) for exit, source in joins.items()),
        controlled=tuple((vertex.path, names) for vertex, names in controls.items()),
        removed=removal(gone),
        placed=tuple(stand_ins.items()),
        forced=force,
        changed=tuple(dict.fromkeys(consumer.path for consumer in consumers)),
    )
    pairs = [(graph.signal(exit), graph.signal(source)) for exit, source in joins.items()]
    if all(agree(*pair) for pair in pairs):
        return splice
    starts = consumers + [exit.vertex for exit in joins if exit.vertex.path in stand_ins]
    return hints.refreshing(graph, splice, starts, any(reshapes(*pair) for pair in pairs))
