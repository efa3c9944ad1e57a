"""Which parameter each slot of a torch optimizer belongs to.

An optimizer stores only numbers, given out group by group in the order of `model.parameters()`.
Unless it also stores names, or `link` has given them, the binding is found by order and shape. A
list of averaged weights is bound in the same way.
"""

import re
from collections.abc import Iterator

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch import folder_links, link_record
from graftd_daemon.models.torch.slot_matching import (
    Binding,
    OptimizerSlot,
    Weights,
    by_order,
    parameters_in,
    shapes_of,
)
from graftd_protocol import paths
from graftd_protocol.paths import Path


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


def slots_of_list(node: Node) -> list[OptimizerSlot] | None:
    """A slot for each tensor of a list, or None if this is not a list of tensors."""
    names = tree.listing(node) if is_kind(node, "list") else []
    slots = [
        OptimizerSlot(int(name), 0, None, (name,), value.shape)
        for name in names
        if isinstance(value := node.children[name].value, Tensor)
    ]
    return slots if slots and len(slots) == len(names) else None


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


def _words(path: Path) -> set[str]:
    words = set(re.findall(r"[a-z]+|[A-Z][a-z]*|[0-9]+", " ".join(path)))
    return {word.lower() for word in words} - {"state", "dict", "model"}


def bind(root: Node, at: Path, slots: list[OptimizerSlot], models: dict[Path, Weights]) -> Binding:
    if linked := link_record.binding(root, at, slots):
        return linked

    def choices_in(home: Path, weights: Weights) -> list[list[Path]] | None:
        if all(slot.name for slot in slots) and (named := _by_names(slots, home, weights)):
            return named
        return by_order(slots, shapes_of(parameters_in(root, weights)))

    fits = {home: fit for home in models if (fit := choices_in(home, models[home]))}
    if not fits and len(homes := anatomy.without_shadows(list(models))) > 1:
        joint = {path: tensor for home in homes for path, tensor in models[home].items()}
        found = by_order(slots, shapes_of(parameters_in(root, joint)))
        return Binding(at, slots, found or [], joint)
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
    """Bind each optimizer that is in the visible tree."""
    parts = (part for part in anatomy.parts_of(root) if not part[1].slot.hidden)
    optimizers = [part for part in parts if anatomy.is_optimizer(part[1])]
    models = anatomy.models_in(root) if optimizers else {}
    found = [
        bind(root, path, slots, models)
        for path, node in optimizers
        if models and (slots := slots_of(node))
    ]
    named = [binding for binding in found if _is_named_alike(root, binding)]
    for binding in found:  # opt_B fits the model of opt_A by shape, once its own is gone
        rivals = [other for other in named if other.choices == binding.choices]
        yield (
            binding._replace(choices=[])
            if rivals and binding.basis == "keys" and not _is_named_alike(root, binding)
            else binding
        )


def folder_bindings(root: Node) -> Iterator[Binding]:
    """Bind each optimizer that is a file of a model folder. This may wait for transformers."""
    for at, node in anatomy.training_parts(root):
        if anatomy.is_optimizer(node) and (slots := slots_of(node)):
            weights = anatomy.weights_of((), root)
            named = _by_names(slots, (), weights) if all(slot.name for slot in slots) else None
            yield folder_links.bind(root, at, slots, named)


def slot_notes(root: Node) -> dict[Path, str]:
    """The parameter of each slot, by the slot's path."""
    notes = {}
    for binding in (*bindings(root), *folder_bindings(root)):
        unsure = binding.bundles if binding.basis == "layers" else ()
        rivals = {path: bundle for bundle in unsure for path in bundle}
        for slot, found in zip(binding.slots, binding.choices, strict=False):
            choices = rivals.get(found[0], found)
            if slot.state is not None:
                names = " or ".join(map(paths.spell, choices[:2]))
                if len(choices) > 2:
                    names += " or ..."
                notes[(*binding.optimizer, "state", *slot.state)] = f"for {names}"
    return notes
