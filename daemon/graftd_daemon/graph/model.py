"""Operations, and what a format must say about its own."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from graftd_daemon.core.edits.conventions import Conventions
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor, Traits
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Value
from graftd_daemon.graph.signals import Signal
from graftd_protocol.paths import Path

Fields = tuple[tuple[int, Any], ...]  # a format's own, which only its dialect looks into

INPUT, CONSTANT = "input", "constant"
OUTPUT, HINT = "output", "hint"
METADATA = "__metadata__"  # a hidden entry of the root, which is no part of the graph


class Declaration(Stored, frozen=True, tag="Declaration"):
    """What the graph says of one of an operation's values. It goes where the operation goes."""

    role: str  # INPUT, OUTPUT, HINT, or a format's own
    order: int
    name: str
    fields: Fields


class Operation(Value, frozen=True, tag="Operation"):
    """A node of a graph. `outputs` is empty where a format numbers them, as in `name:1`."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()  # an empty name is an optional input that is left out
    fields: Fields = ()
    controls: tuple[str, ...] = ()  # must run first, and give no data
    mentions: tuple[str, ...] = ()  # named but not needed, as in colocation
    kind: str = ""  # INPUT, CONSTANT or neither
    outputs: tuple[str, ...] = ()
    captures: tuple[str, ...] = ()  # read from inside its subgraphs
    declarations: tuple[Declaration, ...] = ()
    inner_names: tuple[str, ...] = ()  # defined inside its subgraphs
    tensor_fields: Fields = ()  # what its file says of a constant's tensor, besides the values
    dtype: str | None = None  # of a constant, as its consumers expect it

    @property
    def provides(self) -> tuple[str, ...]:
        return self.outputs or (self.name,)

    @property
    def needs(self) -> tuple[str, ...]:
        return self.inputs + self.captures + self.controls

    @property
    def label(self) -> str:
        """The name that its path is made from."""
        if self.name and not self.kind:
            return self.name
        return next(filter(None, self.provides), self.op)

    @property
    def results(self) -> list[str]:
        """Those of its values that are declared as outputs of the graph."""
        return [each.name for each in self.declarations if each.role == OUTPUT]

    def type_label(self) -> str:
        return self.op

    def describe(self) -> str:
        controls = (f"^{name}" for name in self.controls)
        return f"{self.op}({', '.join((*self.inputs, *controls))})"

    def essence(self) -> object:
        """What `diff` compares: not the order of attributes, nor shapes that are only hints."""
        fields = sorted(self.fields, key=lambda field: field[1] if type(field[1]) is bytes else b"")
        declared = [(d.role, d.name, d.fields) for d in self.declarations if d.role != HINT]
        return self.op, self.needs, self.outputs, tuple(fields), self.tensor_fields, *declared

    def note(self) -> str:
        return "graph input" if self.kind == INPUT else "graph output" if self.results else ""


class ConstantTraits(Traits, frozen=True, tag="ConstantTraits"):
    """A constant's traits, which hold its operation since they outlive edits of its values."""

    operation: Operation | None = None


def operation_of(value: Value | None) -> Operation | None:
    if isinstance(value, Operation):
        return value
    if isinstance(value, Tensor | Encoded) and isinstance(value.traits, ConstantTraits):
        return value.traits.operation
    return None


def carrying(tensor: AnyTensor, operation: Operation) -> AnyTensor:
    traits = tensor.traits
    own = ConstantTraits(conjugate=traits.conjugate, negative=traits.negative, operation=operation)
    return replace(tensor, traits=own)


class Dialect(Conventions, frozen=True, tag="Dialect"):
    format: ClassVar[str]
    separator: ClassVar[str]
    numbers_outputs: ClassVar[bool]  # and so declares no outputs: any node can be fetched
    loop_ops: ClassVar[tuple[str, ...]] = ()  # a cycle through one of these is a loop

    def ir_version(self, root: Node) -> int | None:
        return None

    def opsets(self) -> list[tuple[str, int]]:
        """The domain and version of each operator set that the file imports."""
        return []

    def name_at(self, path: Path, like: str = "") -> str:
        """The name for a path, in the style of another name. Raises if it would not be legal."""
        raise NotImplementedError

    def named(self, operation: Operation, name: str, copied: bool) -> tuple[str, tuple[str, ...]]:
        """The `name` and `outputs` that give an operation this label."""
        raise NotImplementedError

    def relinked(self, operation: Operation, names: Mapping[str, str | None]) -> Operation:
        """Rename an operation's `captures` and `mentions`. None drops a mention."""
        raise NotImplementedError

    def attributes(self, operation: Operation) -> dict[str, Any]:
        raise NotImplementedError

    def infer(self, operation: Operation, inputs: Sequence[Signal]) -> tuple[Signal, ...]:
        """Infer an operation's outputs from its `op`, its `fields` and its inputs."""
        raise NotImplementedError

    def declared(self, operation: Operation, index: int) -> Signal:
        """What the file declares of an output. Only a format with declarations needs this."""
        raise NotImplementedError

    def without_hints(self, operation: Operation) -> Operation:
        """Drop the shapes that the file recorded for an operation's values."""
        raise NotImplementedError

    def declaration(self, role: str, order: int, name: str, signal: Signal) -> Declaration:
        raise NotImplementedError

    def holds(self, tensor: AnyTensor) -> bool:
        raise NotImplementedError

    def constant(self, name: str, dtype: str) -> Operation:
        raise NotImplementedError

    def placeholder(self, name: str, signal: Signal) -> Operation:
        raise NotImplementedError

    def cast(self, name: str, source: str, old: str, new: str) -> Operation:
        raise NotImplementedError
