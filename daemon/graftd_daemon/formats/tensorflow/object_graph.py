"""The object graph of a TF2 checkpoint, by which TensorFlow finds the key of each variable.

A key is the path to an object, `/.ATTRIBUTES/`, and the name of one of its values. The path of an
optimizer's slot is that of its variable, `/.OPTIMIZER_SLOT/`, the optimizer's path and a name.
"""

import re
from typing import Any

from tensorboard.compat.proto.trackable_object_graph_pb2 import TrackableObjectGraph

from graftd_daemon.formats.tensorflow import messages
from graftd_daemon.formats.tensorflow.variable_names import ATTRIBUTES, KERAS_LAYER
from graftd_protocol.paths import Path

_SLOT = ".OPTIMIZER_SLOT"
_ANY_LAYER = re.compile(r"layer-[0-9]+")


def _unescaped(name: str) -> str:
    return re.sub(r"\.([.S])", lambda match: "/" if match[1] == "S" else ".", name)


def _split(key: str) -> tuple[Path, str]:
    path, _, attribute = key.rpartition(ATTRIBUTES)
    return tuple(filter(None, path.split("/"))), attribute


def _whole_moves(moves: dict[Path, Path]) -> dict[Path, Path]:
    """Find the new path of each object whose values all moved together."""
    places: dict[Path, set[Path | None]] = {}
    for old, new in moves.items():
        for depth in range(1, len(old) + 1):
            cut = len(new) - (len(old) - depth)
            is_alike = cut > 0 and new[cut:] == old[depth:]
            places.setdefault(old[:depth], set()).add(new[:cut] if is_alike else None)
    return {old: new for old, (new, *others) in places.items() if new and not others}


class _Graph:
    """An object graph under edit. Objects keep their numbers, and so their aliases and slots."""

    def __init__(self, raw: bytes) -> None:
        self.proto = messages.parse(TrackableObjectGraph, raw, "the object graph")
        self.nodes = self.proto.nodes
        self.edges = [{c.local_name: c.node_id for c in node.children} for node in self.nodes]
        if not self.nodes:
            self.add()

    def add(self) -> int:
        self.nodes.add()
        self.edges.append({})
        return len(self.edges) - 1

    def find(self, path: Path) -> int | None:
        number = 0
        for name in path:
            number = self.edges[number].get(_unescaped(name), -1)
            if not 0 <= number < len(self.edges):
                return None
        return number

    def make(self, path: Path) -> int:
        number = 0
        for name in map(_unescaped, path):
            if not 0 <= self.edges[number].get(name, -1) < len(self.edges):
                self.edges[number][name] = self.add()
            number = self.edges[number][name]
            self.nodes[number].has_checkpoint_values.value = True
        return number

    def move(self, moves: dict[Path, Path]) -> None:
        whole = _whole_moves(moves)
        placed: dict[Path, Path] = {(): ()}
        leaving = []
        for old in sorted({path[:n] for path in moves for n in range(1, len(path) + 1)}, key=len):
            carried = placed[old[:-1]] + old[-1:]
            placed[old] = whole.get(old, carried)
            parent, number = self.find(old[:-1]), self.find(old)
            if placed[old] != carried and parent is not None and number is not None:
                leaving.append((placed[old], parent, _unescaped(old[-1]), number))
        for _, parent, name, _ in leaving:
            self.edges[parent].pop(name, None)
        for new, _, _, number in sorted(leaving, key=lambda item: len(item[0])):
            siblings = self.edges[self.make(new[:-1])]
            occupant = siblings.get(_unescaped(new[-1]))
            siblings[_unescaped(new[-1])] = number
            if occupant is not None and 0 <= occupant < len(self.edges):
                self.edges[number] = self.edges[occupant] | self.edges[number]

    def drop_stale_counts(self, named: set[tuple[int | None, str]]) -> None:
        """Drop outdated `layer-N` aliases, which Keras would follow to the wrong weights."""
        for holder, (node, edges) in enumerate(zip(self.nodes, self.edges, strict=True)):
            was = {child.local_name: child.node_id for child in node.children}
            counted = [name for name in was | edges if name.startswith(KERAS_LAYER)]
            if any(was.get(name) != edges.get(name) for name in counted):
                for name in list(filter(_ANY_LAYER.fullmatch, edges)):
                    if (holder, name) not in named:
                        del edges[name]

    def serialized(self, emptied: set[int], named: set[int | None]) -> bytes:
        """Encode the graph. A list of which no key names an item (`named`) closes its gaps."""
        for holder, (node, edges) in enumerate(zip(self.nodes, self.edges, strict=True)):
            del node.children[:]
            kept = [(name, number) for name, number in edges.items() if number not in emptied]
            closes_up = holder not in named and list(edges) == list(map(str, range(len(edges))))
            for place, (name, number) in enumerate(kept):
                node.children.add(node_id=number, local_name=str(place) if closes_up else name)
        return bytes(self.proto.SerializeToString())


def variable_names(raw: bytes) -> dict[str, str]:
    """Map each stored key to the name that the program gave its variable."""
    return {a.checkpoint_key: a.full_name for node in _Graph(raw).nodes for a in node.attributes}


def rewritten(raw: bytes, origins: dict[str, str | None]) -> bytes:
    """The graph for a new set of keys, given the key that each had in the old graph, if any."""
    graph = _Graph(raw)
    keys = {_split(new): old and _split(old) for new, old in origins.items() if ATTRIBUTES in new}
    attributes: dict[Path, list[Any]] = {}
    optimizers: dict[int, int] = {}
    holders: dict[Path, int] = {}
    for number, node in enumerate(graph.nodes):
        for attribute in node.attributes:
            path = _split(attribute.checkpoint_key)[0]
            attributes.setdefault(path, []).append(attribute)
            holders[path] = number
        optimizers |= {slot.slot_variable_node_id: number for slot in node.slot_variables}
        del node.attributes[:], node.slot_variables[:]
    moves = {old[0]: new[0] for new, old in keys.items() if old and _SLOT not in old[0] + new[0]}
    graph.move(moves)

    numbers: dict[Path, int] = {}
    for (path, name), old in sorted(keys.items(), key=lambda item: _SLOT in item[0][0]):
        if path not in numbers:
            numbers[path] = _place(graph, path, holders.get(old[0]) if old else None, optimizers)
        node = graph.nodes[numbers[path]]
        # A lookup table has one attribute for two keys, which add `-keys` and `-values` to it.
        tails = {_split(a.checkpoint_key)[1]: a for a in attributes.get(old[0], ())} if old else {}
        tail = max(filter(name.startswith, tails), key=len, default=name)
        key = "/".join(path) + ATTRIBUTES + tail
        if all(attribute.checkpoint_key != key for attribute in node.attributes):
            attribute = node.attributes.add(name=_unescaped(tail))
            if tail in tails:
                attribute.CopyFrom(tails[tail])
            attribute.checkpoint_key = key
    emptied = {n for n in holders.values() if not graph.nodes[n].attributes and not graph.edges[n]}
    named = {(graph.find(path[:n]), path[n]) for path, _ in keys for n in range(len(path))}
    graph.drop_stale_counts(named)
    return graph.serialized(emptied, {holder for holder, _ in named})


def _place(graph: _Graph, path: Path, former: int | None, optimizers: dict[int, int]) -> int:
    """The object at a path, made if need be. A slot is not a child, but listed by its optimizer."""
    if _SLOT in path[:-1]:
        cut = path.index(_SLOT)
        variable = graph.find(path[:cut])
        optimizer = optimizers.get(former or -1, graph.find(path[cut + 1 : -1]))
        if variable is not None and optimizer is not None:
            number = graph.add()
            graph.nodes[optimizer].slot_variables.add(
                original_variable_node_id=variable,
                slot_name=_unescaped(path[-1]),
                slot_variable_node_id=number,
            )
            return number
    number = graph.make(path)
    if graph.nodes[number].attributes:  # the path was a second name for another variable
        number = graph.edges[graph.make(path[:-1])][_unescaped(path[-1])] = graph.add()
    return number
