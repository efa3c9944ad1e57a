"""Keep a graph whole under commands that know nothing of graphs, such as `mv`, `rm` and `cast`."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Value
from graftd_daemon.graph import hints, layout, validity
from graftd_daemon.graph.model import Dialect, Operation, operation_of
from graftd_daemon.graph.splice import Adopt, GraphChange, Relabel, Settle, Splice, Unlink
from graftd_daemon.graph.view import Graph, Port, Vertex, ViewedDialect, dialect_of, graph_of
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError, ExistsError, UsageError
from graftd_protocol.paths import Path


class _Edit:
    """A command's own change, and the tree as far as it has been followed."""

    def __init__(self, dialect: Dialect, before: Node, after: Node, change: Change) -> None:
        self.dialect, self.before, self.after, self.change = dialect, before, after, change
        self.gone, self.arrived = layout.differences(before, after)
        # Not only new values: nodes came, went or took each other's places.
        self.is_structural = self.gone.keys() != self.arrived.keys() or any(
            operation_of(value) is not operation_of(self.gone[path])
            for path, value in self.arrived.items()
        )

    @cached_property
    def old(self) -> Graph:
        return graph_of(self.before)

    @property
    def new(self) -> Graph:
        return graph_of(self.after)

    def tensors(self) -> Iterator[tuple[Path, Value | None, AnyTensor]]:
        """Each tensor that arrived, as it is now, after what it replaced."""
        for path in self.arrived:
            value = tree.get(self.after, path).value
            if isinstance(value, Tensor | Encoded):
                yield path, self.gone.get(path), value

    @cached_property
    def carries_nodes(self) -> bool:
        """Whether operations were moved or copied, as against tensors put in constants' places."""
        has_operations = any(isinstance(value, Operation) for value in self.arrived.values())
        return isinstance(self.change, Move) or (isinstance(self.change, Copy) and has_operations)


class GraphConventions(ViewedDialect, frozen=True, tag="GraphConventions"):
    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        if isinstance(change, GraphChange) or after is before:
            return
        if dialect_of(after) is None:
            raise UsageError("the root of a graph cannot be replaced")
        edit = _Edit(self, before, after, change)
        for step in (_adopt, _relabel, _unlink, _check_successors, _convert, _reshape):
            for follower in step(edit):
                edit.after = follower.apply(edit.after)
                yield follower


def _adopt(edit: _Edit) -> Iterator[Change]:
    """Make each tensor from elsewhere the constant that it replaces, or a new one."""
    dialect, operations = edit.dialect, list[tuple[Path, Operation]]()
    for path, value in () if edit.carries_nodes else edit.arrived.items():
        old = edit.gone.get(path)
        if isinstance(value, Operation):
            raise UsageError(
                f"{paths.spell(path)} is an operation of another graph, and only constants can be "
                "grafted; name those"
            )
        if not isinstance(value, Tensor | Encoded) or isinstance(old, Operation):
            raise UsageError(
                f"{paths.spell(path)} would be a {value.type_label()}, and a graph holds only "
                "operations and constants; `replace NODE --const VALUE` makes a constant of a node"
            )
        if not dialect.holds(value):
            kind = value.dtype if isinstance(value, Tensor) else value.encoding
            raise UsageError(f"{paths.spell(path)} would be {kind}, which this format cannot hold")
        own = operation_of(old) or dialect.constant(dialect.name_at(path), value.dtype)
        if own is not operation_of(value):
            operations.append((path, own))
    if operations:
        yield Adopt(tuple(operations))


def _relabel(edit: _Edit) -> Iterator[Change]:
    if edit.carries_nodes:
        moved = ((path, operation_of(value)) for path, value in edit.arrived.items())
        labels = tuple((path, edit.dialect.name_at(path, op.label)) for path, op in moved if op)
        yield Relabel(labels, copied=isinstance(edit.change, Copy))


def _unlink(edit: _Edit) -> Iterator[Change]:
    if not edit.is_structural:
        return
    if edit.arrived:
        _check_names(edit)
    gone = {op: path for path, value in edit.gone.items() if (op := operation_of(value))}
    stayed = {operation_of(value) for value in edit.arrived.values()}
    lost = []
    for operation, path in gone.items():
        is_replaced = path in edit.arrived and not edit.carries_nodes
        if is_replaced or (operation in stayed and isinstance(edit.change, Move)):
            continue
        if operation.results:
            raise ConflictError(
                f"{paths.spell(path)} gives {operation.results[0]}, an output of the graph; "
                "`prune` chooses other outputs"
            )
        providers = edit.new.wiring.providers if edit.arrived else {}
        lost += [name for name in operation.provides if name and name not in providers]
    if lost:
        yield Unlink(tuple(lost))


def _check_names(edit: _Edit) -> None:
    new = edit.new
    repeated = validity.repeated_names(new)
    if repeated and (found := repeated - validity.repeated_names(edit.old)):
        raise ExistsError(f"the graph already uses the name {min(found)}; choose another")
    inner = {name for vertex in new.vertices for name in vertex.operation.inner_names}
    for path in edit.arrived if inner else ():
        for name in inner.intersection(new.wiring.at[path].operation.outputs):
            if name not in edit.old.wiring.providers:
                raise ExistsError(f"a subgraph already uses the name {name}; choose another")


def _check_successors(edit: _Edit) -> Iterable[Change]:
    """Check that a node which `mv -f` or `cp -f` put in another's place suits its consumers."""
    moved = {operation_of(v) for v in edit.arrived.values() if isinstance(edit.change, Move)}
    for path in edit.arrived if edit.carries_nodes else ():
        if path not in edit.gone or operation_of(edit.gone[path]) in moved:
            continue
        old, new = edit.old, edit.new
        was, vertex = old.wiring.at[path], new.wiring.at[path]
        if looped := new.ordered([vertex])[1]:
            raise UsageError(f"that would make a cycle through {looped}; `bypass` cuts a node out")
        for port in old.used(was, old.consumers(was)):
            before, now = old.signal(port), new.signal(new.port(port.name))
            validity.check_match(before, port, now, "its successor", None)
    return ()


def _cast_after(graph: Graph, vertex: Vertex, dtype: str) -> tuple[Path, Operation] | None:
    name, path, consumers = Port(vertex).name, (*vertex.path, "cast"), graph.consumers(vertex)
    if vertex.operation.results:
        raise UsageError(f"{vertex} is an output of the graph, so it must keep its dtype")
    if [(each.path, each.operation.op) for each in consumers] == [(path, "Cast")]:
        label, wanted = Port(consumers[0]).name, graph.signal(Port(consumers[0])).dtype
        if consumers[0].operation.results:
            raise UsageError(f"{consumers[0]} is an output of the graph, so it cannot change")
    elif graph.used(vertex, consumers):
        label, wanted = graph.dialect.name_at(path, name), vertex.operation.dtype
        if tree.find(graph.root, path) or graph.port(label):
            raise ExistsError(f"{vertex} needs a cast, and {paths.spell(path)} is taken")
    else:
        return None
    return path, graph.dialect.cast(label, name, dtype, wanted or dtype)


def _convert(edit: _Edit) -> Iterator[Change]:
    """Add a Cast after each constant whose dtype changed, so its consumers get the old one."""
    converted = {
        path: tensor.dtype
        for path, _, tensor in edit.tensors()
        if (operation := operation_of(tensor)) and tensor.dtype != operation.dtype
    }
    if not converted:
        return
    graph = edit.new
    found = (_cast_after(graph, graph.wiring.at[path], dtype) for path, dtype in converted.items())
    if casts := [cast for cast in found if cast]:
        progress.notice(
            "the graph still computes in its own dtypes, through a Cast after each constant: "
            + validity.spelled(paths.spell(path) for path, _ in casts)
        )
        new = (cast for path, cast in casts if path not in graph.wiring.at)
        routes = tuple((cast.inputs[0], cast.provides[0]) for cast in new)
        yield Splice((), redirected=routes, placed=tuple(casts))
    yield Settle(tuple(converted))


def _reshape(edit: _Edit) -> Iterator[Change]:
    """Warn of a constant's new shape. It is allowed, since a bias is resized separately."""
    changed: list[Vertex] = []
    for path, was, tensor in () if edit.carries_nodes else edit.tensors():
        may_be_a_shape = tensor.dtype.startswith("int")
        if not isinstance(was, Tensor | Encoded) or (
            was.shape == tensor.shape and not may_be_a_shape
        ):
            continue
        old, new = edit.old, edit.new
        vertex = new.wiring.at[path]
        before, now = old.signal(Port(old.wiring.at[path])), new.signal(Port(vertex))
        if before.shape != now.shape and new.consumers(vertex):
            progress.warn(
                f"{vertex} was {before} and is now {now}; it feeds "
                f"{validity.spelled(new.consumers(vertex))}, and `compare` shows if that still runs"
            )
        changed += [vertex] if before[1:] != now[1:] else []
    if changed:
        yield hints.refreshing(edit.new, Splice(()), changed, reshaped=True)
