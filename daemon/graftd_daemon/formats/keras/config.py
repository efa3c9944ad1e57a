"""Edit the JSON that describes a Keras model, in the forms of both Keras 2 and Keras 3."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.formats.keras.succession import Layers
from graftd_protocol.errors import Error, UsageError

Json = Any

WIDTHS = {"Dense": "units", "Conv1D": "filters", "Conv2D": "filters", "Conv3D": "filters"}
_BY_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")


class CannotFollowError(Exception):
    pass


@contextmanager
def editing(advice: str) -> Iterator[None]:
    """Turn a failure to edit a config, which may have any form, into a clear error."""
    try:
        yield
    except CannotFollowError as error:
        raise UsageError(f"the model's config cannot follow: {error}; {advice}") from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise Error(f"the model's config has a form that graftd cannot edit; {advice}") from None


def reordered(optimizer: str) -> UsageError:
    return UsageError(
        "Keras would order the remaining layers differently, and so give the optimizer's state to "
        f"the wrong weights; `rm /{optimizer}`, then save"
    )


def layers_of(model: Json) -> list[Json]:
    """List a model's layers. A plain layer has none, nor has a model that is defined in code."""
    settings = model.get("config") if isinstance(model, dict) else None
    layers = settings.get("layers") if isinstance(settings, dict) else settings
    if isinstance(layers, list) and all(isinstance(x, dict) and "config" in x for x in layers):
        return layers
    return []


def name_of(layer: Json) -> str:
    return str(layer.get("name") or layer["config"].get("name"))


def is_sequential(model: Json) -> bool:
    return not isinstance(model["config"], dict) or "output_layers" not in model["config"]


def _outputs_in(value: Json) -> Iterator[list[Any]]:
    """Every mention of a layer's output: its name, which call of it, and which tensor."""
    if isinstance(value, list) and list(map(type, value[:3])) == [str, int, int]:
        yield value
    for inner in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _outputs_in(inner)


def sources_of(layer: Json) -> list[str]:
    """Name the layers whose outputs a layer of a functional model reads."""
    return [mention[0] for mention in _outputs_in(layer.get("inbound_nodes"))]


def _mentions(model: Json) -> list[list[Any]]:
    calls = [layer.get("inbound_nodes") for layer in layers_of(model)]
    return list(_outputs_in([calls, *map(model["config"].get, ("input_layers", "output_layers"))]))


def _set_name(layer: Json, name: str) -> None:
    for holder in (layer, layer["config"]):
        if "name" in holder:
            holder["name"] = name


def _order(model: Json) -> list[str]:
    """List the layers as Keras hands out their weights: the furthest from an output first."""
    layers = {name_of(layer): layer for layer in layers_of(model)}
    sources = {name: sources_of(layer) for name, layer in layers.items()}
    depths: dict[str, int] = {}
    finished: list[str] = []

    def visit(name: str) -> None:
        if name not in depths:
            depths[name] = 0
            for source in sources[name]:
                visit(source)
            finished.append(name)

    outputs = model["config"]["output_layers"]
    for mention in _outputs_in(
        dict(sorted(outputs.items())) if isinstance(outputs, dict) else outputs
    ):
        visit(mention[0])
    for name in reversed(finished):
        depths |= {source: max(depths[source], depths[name] + 1) for source in sources[name]}
    depths |= {name: 0 for name in layers if name not in depths}
    return sorted(depths, key=lambda name: -depths[name])


def _bypass(model: Json, gone: list[Json], training: Json) -> None:
    """Remove layers, and connect the readers of each to its input."""
    layers = layers_of(model)
    is_shared = any(len(layer["inbound_nodes"]) > 1 for layer in layers)
    if is_shared or _order(model) != list(map(name_of, layers)):
        raise CannotFollowError("it calls a layer twice, so the new order of layers is not known")
    for layer in gone:
        name, inputs = name_of(layer), list(_outputs_in(layer["inbound_nodes"]))
        readers = [mention for mention in _mentions(model) if mention[0] == name]
        if len(inputs) != 1 or any(mention[2] for mention in readers):
            raise CannotFollowError(f"{name} does not have just one input and one output")
        for mention in readers:
            mention[:3] = inputs[0][:3]
        _rename_outputs(training, {name: inputs[0][0]})
        layers.remove(layer)
    by_name = {name_of(layer): layer for layer in layers}
    layers[:] = [by_name[name] for name in _order(model)]


def _drop(model: Json, gone: list[Json], training: Json) -> None:
    layers = layers_of(model)
    first, last = layers[0], layers[-1]
    for layer in gone:
        layers.remove(layer)
    if layers and "batch_input_shape" in first["config"]:  # early versions have no input layer
        layers[0]["config"].setdefault("batch_input_shape", first["config"]["batch_input_shape"])
    _rename_outputs(training, {name_of(last): name_of(layers[-1])} if layers else {})


def _rename_outputs(training: Json, names: dict[str, str]) -> None:
    for setting in _BY_OUTPUT if isinstance(training, dict) else ():
        if isinstance(values := training.get(setting), dict) and "class_name" not in values:
            training[setting] = {names.get(name, name): value for name, value in values.items()}


def follow(model: Json, change: Layers, training: Json = None) -> None:
    """Add, remove and rename a config's layers. `training` is the config given to `compile`."""
    layers = layers_of(model)
    by_name = {name_of(layer): layer for layer in layers}
    for name, source in reversed(change.added.items()):
        if is_sequential(model) and source in by_name:
            twin = copy.deepcopy(by_name[source])
            _set_name(twin, f"/{name}")  # a name that no layer has, until the renames are made
            layers.insert(layers.index(by_name[source]) + 1, twin)
        else:
            progress.warn(
                f"the model's config has no layer {name}; load it into a model of your own"
            )
    if gone := [by_name[name] for name in change.removed if name in by_name]:
        (_drop if is_sequential(model) else _bypass)(model, gone, training)
    names = change.renamed | {f"/{name}": name for name in change.added}
    for mention in () if is_sequential(model) else _mentions(model):
        mention[0] = names.get(mention[0], mention[0])
    for layer in layers:
        if name_of(layer) in names:
            _set_name(layer, names[name_of(layer)])
    if len(set(map(name_of, layers))) < len(layers) and change.renamed:
        raise CannotFollowError("two of its layers would have the same name")
    _rename_outputs(training, names)


def refit(layer: Json, shapes: list[Shape]) -> None:
    """Make a layer's sizes those of its weights, where the weights alone decide them."""
    kind, settings = layer.get("class_name"), layer["config"]
    if kind in WIDTHS and len(shapes) in (1, 2) and len(shapes[0]) >= 2:
        settings.update({WIDTHS[kind]: shapes[0][-1], "use_bias": len(shapes) == 2})
        if shapes[1:] and shapes[1] != shapes[0][-1:]:
            progress.warn(
                f"{name_of(layer)} has {shapes[0][-1]} outputs and a bias of {list(shapes[1])}, "
                "so Keras will not load this model"
            )
    elif kind == "Embedding" and len(shapes) == 1 and len(shapes[0]) == 2:
        settings.update(input_dim=shapes[0][0], output_dim=shapes[0][1])
    elif kind not in ("BatchNormalization", "LayerNormalization") or not shapes:
        progress.warn(
            f"the config of {name_of(layer)} is as it was, and may not fit its new weights"
        )
        return
    layer.pop("build_config", None)  # the shape of its old input
