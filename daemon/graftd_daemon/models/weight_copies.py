"""Find the further copies of a model's weights in a checkpoint, such as a running average.

A copy is known by its name, and by having the model's keys and shapes, wrappers aside.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Located, Node, is_kind
from graftd_daemon.models import anatomy
from graftd_protocol.paths import Path

# A directory's tensors by their names within it, each with its whole path.
Layout = dict[Path, tuple[Path, AnyTensor]]

# Lightning's WeightAveraging puts the average in `state_dict`, and resumes from this.
TRAINED = "current_model_state"
COUNTER = "n_averaged"  # of torch's AveragedModel
_AVERAGE = {"ema", "swa", "emacallback"}
_AVERAGE_DICT = {"avg", "average", "averaged", "shadow", "best"}  # a layer could have such a name
_OTHER_MODEL = {"teacher", "target"}  # which may be meant to differ
_WRAPPERS = frozenset(anatomy.WRAPPERS)
_DEEPEST = 4
_MOST_ENTRIES = 256
_MOST_DIRECTORIES = 2000


class Pair(NamedTuple):
    model: Path
    copy: Path
    follows: bool

    @property
    def directions(self) -> list[tuple[Path, Path]]:
        """From where to where an edit should spread."""
        forward = [(self.model, self.copy)]
        return [*forward, (self.copy, self.model)] if self.copy[-1] == TRAINED else forward


class Copies(NamedTuple):
    pairs: list[Pair]
    unmatched: list[Located]  # named as averages, and not keyed as any one model is


def _words(*names: str) -> set[str]:
    return {w.lower() for w in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", " ".join(names))}


def is_average(name: str, node: Node) -> bool:
    words = _words(name)
    is_named = words & _AVERAGE or (node.value is not None and words & _AVERAGE_DICT)
    return bool(is_named) or name == TRAINED or COUNTER in node.children


def directories(root: Node) -> list[Located]:
    """The directories near the top, without optimizers and the insides of numbered layers."""
    found: list[Located] = [((), root)]
    for path, node in found:
        is_open = len(path) < _DEEPEST and len(node.children) <= _MOST_ENTRIES
        if is_open and len(found) < _MOST_DIRECTORIES:
            found += [
                ((*path, name), child)
                for name, child in node.children.items()
                if child.children and child.is_directory and not child.slot.hidden
                if child.value is not None or not is_number(name)
                if name != "opt_state" and not anatomy.is_optimizer(child)
            ]
    return found


def bare(names: Path) -> Path:
    if _WRAPPERS.isdisjoint(names):
        return names
    return tuple(name for name in names if name not in _WRAPPERS)


def is_within(path: Path, directory: Path) -> bool:
    return path[: len(directory)] == directory


def is_below_any(path: Path, directories: Collection[Path]) -> bool:
    return any(path[:depth] in directories for depth in range(len(path) + 1))


def _unshared(top: Node | None, twin: Node | None, home: Path, other: Path | None) -> Layout:
    """A directory's tensors, without the branches that it shares with its twin."""
    found: Layout = {}
    pending: list[tuple[Path, Path, Node, Node | None]] = [(home, (), top, twin)] if top else []
    for path, names, node, same in pending:
        if node is same:
            continue
        if isinstance(node.value, AnyTensor):
            found[names] = path, node.value
        for name, child in node.children.items():
            if not child.slot.hidden and (at := (*path, name)) != other:
                own = names if name in _WRAPPERS else (*names, name)
                pending.append((at, own, child, same and same.children.get(name)))
    return found


def layout(root: Node, home: Path, other: Path | None = None) -> Layout:
    """The tensors of a model or a copy, without the `other` of the two, which may lie inside it.

    The result is shared: do not change it.
    """
    node = tree.find(root, home)
    inner = other if other is not None and is_within(other, home) else None
    return _layout(node, home, inner) if node else {}


@lru_cache(maxsize=12)
def _layout(node: Node, home: Path, inner: Path | None) -> Layout:
    return _unshared(node, None, home, inner)


def differences(before: Node, after: Node, home: Path, other: Path) -> tuple[Layout, Layout]:
    """The old and the new tensors of the names that an edit reached. It costs only those."""
    was, now = tree.find(before, home), tree.find(after, home)
    old, new = _unshared(was, now, home, other), _unshared(now, was, home, other)
    for name in [name for name in old if name in new and old[name][1] is new[name][1]]:
        del old[name], new[name]
    return old, new


def is_copy(copy: Layout, model: Layout) -> bool:
    """Whether it has most of the model, perhaps without buffers, and besides that only counters."""
    shared, has_weight = 0, False
    for name, (_, tensor) in copy.items():
        if (own := model.get(name)) is None:
            if tensor.count > 1:
                return False
        elif own[1].shape != tensor.shape:
            return False
        else:
            shared, has_weight = shared + 1, has_weight or tensor.count > 1
    return has_weight and 2 * shared >= len(model)


def locate(root: Node, home: Path, names: Path) -> Path:
    """The path that these names have, or would have, below a directory with its own wrappers."""
    path = home
    for name in names:
        while (node := tree.find(root, path)) and name not in node.children:
            wrapper = next((each for each in anatomy.WRAPPERS if each in node.children), None)
            if wrapper is None:
                break
            path = (*path, wrapper)
        path = (*path, name)
    return path


def _model_of(root: Node, at: Path, candidates: list[Path]) -> Path | None:
    copy = layout(root, at)
    sample = next((name for name, (_, tensor) in copy.items() if tensor.count > 1), None)
    if sample is None or is_kind(tree.get(root, at), "list"):
        return None
    found = [
        home
        for home in candidates
        if tree.find(root, locate(root, home, sample)) and is_copy(copy, layout(root, home, at))
    ]
    plain = {"state", "dict", "model"}
    alike = [home for home in found if (_words(*home) & _words(*at)) - plain] or found
    return alike[0] if len(alike) == 1 else None


@lru_cache(maxsize=4)
def copies_in(root: Node) -> Copies:
    found, result = directories(root), Copies([], [])
    averages = [(at, node) for at, node in found[1:] if is_average(at[-1], node)]
    named = [at for at, _ in averages] + [
        at for at, _ in found[1:] if _words(at[-1]) & _OTHER_MODEL
    ]
    if not named:
        return result
    places = [at for at, _ in found if not at or at[-1] not in anatomy.WRAPPERS]
    candidates = [at for at in places if not any(is_within(at, top) for top in named)]
    for at in places:
        is_named = any(is_within(at, top) for top in named)
        if not is_named or any(is_within(at, pair.copy) for pair in result.pairs):
            continue
        # A part of an average that matches as a part of the model is only a chance.
        is_whole = at in named or at[-1].endswith(("model", "params", "state", "state_dict"))
        if is_whole and (model := _model_of(root, at, candidates)) is not None:
            result.pairs.append(Pair(model, at, any(is_within(at, top) for top, _ in averages)))
    for at, node in averages:
        is_paired = any(is_within(at, p.copy) or is_within(p.copy, at) for p in result.pairs)
        if not is_paired and not any(is_within(at, top) for top, _ in result.unmatched):
            result.unmatched.append((at, node))
    return result


def forget() -> None:
    _layout.cache_clear()
    copies_in.cache_clear()


def own_modules(root: Node) -> list[Path]:
    """The `module` directories that are an average's own attribute, and no wrapper's prefix."""
    return [
        (*at, "module")
        for at, node in directories(root)
        if "module" in node.children and node.children["module"].value is None
        if COUNTER in node.children or (node.value is None and _words(at[-1]) & _AVERAGE)
    ]
