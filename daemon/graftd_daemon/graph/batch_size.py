"""Let the batch size vary in a graph that was exported with a fixed one."""

import re
from math import prod

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import literals
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.tensor import dense
from graftd_daemon.graph import hints, surgery
from graftd_daemon.graph.model import HINT, INPUT, Operation, carrying
from graftd_daemon.graph.signals import UNKNOWN, Signal, exact
from graftd_daemon.graph.splice import Splice
from graftd_daemon.graph.validity import spelled
from graftd_daemon.graph.view import Graph, Port, Vertex
from graftd_protocol import paths
from graftd_protocol.errors import ExistsError, UsageError

_PROBE = 7919  # a prime batch size, which shows in any size that is a multiple of the batch

# These give nothing for each sample, whatever the batch size was.
_SUMMARIES = re.compile(
    "Shape|ShapeN|Size|Rank|Reduce.*|Arg(Max|Min)|Mean|Sum|Prod|Max|Min|All|Any"
)

Target = tuple[int, ...]


def fixed_inputs(graph: Graph, named: list[Vertex]) -> tuple[list[Vertex], int]:
    """The inputs to change, and their batch size. With none named, all that have a fixed one."""
    sizes = {
        vertex: shape[0]
        for vertex in graph.vertices
        if vertex.operation.kind == INPUT and (shape := graph.signal(Port(vertex)).shape)
        if isinstance(shape[0], int)
    }
    if others := [vertex for vertex in named if vertex not in sizes]:
        raise UsageError(f"not an input whose first size is fixed: {spelled(others)}")
    inputs = list(dict.fromkeys(named or sizes))
    if not inputs:
        raise UsageError("no input of this graph has a fixed first size; `info` lists them")
    if len({sizes[vertex] for vertex in inputs}) > 1:
        found = spelled(f"{vertex} has {sizes[vertex]}" for vertex in inputs)
        raise UsageError(f"the first sizes differ: {found}; name the inputs that hold the batch")
    return inputs, sizes[inputs[0]]


def _has_batch(signal: Signal) -> bool:
    return any(isinstance(n, int) and n > 0 and n % _PROBE == 0 for n in signal.shape or ())


def _is_open(signal: Signal) -> bool:
    return exact(signal.shape) is None


def _lists_samples(signal: Signal) -> bool:
    """Whether the batch has an axis of its own, or else leads."""
    shape = signal.shape or ()
    return _PROBE in shape or _has_batch(Signal(shape=shape[:1]))


def _inner_axis(data: Signal, old: Signal, batch: int) -> int | None:
    """The one axis of a Reshape's result that a batch which is not first can go to."""
    before, after = exact(data.shape), exact(old.shape)
    if not (before and after and _PROBE in before[1:]):
        return None
    outer = prod(before[: before.index(_PROBE)])
    axes = [n for n, size in enumerate(after) if size == batch and prod(after[:n]) == outer]
    return axes[0] if len(axes) == 1 else None


def _opened(target: Target, data: Signal, old: Signal, batch: int) -> Target | None:
    """A Reshape's constant target with the batch left to -1, or None if it has no such form."""
    if (axis := _inner_axis(data, old, batch)) and target[axis] == batch:
        return exact(tuple(-1 if n == axis else size for n, size in enumerate(old.shape or ())))
    if target[:1] in ((-1,), (0,)):
        return target
    is_first = not data.shape or data.shape[0] in (_PROBE, None)
    if not (is_first and target[:1] == (batch,)):
        return target if -1 in target else None
    known = old.shape or (None,) * len(target)
    rest = exact(tuple(was if n == -1 else n for n, was in zip(target, known, strict=False)))
    return rest and (-1, *rest[1:])


def _joins_a_constant(inputs: list[Signal], output: Signal, batch: int) -> bool:
    """Whether a Concat puts something of the old batch size beside the batch."""
    firsts = {signal.shape[0] for signal in inputs if signal.shape}
    return {_PROBE, batch} <= firsts and (output.shape or [None])[0] in (_PROBE, batch, None)


def _loses_batch(graph: Graph, vertex: Vertex, inputs: list[Signal], output: Signal) -> bool:
    """Whether a node keeps only the old number of samples, or takes no other.

    The first is silent when the graph runs, since a later node broadcasts the one sample.
    """
    operation = vertex.operation
    if _has_batch(output) or _SUMMARIES.fullmatch(operation.op):
        return False
    if operation.op == "Resize":  # its sizes hold the batch, however little is known of its input
        return not _is_open(output) and (_has_batch(inputs[0]) or _is_open(inputs[0]))
    if not any(map(_has_batch, inputs)) or any(map(_is_open, inputs)):
        return False
    old = [graph.signal(graph.port(name)) for name in operation.inputs]
    return not _is_open(graph.dialect.infer(operation, old)[0])


def trace(graph: Graph, inputs: list[Vertex], batch: int, force: bool) -> dict[Vertex, Target]:
    """Infer every shape for another batch size. Return the Reshapes that need a new target."""
    probed: dict[Port, Signal] = {}
    for port in map(Port, inputs):
        dtype, shape, _ = graph.signal(port)
        probed[port] = Signal(dtype, (_PROBE, *(shape or ())[1:]))
    downstream, targets, stuck = graph.reach(inputs, graph.consumers), {}, []
    for vertex in graph.ordered(downstream)[0]:
        operation = vertex.operation
        if vertex not in downstream or operation.kind == INPUT:
            continue
        progress.current().advance()
        ports = [graph.port(name) for name in operation.inputs]
        given = [
            probed.get(port, UNKNOWN) if port and port.vertex in downstream else graph.signal(port)
            for port in ports
        ]
        is_reshape = operation.op == "Reshape" and len(ports) == 2 and ports[1]
        if is_reshape and (target := given[1].integers) and not _has_batch(Signal(shape=target)):
            data = given[0]
            if _has_batch(data) or _is_open(data):
                new = _opened(target, data, graph.signal(Port(vertex)), batch)
                if new is None:
                    stuck.append(vertex)
                elif new != target:
                    targets[vertex], given[1] = new, given[1]._replace(values=new)
        signals = graph.dialect.infer(operation, given)
        probed |= {Port(vertex, number): signal for number, signal in enumerate(signals)}
        if signals and vertex not in stuck[-1:]:
            joins = operation.op.startswith("Concat") and _joins_a_constant(
                given, signals[0], batch
            )
            if joins or _loses_batch(graph, vertex, given, signals[0]):
                stuck.append(vertex)
    if stuck:
        text = f"the batch size {batch} is built into {spelled(stuck)}"
        if not force:
            raise UsageError(f"{text}; export the model again, or add -f and `replace` the sizes")
        progress.warn(f"{text}, so another size will not run")
    results = [port for port in graph.results() if port.vertex in downstream]
    if unsure := [port for port in results if not _lists_samples(probed.get(port, UNKNOWN))]:
        progress.warn(f"the batch could not be followed as far as {spelled(unsure)}")
    return targets


def reshaping(graph: Graph, targets: dict[Vertex, Target]) -> Splice:
    """Give each Reshape a constant of its own, since the old one may have other readers."""
    placed, rewired, lines, readers = [], [], [], dict[Vertex, list[Vertex]]()
    for vertex, target in targets.items():
        [old], path = graph.ports(vertex.operation.inputs[1:]), (*vertex.path, "batch_shape")
        name = graph.dialect.name_at(path, vertex.operation.label)
        if tree.find(graph.root, path) or graph.port(name):
            raise ExistsError(f"{vertex} needs a new shape, and {paths.spell(path)} is taken")
        dtype = graph.signal(old).dtype or "int64"
        raw = literals.encode(list(target), dtype, (len(target),))
        assert raw is not None
        constant: Operation = graph.dialect.constant(name, dtype)
        placed.append((path, carrying(dense(inline(raw), dtype, (len(target),)), constant)))
        rewired.append((vertex.path, 1, name))
        lines.append(f"reshape to {list(target)} at {vertex}")
        readers.setdefault(old.vertex, []).append(vertex)
    unused = [
        source
        for source, freed in readers.items()
        if graph.is_static(source) and not source.operation.results
        if set(graph.consumers(source)) <= set(freed)
    ]
    splice = Splice(
        tuple(lines),
        rewired=tuple(rewired),
        removed=surgery.removal([*unused, *surgery.orphans(graph, unused, ())]),
        placed=tuple(placed),
        forced=True,
    )
    return hints.refreshing(graph, splice, targets, reshaped=False)


def _retyped(graph: Graph, vertex: Vertex, signal: Signal) -> Operation:
    """An input with another shape. It keeps its place among the graph's inputs."""
    old = vertex.operation
    new = graph.dialect.placeholder(Port(vertex).name, signal)
    declarations = (
        replace(each, fields=new.declarations[0].fields) if each.role == INPUT else each
        for each in old.declarations
        if each.role != HINT
    )
    return replace(new, declarations=tuple(declarations))


def widening(graph: Graph, inputs: list[Vertex], name: str) -> Splice:
    """Open the first size of each input, and declare the outputs anew."""
    placed, lines = [], []
    for vertex in (graph.wiring.at[each.path] for each in inputs):
        dtype, shape, _ = graph.signal(Port(vertex))
        signal = Signal(
            dtype, (None if graph.dialect.numbers_outputs else name, *(shape or ())[1:])
        )
        placed.append((vertex.path, _retyped(graph, vertex, signal)))
        lines.append(f"take {vertex} as {signal}")
    splice = Splice(tuple(lines), placed=tuple(placed), forced=True)
    starts = [graph.wiring.at[path] for path, _ in placed]
    return hints.refreshing(graph, splice, starts, reshaped=True)
