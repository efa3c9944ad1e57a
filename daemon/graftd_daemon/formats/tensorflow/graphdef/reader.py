"""A GraphDef as a tree of operations and constants."""

from collections.abc import Iterator

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.values import Value
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.tensorflow.graphdef import attributes, constants
from graftd_daemon.formats.tensorflow.graphdef.dialect import GraphDefDialect
from graftd_daemon.graph import layout, validity
from graftd_daemon.graph.model import CONSTANT, INPUT, Fields, Operation, carrying
from graftd_protocol.errors import FormatError

NODE = wire.block(1)
_KINDS = {
    "Const": CONSTANT,
    **dict.fromkeys(("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"), INPUT),
}
_EMPTY_VALUE = attributes.attribute("value")


def _constant(fields: Fields, name: str) -> tuple[AnyTensor, Fields, Fields] | None:
    """The tensor, its other fields, and the node's fields with a gap where it was."""
    for index in range(len(fields) - 1, -1, -1):
        tag, value = fields[index]
        if tag != attributes.ATTRIBUTE or (isinstance(value, bytes) and b"value" not in value):
            continue
        entry = dict(wire.parse(value))
        if entry.get(attributes.KEY) == b"value":
            held = wire.parse(entry.get(attributes.VALUE, b""))
            if len(held) != 1 or held[0][0] != attributes.TENSOR:
                return None
            found = constants.decode(wire.parse(held[0][1]), name)
            return found and (*found, (*fields[:index], _EMPTY_VALUE, *fields[index + 1 :]))
    return None


def _nodes(messages: list[wire.Message]) -> Iterator[tuple[str, Value]]:
    known: dict[wire.Message, tuple[Fields, tuple[str, ...]]] = {}
    task = progress.current()
    for message in messages:
        (names, ops, inputs), rest = wire.leading_strings(message, 3)
        shared = known.get(rest)
        if shared is None:
            task.advance()
            fields = wire.parse(rest)
            if min(fields, key=wire.tag_of, default=(99, 0))[0] < attributes.DEVICE:
                (names, ops, inputs), rest = wire.leading_strings(wire.parse(message), 3)
                fields = wire.parse(rest)
            is_alone = isinstance(rest, bytes) and attributes.COLOCATION not in rest
            shared = known[rest] = fields, () if is_alone else attributes.colocated(fields)
        if not names or not ops:
            raise FormatError("the file is damaged: a node lacks its name or its operation")
        name, op, (fields, mentions) = names[-1], ops[-1], shared
        controls: tuple[str, ...] = ()
        if "^" in "".join(inputs):
            controls = tuple([each[1:] for each in inputs if each[:1] == "^"])
            inputs = [each for each in inputs if each[:1] != "^"]
        found = _constant(fields, name) if op == "Const" else None
        if found is None:
            kind = _KINDS.get(op, "")
            yield name, Operation(name, op, tuple(inputs), fields, controls, mentions, kind)
            continue
        tensor, others, fields = found
        operation = Operation(
            name,
            op,
            tuple(inputs),
            fields,
            controls,
            mentions,
            CONSTANT,
            tensor_fields=others,
            dtype=tensor.dtype,
        )
        yield name, carrying(tensor, operation)


def from_data(data: Data, candidate: Candidate, format: str) -> Checkpoint:
    fields = wire.parse(data, is_file=True)
    dialect = GraphDefDialect(fields=tuple([field for field in fields if field[0] != NODE]))
    root = layout.plant(dialect, _nodes(wire.every(fields, NODE)))
    problems = validity.problems_of(root)
    return Checkpoint(root, format, candidate.path, (candidate.file,), problems=problems)


def read(candidate: Candidate) -> Checkpoint:
    return from_data(candidate.file.extent(), candidate, "graphdef")
