"""The changes that edit a graph.

They name only what differs, so on a rewritten file they keep its new attributes and weights.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core.edits.change import Change, tensor_at
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Value
from graftd_daemon.graph import validity
from graftd_daemon.graph.layout import with_values
from graftd_daemon.graph.model import OUTPUT, Declaration, Operation, carrying, operation_of
from graftd_daemon.graph.view import Graph, Vertex, graph_of
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError, ExistsError, NotFoundError
from graftd_protocol.paths import Path


class GraphChange(Change, frozen=True, tag="GraphChange"):
    """A change that leaves a graph whole. One that only follows another describes nothing."""

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return []


class _Workpiece:
    def __init__(self, root: Node) -> None:
        self.graph = graph_of(root)
        self.operations: dict[Vertex, Operation] = {}

    def vertex(self, path: Path) -> Vertex:
        if path not in self.graph.wiring.at:
            raise NotFoundError(f"{paths.spell(path)} is not a node of the graph")
        return self.graph.wiring.at[path]

    def now(self, vertex: Vertex) -> Operation:
        return self.operations.get(vertex, vertex.operation)

    def update(self, vertex: Vertex, **fields: object) -> None:
        self.operations[vertex] = replace(self.now(vertex), **fields)

    def relink(self, vertex: Vertex, names: Mapping[str, str | None]) -> None:
        operation = self.now(vertex)
        if any(name in names for name in operation.captures + operation.mentions):
            self.operations[vertex] = self.graph.dialect.relinked(operation, names)

    def drop_mentions(self, names: Iterable[str]) -> None:
        dropped = dict.fromkeys(names)
        for vertex in self.graph.vertices:
            if vertex.operation.mentions:
                self.relink(vertex, dropped)

    def rename(self, vertex: Vertex, name: str, outputs: tuple[str, ...]) -> dict[str, str]:
        """Rename a vertex and its outputs. Return the new name of each value that has one."""
        old = self.now(vertex)
        own = dict(zip(old.provides, outputs or (name,), strict=True))
        declarations = tuple(replace(d, name=own.get(d.name, d.name)) for d in old.declarations)
        self.update(vertex, name=name, outputs=outputs, declarations=declarations)
        return {before: after for before, after in own.items() if before != after}

    def follow(self, names: Mapping[str, str], readers: list[Vertex]) -> None:
        base, renamed = self.graph.wiring.base, names.keys()

        def followed(references: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(names.get(base(r), base(r)) + r[len(base(r)) :] for r in references)

        for vertex in readers:
            old = vertex.operation
            if not renamed.isdisjoint(map(base, old.inputs + old.controls)):
                self.update(vertex, inputs=followed(old.inputs), controls=followed(old.controls))
            if old.mentions or old.captures:
                self.relink(vertex, names)

    def finish(self, others: Mapping[Path, Value | None]) -> Node:
        values: dict[Path, Value | None] = {
            vertex.path: carrying(vertex.tensor, operation) if vertex.tensor else operation
            for vertex, operation in self.operations.items()
        }
        return with_values(self.graph.root, {**values, **others})


class Splice(GraphChange, frozen=True, tag="Splice"):
    """Reconnect, remove and place nodes. All graph surgery is expressed as this change."""

    lines: tuple[str, ...]
    redirected: tuple[tuple[str, str], ...] = ()  # whoever read one value now reads another
    rewired: tuple[tuple[Path, int, str], ...] = ()
    controlled: tuple[tuple[Path, tuple[str, ...]], ...] = ()
    removed: tuple[Path, ...] = ()
    placed: tuple[tuple[Path, Value], ...] = ()
    unhinted: tuple[Path, ...] = ()  # their recorded shapes may no longer be true
    results: tuple[Declaration, ...] | None = None  # the graph's outputs, if they change
    forced: bool = False
    changed: tuple[Path, ...] = ()  # further paths to report

    def apply(self, root: Node) -> Node:
        work = _Workpiece(root)
        graph = work.graph
        gone = {work.vertex(path) for path in self.removed}
        gone |= {graph.wiring.at[path] for path, _ in self.placed if path in graph.wiring.at}
        self._reconnect(work)
        for path in self.unhinted:
            vertex = work.vertex(path)
            work.operations[vertex] = graph.dialect.without_hints(work.now(vertex))
        if self.results is not None:
            self._declare(work, self.results)
        added = [operation for _, value in self.placed if (operation := operation_of(value))]
        lost = {name for vertex in gone for name in vertex.operation.provides}
        lost -= {"", *(name for operation in added for name in operation.provides)}
        if lost:
            base = graph.wiring.base
            freed = [v for v, op in work.operations.items() if lost.isdisjoint(map(base, op.needs))]
            validity.check_unused(graph, sorted(lost), [*gone, *freed])
            work.drop_mentions(lost)
        return work.finish({**dict.fromkeys(self.removed), **dict(self.placed)})

    def _reconnect(self, work: _Workpiece) -> None:
        graph = work.graph
        routes = {graph.port(old): new for old, new in self.redirected if graph.port(old)}
        for vertex in {each for port in routes if port for each in graph.consumers(port.vertex)}:
            inputs = (routes.get(graph.port(name), name) for name in vertex.operation.inputs)
            work.update(vertex, inputs=tuple(inputs))
            if vertex.operation.captures:
                work.relink(vertex, dict(self.redirected))
        for path, index, name in self.rewired:
            inputs_now = work.now(work.vertex(path)).inputs
            if index >= len(inputs_now):
                raise ConflictError(f"{paths.spell(path)} has no input {index}")
            work.update(
                work.vertex(path), inputs=(*inputs_now[:index], name, *inputs_now[index + 1 :])
            )
        for path, controls in self.controlled:
            work.update(work.vertex(path), controls=controls)

    @staticmethod
    def _declare(work: _Workpiece, results: tuple[Declaration, ...]) -> None:
        for vertex in work.graph.vertices:
            old = work.now(vertex).declarations
            new = [each for each in results if each.name in vertex.operation.outputs]
            if new or any(each.role == OUTPUT for each in old):
                work.update(vertex, declarations=(*(d for d in old if d.role != OUTPUT), *new))

    def check_replay(self, root: Node) -> None:
        work = _Workpiece(root)
        graph, joins = work.graph, list(self.redirected)
        for path, index, name in self.rewired:
            joins += [(old, name) for old in work.vertex(path).operation.inputs[index : index + 1]]
        added = {name for _, v in self.placed if (op := operation_of(v)) for name in op.provides}
        needed = [new for _, new in joins] + [each.name for each in self.results or ()]
        for name in needed:
            if name not in added and graph.port(name) is None:
                raise ConflictError(f"the graph no longer has {name}")
        for old, new in joins:
            if new not in added:
                before, after = graph.signal(graph.port(old)), graph.signal(graph.port(new))
                validity.check_match(before, old, after, new, self.forced)
        if joins and (looped := _cycle(graph_of(self.apply(root)))):
            raise ConflictError(f"it would make a cycle through {looped}")

    def touched(self) -> list[Path]:
        edited: list[tuple[Any, ...]] = [*self.rewired, *self.controlled, *self.placed]
        return [*self.changed, *self.removed, *(edit[0] for edit in edited)]

    def describe(self) -> list[str]:
        return [*self.lines, *(f"remove {paths.spell(path)}" for path in self.removed)]

    def is_bookkeeping(self) -> bool:
        return not self.describe()


def _cycle(graph: Graph) -> Vertex | None:
    return graph.ordered(graph.vertices)[1]


class Relabel(GraphChange, frozen=True, tag="Relabel"):
    """Rename moved or copied nodes, and references to them; for copies, only among copies."""

    labels: tuple[tuple[Path, str], ...]
    copied: bool = False

    def apply(self, root: Node) -> Node:
        work = _Workpiece(root)
        graph, names = work.graph, dict[str, str]()
        for path, label in self.labels:
            vertex = work.vertex(path)
            old = vertex.operation
            name, outputs = graph.dialect.named(old, label, self.copied)
            kept = (d for d in old.declarations if not (self.copied and d.role == OUTPUT))
            work.update(vertex, declarations=tuple(kept))
            names |= work.rename(vertex, name, outputs)
        work.follow(names, list(work.operations) if self.copied else graph.vertices)
        return work.finish({})

    def touched(self) -> list[Path]:
        return [path for path, _ in self.labels]


class RenameValue(GraphChange, frozen=True, tag="RenameValue"):
    """Rename a value, in a format whose values have their own names. Its node stays put."""

    node: Path
    old: str
    new: str

    def apply(self, root: Node) -> Node:
        work = _Workpiece(root)
        graph, vertex = work.graph, work.vertex(self.node)
        if self.old not in vertex.operation.outputs:
            raise NotFoundError(f"{vertex} has no output called {self.old}")
        if graph.port(self.new) or any(self.new in v.operation.inner_names for v in graph.vertices):
            raise ExistsError(f"the graph already uses the name {self.new}; choose another")
        outputs = tuple(self.new if name == self.old else name for name in vertex.operation.outputs)
        work.follow(work.rename(vertex, vertex.operation.name, outputs), graph.vertices)
        return work.finish({})

    def touched(self) -> list[Path]:
        return [self.node]

    def describe(self) -> list[str]:
        return [f"rename the value {self.old} of {paths.spell(self.node)} to {self.new}"]


class Adopt(GraphChange, frozen=True, tag="Adopt"):
    """Makes constants of tensors, with the values that they have by then."""

    operations: tuple[tuple[Path, Operation], ...]

    def apply(self, root: Node) -> Node:
        values = {path: carrying(tensor_at(root, path), op) for path, op in self.operations}
        return with_values(root, values)


class Settle(GraphChange, frozen=True, tag="Settle"):
    """Record that the graph now expects these constants in the dtypes that they have."""

    constants: tuple[Path, ...]

    def apply(self, root: Node) -> Node:
        work = _Workpiece(root)
        for path in self.constants:
            work.update(work.vertex(path), dtype=tensor_at(root, path).dtype)
        return work.finish({})


class Unlink(GraphChange, frozen=True, tag="Unlink"):
    """Check that nothing reads these removed values, and drop the mentions of them."""

    names: tuple[str, ...]

    def apply(self, root: Node) -> Node:
        work = _Workpiece(root)
        validity.check_unused(work.graph, self.names)
        work.drop_mentions(self.names)
        return work.finish({}) if work.operations else root
