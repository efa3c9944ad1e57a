"""A tree read as a graph: who feeds whom, and what flows between them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Value
from graftd_daemon.graph.model import (
    CONSTANT,
    INPUT,
    METADATA,
    OUTPUT,
    Dialect,
    Operation,
    operation_of,
)
from graftd_daemon.graph.signals import UNKNOWN, Signal, refined
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_SHAPE_ELEMENTS = 16


class Vertex:
    __slots__ = ("operation", "path", "rank", "value")

    def __init__(self, path: Path, value: Value, operation: Operation, rank: int) -> None:
        self.path, self.value, self.operation, self.rank = path, value, operation, rank

    def __str__(self) -> str:
        return paths.spell(self.path)

    @property
    def tensor(self) -> AnyTensor | None:
        return self.value if isinstance(self.value, Tensor | Encoded) else None


class Port(NamedTuple):
    """One output of a vertex."""

    vertex: Vertex
    number: int = 0

    def __str__(self) -> str:
        return f"{self.vertex}:{self.number}" if self.number else str(self.vertex)

    @property
    def name(self) -> str:
        operation = self.vertex.operation
        if operation.outputs:
            return operation.outputs[self.number]
        return f"{operation.name}:{self.number}" if self.number else operation.name


def split_number(name: str) -> tuple[str, int]:
    """`split:1` as the node and the number of its output."""
    node, colon, number = name.rpartition(":")
    is_number = colon and number.isascii() and number.isdecimal() and len(number) < 10
    return (node, int(number)) if is_number else (name, 0)


def _constant_signal(tensor: AnyTensor) -> Signal:
    values = None
    is_short = len(tensor.shape) <= 2 and tensor.count <= _SHAPE_ELEMENTS
    if tensor.dtype in ("int32", "int64") and is_short and isinstance(tensor, Tensor):
        code: Any = "i" if dtypes.ITEM_SIZES[tensor.dtype] == 4 else "q"
        values = tuple(memoryview(contents(tensor).read()).cast(code))
    return Signal(tensor.dtype, tensor.shape, values)


class Wiring:
    """The edges of one version of the tree. `strays` are entries that are not operations."""

    def __init__(self, children: Mapping[str, Node], numbers_outputs: bool) -> None:
        self.children = children
        self.vertices: list[Vertex] = []
        self.strays: list[tuple[Path, Value]] = []
        self.signals: dict[Vertex, tuple[Signal, ...]] = {}
        self._numbers_outputs = numbers_outputs
        pending: list[tuple[Path, Mapping[str, Node]]] = [((), children)]
        for prefix, siblings in pending:
            for name, child in siblings.items():
                if name == METADATA and not prefix and child.slot.hidden:
                    continue
                value, path = child.value, (*prefix, name)
                if value is not None:
                    operation = value if type(value) is Operation else operation_of(value)
                    if operation is None:
                        self.strays.append((path, value))
                    else:
                        self.vertices.append(Vertex(path, value, operation, child.rank))
                if child.children:
                    pending.append((path, child.children))
        self.vertices.sort(key=attrgetter("rank"))

    @cached_property
    def at(self) -> dict[Path, Vertex]:
        return {vertex.path: vertex for vertex in self.vertices}

    @cached_property
    def providers(self) -> dict[str, Vertex]:
        if self._numbers_outputs:
            return {vertex.operation.name: vertex for vertex in self.vertices}
        return {name: v for v in self.vertices for name in v.operation.outputs if name}

    def base(self, name: str) -> str:
        """The name under which a value is in `providers`."""
        return split_number(name)[0] if self._numbers_outputs and ":" in name else name

    def port(self, name: str) -> Port | None:
        vertex = self.providers.get(name)
        if vertex is not None:
            outputs = vertex.operation.outputs
            return Port(vertex, outputs.index(name) if outputs else 0)
        vertex = self.providers.get(self.base(name))
        return Port(vertex, split_number(name)[1]) if vertex else None

    @cached_property
    def readers(self) -> dict[str, list[Vertex]]:
        """The vertices that read each base name, whether or not anything provides it."""
        found: dict[str, list[Vertex]] = {}
        for vertex in self.vertices:
            for name in vertex.operation.needs:
                found.setdefault(self.base(name) if ":" in name else name, []).append(vertex)
        found.pop("", None)
        return found


class Graph:
    def __init__(self, root: Node, dialect: Dialect, wiring: Wiring) -> None:
        self.root, self.dialect, self.wiring = root, dialect, wiring
        self.vertices, self.port = wiring.vertices, wiring.port
        self._inferred: dict[object, tuple[Signal, ...]] = {}

    def ports(self, names: Iterable[str]) -> list[Port]:
        return [port for port in map(self.port, names) if port]

    def sources(self, vertex: Vertex) -> list[Vertex]:
        return [port.vertex for port in self.ports(vertex.operation.needs)]

    def consumers(self, vertex: Vertex) -> list[Vertex]:
        readers = self.wiring.readers
        found = (each for name in vertex.operation.provides for each in readers.get(name, ()))
        return list(dict.fromkeys(found))

    def used(self, vertex: Vertex, consumers: Iterable[Vertex]) -> list[Port]:
        """Its outputs that these consumers read, or that are outputs of the graph."""
        names = [name for c in consumers for name in c.operation.inputs + c.operation.captures]
        found = self.ports(names + vertex.operation.results)
        return sorted({port for port in found if port.vertex is vertex}, key=attrgetter("number"))

    def reach(
        self, starts: Iterable[Vertex], step: Callable[[Vertex], Iterable[Vertex]]
    ) -> dict[Vertex, None]:
        """The starts and all that steps lead to, nearest first."""
        seen = dict.fromkeys(starts)
        pending = list(seen)
        for vertex in pending:
            for other in step(vertex):
                if other not in seen:
                    seen[other] = None
                    pending.append(other)
        return seen

    def forward_sources(self, vertex: Vertex) -> list[Vertex]:
        """Its sources, without the edge that closes a loop."""
        loops = self.dialect.loop_ops
        return [source for source in self.sources(vertex) if source.operation.op not in loops]

    def ordered(self, starts: Iterable[Vertex]) -> tuple[list[Vertex], Vertex | None]:
        """The starts and their ancestors, sources first; and a vertex on a cycle, if any is."""
        done: dict[Vertex, bool] = {}
        order, looped = [], None
        stack = [(vertex, False) for vertex in reversed(list(starts))]
        while stack:
            vertex, leaving = stack.pop()
            if leaving:
                done[vertex] = True
                order.append(vertex)
            elif vertex not in done:
                done[vertex] = False
                stack.append((vertex, True))
                stack += [(source, False) for source in reversed(self.forward_sources(vertex))]
            elif not done[vertex]:
                looped = vertex
        return order, looped

    def is_static(self, vertex: Vertex) -> bool:
        """Whether it is computed from constants alone."""
        seen, stack = {vertex}, [vertex]
        while stack:
            operation = stack.pop().operation
            ports = self.ports(operation.inputs + operation.captures)
            if operation.kind == INPUT or not (ports or operation.kind == CONSTANT):
                return False
            stack += [port.vertex for port in ports if port.vertex not in seen]
            seen.update(port.vertex for port in ports)
        return True

    def results(self) -> list[Port]:
        """The declared outputs; or, where there are none, the computed values that nothing uses."""
        declared = [d for v in self.vertices for d in v.operation.declarations if d.role == OUTPUT]
        if declared or not self.dialect.numbers_outputs:
            return self.ports(each.name for each in sorted(declared, key=attrgetter("order")))
        ends = [v for v in self.vertices if not self.consumers(v) and self.signals(v)]
        return [Port(v) for v in [v for v in ends if not self.is_static(v)] or ends]

    def dangling(self) -> list[tuple[Vertex, str]]:
        wiring = self.wiring
        needed = {name for vertex in self.vertices for name in vertex.operation.needs}
        missing = {wiring.base(name) for name in needed - wiring.providers.keys()}
        missing -= {""}
        lost = sorted(name for name in missing if name not in wiring.providers)
        return [(vertex, name) for name in lost for vertex in wiring.readers[name]]

    def signal(self, port: Port | None) -> Signal:
        signals = self.signals(port.vertex) if port else ()
        return signals[port.number] if port and port.number < len(signals) else UNKNOWN

    def signals(self, vertex: Vertex) -> tuple[Signal, ...]:
        known = self.wiring.signals
        if vertex in known:
            return known[vertex]
        progress.current().advance()
        entered: dict[Vertex, list[Port | None]] = {}
        stack = [vertex]
        while stack:
            top = stack.pop()
            if top in known:
                continue
            ports = entered.get(top)
            if ports is None:
                ports = entered[top] = [self.port(name) for name in top.operation.inputs]
                waiting = [p[0] for p in ports if p and p[0] not in known and p[0] not in entered]
                if waiting:
                    stack.append(top)
                    stack += waiting
                    continue
            inputs = []
            for port in ports:
                outputs = known.get(port[0], ()) if port else ()
                inputs.append(outputs[port[1]] if port and port[1] < len(outputs) else UNKNOWN)
            known[top] = self._infer(top, inputs)
        return known[vertex]

    def _infer(self, vertex: Vertex, inputs: list[Signal]) -> tuple[Signal, ...]:
        operation, dialect = vertex.operation, self.dialect
        if vertex.value is not operation and (tensor := vertex.tensor):
            return (_constant_signal(tensor),)
        # Layers repeat, and so do the questions about them.
        key = operation.op, operation.fields, len(operation.outputs), *inputs
        signals = self._inferred.get(key)
        if signals is None:
            signals = self._inferred[key] = dialect.infer(operation, inputs)
        if operation.declarations:
            return tuple(refined(s, dialect.declared(operation, n)) for n, s in enumerate(signals))
        return signals


class ViewedDialect(Dialect, frozen=True, tag="ViewedDialect"):
    """A dialect that caches the last wirings, which must not refer back to the root."""

    wirings: list[Wiring] = []  # noqa: RUF012


def dialect_of(root: Node) -> ViewedDialect | None:
    recipe = root.value.recipe if isinstance(root.value, Container) else None
    return recipe if isinstance(recipe, ViewedDialect) else None


def graph_of(root: Node) -> Graph:
    dialect = dialect_of(root)
    if dialect is None:
        raise UsageError("this checkpoint holds no graph; open a frozen GraphDef or an ONNX model")
    recent = list(dialect.wirings)
    wiring = next((each for each in recent if each.children is root.children), None)
    if wiring is None:
        wiring = Wiring(root.children, dialect.numbers_outputs)
        dialect.wirings[:] = [*recent[-1:], wiring]
    return Graph(root, dialect, wiring)
