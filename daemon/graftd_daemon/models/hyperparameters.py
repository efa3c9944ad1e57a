"""Notes on the settings that a training script saved beside its weights.

Only the script knows what they mean, so none is changed. Those that an edit outdates are named.
"""

import re
from collections.abc import Iterator

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_daemon.models import anatomy, layer_stacks
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_RATE = re.compile(r"(?i)(\w+_)?(lr|learning_rate)")
_DEPTH = re.compile(r"(?i)layer|depth|block")
_OF_THE_RUN = re.compile(r"(?i)batch|epoch|step|seed|worker|interval|every|patience|gpu|device")


def _numbers(root: Node) -> Iterator[tuple[Path, str, int | float]]:
    """Each numeric setting, with its name. An item of a list has the list's name."""
    for entry in anatomy.HYPERPARAMETERS:
        top = root.children.get(entry)
        for path, node in tree.walk(top, (entry,)) if top and top.is_directory else ():
            value = node.value.value if isinstance(node.value, Scalar) else None
            if isinstance(value, int | float) and not isinstance(value, bool):
                yield path, next(name for name in path[::-1] if not name.isdecimal()), value


def _spelled(found: list[tuple[Path, int | float]]) -> str:
    return listed([f"{paths.spell(path)} = {value}" for path, value in found])


def notice_rates(root: Node) -> None:
    if found := [(path, value) for path, name, value in _numbers(root) if _RATE.fullmatch(name)]:
        progress.notice(f"the hyperparameters are left as they are: {_spelled(found)}")


def notice_sizes(trail: Trail, root: Node) -> None:
    """Name the settings that equal a number of layers, or a size, that the edit has changed."""
    if not (numbers := [each for each in _numbers(root) if type(each[2]) is int]):
        return
    counts = {
        stack.old_count
        for stack in layer_stacks.restacked(trail, root)
        if stack.stack[0] not in anatomy.HYPERPARAMETERS
        and stack.old_count != len(layer_stacks.layers(root, stack.stack))
    }
    sizes = {size for _, old, new in trail.reshaped(root) for size in {*old.shape} - {*new.shape}}
    found = [
        (path, value)
        for path, name, value in numbers
        if (value in counts and _DEPTH.search(name))
        or (value in sizes and not _OF_THE_RUN.search(name))
    ]
    if found:
        progress.warn(
            f"these hyperparameters may be stale now, and need a `set`: {_spelled(found)}"
        )
