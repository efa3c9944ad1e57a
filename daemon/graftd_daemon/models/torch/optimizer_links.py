"""Which parameter each slot of a torch optimizer belongs to.

An optimizer stores only numbers, given out group by group in the order of `model.parameters()`.
Unless it also stores names, the binding is found by order and shape: each group must be a
subsequence of the state dict's tensors, without buffers and repeats of a tie. Matching from the
left and from the right gives the first and the last tensor that a slot could be.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_protocol import paths
from graftd_protocol.paths import Path

Weights = dict[Path, AnyTensor]
SlotKey = int | str

_BUFFER = re.compile(
    r"running_(mean|var)|num_batches_tracked|inv_freq|masked_bias|position_ids|weight_(mask|u)"
)
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z]).*/.*/")
_TRAINABLE = dtypes.FLOATS | dtypes.COMPLEX_PARTS.keys()


class OptimizerSlot(NamedTuple):
    """One parameter's place in an optimizer."""

    key: SlotKey
    group: int
    name: str | None
    state: Path | None  # below the optimizer's `state`; there is none before a first gradient
    shape: Shape | None


class Binding(NamedTuple):
    """An optimizer's slots, and the `choices` of tensor for each; none if no model fits."""

    optimizer: Path
    slots: list[OptimizerSlot]
    choices: list[list[Path]]
    weights: Weights


def _moment_shape(state: Node) -> Shape | None:
    found = {name: child.value for name, child in state.children.items() if "step" not in name}
    shapes = {name: value.shape for name, value in found.items() if isinstance(value, Tensor)}
    for name in ("exp_avg", "momentum_buffer", "exp_avg_sq", "square_avg", "sum", "ax", "prev"):
        if name in shapes:
            return shapes[name]
    return None


def slots_of(optimizer: Node) -> list[OptimizerSlot] | None:
    """List an optimizer's slots, or return None if it is not laid out as torch's are."""
    table, slots = optimizer.children["state"], list[OptimizerSlot]()
    try:
        states = {keys.key_of(at, node, table): (at, node) for at, node in tree.entries(table)}
        for number, (_, group) in enumerate(tree.entries(optimizer.children["param_groups"])):
            listed = keys.to_python(group.children["params"])
            if not isinstance(listed, list) or not all(type(key) in (int, str) for key in listed):
                return None
            named = group.children.get("param_names")
            names = keys.to_python(named) if named else listed
            if not isinstance(names, list) or len(names) != len(listed):
                return None
            for key, name in zip(listed, names, strict=True):
                at, state = states.get(key, (None, None))
                shape = _moment_shape(state) if state else None
                slots.append(
                    OptimizerSlot(key, number, name if isinstance(name, str) else None, at, shape)
                )
    except (KeyError, TypeError, keys.NotLiteralError):
        return None
    return slots


def is_parameter(root: Node, path: Path, tensor: AnyTensor) -> bool:
    role = tree.get(root, path).slot.role
    if role in ("_parameters", "_buffers"):
        return role == "_parameters"
    return tensor.dtype in _TRAINABLE and not _BUFFER.fullmatch(path[-1])


def parameters_in(root: Node, weights: Weights) -> Weights:
    first: dict[object, Path] = {}
    for path, tensor in weights.items():
        if is_parameter(root, path, tensor):
            first.setdefault(tensor.tie, path)
    # Lightning keeps a running average of the model in the same state dict.
    trained = [path for path in first.values() if not _AVERAGE.search("/".join(path))]
    return {path: weights[path] for path in trained or first.values()}


def _by_names(slots: list[OptimizerSlot], home: Path, weights: Weights) -> list[list[Path]] | None:
    """Match slots to weights by name, allowing for a wrapper or prefix that one side lacks."""
    exact = {".".join(path[len(home) :]): path for path in weights}
    if all(slot.name in exact for slot in slots):
        return [[exact[str(slot.name)]] for slot in slots]
    bare = {anatomy.unwrapped(path[len(home) :]): path for path in weights}
    names = [anatomy.unwrapped(tuple(str(slot.name).split("."))) for slot in slots]
    prefixes = [key[: -len(names[0])] for key in bare if key[-len(names[0]) :] == names[0]]
    fitting = [prefix for prefix in prefixes if all(prefix + name in bare for name in names)]
    return [[bare[prefix + name] for prefix in fitting] for name in names] if fitting else None


def _earliest(options: list[list[int]]) -> list[int] | None:
    """The first increasing sequence that takes one of each slot's sorted options."""
    chosen = [-1 << 62]
    for positions in options:
        index = bisect_right(positions, chosen[-1])
        if index == len(positions):
            return None
        chosen.append(positions[index])
    return chosen[1:]


def _narrowed(options: list[list[int]]) -> list[list[int]] | None:
    """Drop the options that no increasing sequence uses. None if there is no such sequence."""
    mirrored: dict[int, list[int]] = {}
    for positions in options:  # slots of one shape share one list
        if id(positions) not in mirrored:
            mirrored[id(positions)] = [-n for n in reversed(positions)]
    lows = _earliest(options)
    highs = _earliest([mirrored[id(positions)] for positions in reversed(options)])
    if lows is None or highs is None:
        return None
    return [
        positions[bisect_left(positions, low) : bisect_right(positions, -high)]
        for positions, low, high in zip(options, lows, reversed(highs), strict=True)
    ]


def _by_order(slots: list[OptimizerSlot], parameters: Weights) -> list[list[Path]] | None:
    found, by_shape = list(parameters), dict[Shape | None, list[int]]()
    for position, tensor in enumerate(parameters.values()):
        by_shape.setdefault(tensor.shape, []).append(position)
    by_shape[None] = list(range(len(found)))
    options = [by_shape.get(slot.shape, []) for slot in slots]
    groups: dict[int, list[int]] = {}
    for number, slot in enumerate(slots):
        groups.setdefault(slot.group, []).append(number)
    while len(slots) <= len(found):
        earlier = list(options)
        for members in groups.values():
            narrowed = _narrowed([options[number] for number in members])
            if narrowed is None:
                return None
            for number, positions in zip(members, narrowed, strict=True):
                options[number] = positions
        taken = [positions[0] for positions in options if len(positions) == 1]
        if len(certain := set(taken)) < len(taken):
            return None
        options = [p if len(p) == 1 else [n for n in p if n not in certain] for p in options]
        if options == earlier:
            return [[found[position] for position in positions] for positions in options]
    return None


def _words(path: Path) -> set[str]:
    words = set(re.findall(r"[a-z]+|[A-Z][a-z]*|[0-9]+", " ".join(path)))
    return {word.lower() for word in words} - {"state", "dict", "model"}


def _bind(root: Node, at: Path, slots: list[OptimizerSlot], models: dict[Path, Weights]) -> Binding:
    def choices_in(home: Path, weights: Weights) -> list[list[Path]] | None:
        if all(slot.name for slot in slots) and (named := _by_names(slots, home, weights)):
            return named
        return _by_order(slots, parameters_in(root, weights))

    fits = {home: found for home in models if (found := choices_in(home, models[home]))}
    if not fits and len(homes := anatomy.without_shadows(list(models))) > 1:
        joint = {path: tensor for home in homes for path, tensor in models[home].items()}
        return Binding(at, slots, _by_order(slots, parameters_in(root, joint)) or [], joint)
    homes = anatomy.without_shadows(list(fits))
    homes = [home for home in homes if _words(home) & _words(at)] or homes  # actor, actor_optimizer
    homes = [h for h in homes if len(parameters_in(root, models[h])) == len(slots)] or homes
    choices = [[path for home in homes for path in fits[home][n]] for n in range(len(slots))]
    weights = {path: tensor for home in homes for path, tensor in models[home].items()}
    return Binding(at, slots, choices if homes else [], weights)


def _is_named_alike(root: Node, binding: Binding) -> bool:
    homes = {anatomy.home_of(root, path) for choices in binding.choices[:1] for path in choices}
    return any(_words(home) & _words(binding.optimizer) for home in homes)


def bindings(root: Node) -> Iterator[Binding]:
    optimizers = [part for part in anatomy.parts_of(root) if anatomy.is_optimizer(part[1])]
    models = anatomy.models_in(root) if optimizers else {}
    found = [
        _bind(root, path, slots, models)
        for path, node in optimizers
        if models and (slots := slots_of(node))
    ]
    named = [binding for binding in found if _is_named_alike(root, binding)]
    for binding in found:  # opt_B fits the model of opt_A by shape, once its own is gone
        rivals = [other for other in named if other.choices == binding.choices]
        yield (
            binding._replace(choices=[])
            if rivals and not _is_named_alike(root, binding)
            else binding
        )


def slot_notes(root: Node) -> dict[Path, str]:
    """The parameter of each slot, by the slot's path."""
    notes = {}
    for binding in bindings(root):
        for slot, choices in zip(binding.slots, binding.choices, strict=False):
            if slot.state is not None:
                names = " or ".join(map(paths.spell, choices[:2]))
                if len(choices) > 2:
                    names += " or ..."
                notes[(*binding.optimizer, "state", *slot.state)] = f"for {names}"
    return notes
