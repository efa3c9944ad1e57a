"""Variables as a tree, and the record of renames from which a save updates the graphs."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import conventions, dependants
from graftd_daemon.core.edits.change import Change, Move
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Shape
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Format, Job
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
KERAS_LAYER = "layer_with_weights-"
_VALUE = ATTRIBUTES + "VARIABLE_VALUE"


def name_at(path: Path, node: Node) -> str:
    return keys.key_text(path, node, "/")


def keras_layers(names: Iterable[str]) -> dict[str, list[int]]:
    """For each model and nested model, the numbers of its layers, as they first appear."""
    stacks: dict[str, dict[int, None]] = {}
    for name in names:
        for found in re.finditer(f"{KERAS_LAYER}([0-9]{{1,6}})/", name):
            stacks.setdefault(name[: found.start(1)], {})[int(found[1])] = None
    return {stem: list(numbers) for stem, numbers in stacks.items()}


def named_tensors(node: Node, path: Path = ()) -> Iterator[tuple[Path, str, AnyTensor]]:
    for at, tensor in tree.tensors(node, path):
        yield at, name_at(at, tree.get(node, at[len(path) :])), tensor


class TensorFlowNames(conventions.Conventions, frozen=True, tag="TensorFlowNames"):
    """What the file said of its variables, by the names that they had in the tree."""

    stored: Mapping[str, tuple[str, str, Shape]]  # key, dtype and shape
    origins: Mapping[str, str | None]  # for each name that a move has touched
    object_graph: Encoded | None = None
    meta_graph: Data | None = None
    is_v1: bool = False
    is_saved_model: bool = False

    def origin(self, name: str) -> str | None:
        former = self.origins.get(name, name)
        return former if former in self.stored else None

    def key(self, name: str) -> str:
        if self.object_graph is None or ATTRIBUTES in name or name == OBJECT_GRAPH:
            return name
        former = self.origin(name)
        return name if former is not None and self.stored[former][0] == former else name + _VALUE

    def stored_keys(self, keys: list[object]) -> list[object]:
        return [self.key(keys[0])] if len(keys) == 1 and isinstance(keys[0], str) else keys

    def misfit(self, root: Node) -> str | None:
        """How the variables differ from those that a SavedModel's graph expects."""
        now = {name: (tensor.dtype, tensor.shape) for _, name, tensor in named_tensors(root)}
        if gone := [name for name in self.stored if name not in now]:
            return f"would no longer find {listed(gone)}"
        for name, (dtype, shape) in now.items():
            if name not in self.stored:
                return f"has no variable {name}"
            _, old_dtype, old_shape = self.stored[name]
            if (dtype, shape) != (old_dtype, old_shape):
                return f"needs {name} to be {old_dtype} {list(old_shape)}"
        return None

    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        if self.object_graph and (OBJECT_GRAPH,) in change.touched():
            raise UsageError(f"{OBJECT_GRAPH} cannot be edited; it follows your other edits")
        if self.is_saved_model and (misfit := self.misfit(after)):
            raise UsageError(
                f"that would break the SavedModel: the graph in saved_model.pb {misfit}. Only "
                "values can change here; for other edits, first `save PREFIX --format tensorflow`"
            )
        if alike := dependants.reshaped_alike(before, change):
            progress.notice(f"slots follow: {listed(['/'.join(at) for at in alike.targets])}")
            yield alike
        if not isinstance(change, Move) or self.is_saved_model:
            return
        yield renamed(before, change)
        if slots := dependants.left_behind(before, after, change):
            progress.notice(f"slots follow: {listed(['/'.join(new) for _, new in slots.pairs])}")
            yield from (slots, renamed(after, slots))

    def follow_command(self, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
        from graftd_daemon.formats.tensorflow import listed_slots

        if self.object_graph and not self.is_saved_model:
            listed_slots.follow(trail, root, apply)

    def variable_names(self) -> dict[str | None, str]:
        """What the program called each stored variable, such as `dense/kernel`."""
        from graftd_daemon.formats.tensorflow import object_graph

        assert self.object_graph is not None
        names = object_graph.variable_names(next(strings.unpack(self.object_graph)))
        return {name: names.get(key, "") for name, (key, _, _) in self.stored.items()}


def renamed(before: Node, move: Move) -> "VariablesRenamed":
    names = {}
    for source, target in sorted(move.pairs, key=lambda pair: len(pair[0])):
        for at, name, _ in named_tensors(node := tree.get(before, source), source):
            if at == source or not move.values_only or not node.is_leaf:
                names[name] = "/".join(target + at[len(source) :])
    return VariablesRenamed(names)


class VariablesRenamed(Change, frozen=True, tag="VariablesRenamed"):
    names: Mapping[str, str]

    def apply(self, root: Node) -> Node:
        known = conventions.of(root)
        if not isinstance(known, TensorFlowNames) or not isinstance(root.value, Container):
            return root
        origins = {**known.origins, **dict.fromkeys(self.names)}
        origins |= {new: known.origin(old) for old, new in self.names.items()}
        return replace(root, value=replace(root.value, recipe=replace(known, origins=origins)))

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return []


def tree_of(
    variables: dict[str, AnyTensor],
    meta_graph: Data | None = None,
    is_v1: bool = False,
    is_saved_model: bool = False,
) -> Node:
    graph = variables.get(OBJECT_GRAPH)
    if not isinstance(graph, Encoded) or graph.encoding != strings.STRING or graph.shape:
        graph = None
    entries, stored = [], {}
    for key, tensor in variables.items():
        if tensor is graph:
            entries.append(leaf(key, tensor, ANNOTATION))
            continue
        short = key.removesuffix(_VALUE)
        name = short if graph and short and short not in variables else key
        stored[name] = key, tensor.dtype, tensor.shape
        entries.append(leaf(name, tensor))
    names = TensorFlowNames(stored, {}, graph, meta_graph, is_v1, is_saved_model)
    return build(Container("dict", fresh(), "/", recipe=names), entries)


def convert(job: Job, target: Format) -> Node:
    is_whole = isinstance(conventions.of(job.root), TensorFlowNames)
    return flat_table.with_keys_of(target, job.root) if is_whole else job.root
