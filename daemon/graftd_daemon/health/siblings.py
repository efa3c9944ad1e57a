"""Findings that come from comparing numbered layers with each other, where no model is known.

Healthy layers can differ, so these are warnings, and only of one layer that differs from the rest.
"""

from collections import Counter
from collections.abc import Iterator

from graftd_daemon.core import tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.health.findings import Finding
from graftd_protocol import paths
from graftd_protocol.paths import Path

Shapes = dict[Path, tuple[int, ...]]


def examine(stack: Path, layers: dict[int, Node]) -> Iterator[Finding]:
    if len(layers) < 3:
        return
    shapes = {n: {at: t.shape for at, t in tree.tensors(layer)} for n, layer in layers.items()}
    [(names, count)] = Counter(frozenset(each) for each in shapes.values()).most_common(1)
    if count < 2 or len({name[:-1] for name in names}) < 2:  # a Sequential, and not blocks
        return
    tally = Counter(item for each in shapes.values() for item in each.items())
    usual = {name: shape for (name, shape), n in tally.items() if n == len(layers) - 1}
    for number, own in shapes.items():
        if own.keys() <= names:
            is_end = number in (min(layers), max(layers))
            yield from _oddities((*stack, str(number)), layers[number], own, usual, is_end)


def _oddities(
    path: Path, layer: Node, own: Shapes, usual: Shapes, is_end: bool
) -> Iterator[Finding]:
    """The first and last layers often lack a norm or change the width, so less counts there."""
    lacking: dict[Path, None] = {}
    for name, shape in usual.items():
        if name not in own:
            if len(shape) > 1 or not is_end:
                parts = (name[:depth] for depth in range(1, len(name) + 1))
                lacking[next((at for at in parts if not tree.find(layer, at)), name)] = None
        elif own[name] != shape and (not is_end or own[name] == shape[::-1]):
            text = f"is {list(own[name])}, and {list(shape)} in every other layer"
            yield Finding("warning", "layers", text, paths.spell(path + name))
    for name in lacking:
        text = f"only this layer has no {'/'.join(name)}"
        yield Finding("warning", "layers", text, paths.spell(path))
