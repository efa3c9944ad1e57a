"""Hold each Keras layer's weights against the width, or last axis, of what feeds it."""

import re
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.formats.keras import config as keras_config
from graftd_daemon.formats.keras.config import WIDTHS, Json

_NORMS = ("BatchNormalization", "LayerNormalization")
_KEEPS_WIDTH = re.compile(
    r"Activation|\w*ReLU|ELU|Softmax|Add|\w*Dropout\w*|\w*Normalization"
    r"|\w*(Pooling|Padding|Cropping|UpSampling)\dD"
)
_INPUT_SHAPES = ("batch_shape", "batch_input_shape")


class _Signal(NamedTuple):
    source: str  # the layer that decides its width
    width: int | None = None
    is_edited: bool = False


def _is_channels_last(layer: Json) -> bool:
    settings = layer["config"]
    is_last = settings.get("axis", -1) in (-1, [-1])
    return is_last and settings.get("data_format") != "channels_first"


def _taken(layer: Json, shape: Shape) -> int | None:
    """Work out the width that a layer takes, from the shape of its first weight."""
    if layer["class_name"] in WIDTHS and len(shape) > 1:
        return shape[-2] * int(layer["config"].get("groups", 1))
    return shape[0] if layer["class_name"] in _NORMS and len(shape) == 1 else None


def _input_shapes(layer: Json) -> list[list[int | None]]:
    return [layer["config"][name] for name in _INPUT_SHAPES if layer["config"].get(name)]


def _widen_input(model: Json, width: int) -> None:
    shapes = [shape for layer in keras_config.layers_of(model) for shape in _input_shapes(layer)]
    built = (model.get("build_config") or {}).get("input_shape")
    for shape in filter(None, (*shapes, built, model["config"].get("build_input_shape"))):
        shape[-1] = width
    progress.notice(f"the model's config follows: the last axis of its input is now {width}")


def reconcile(model: Json, weights: dict[str, tuple[Shape, Shape] | None]) -> None:
    """Make a sequential model's input fit its first layer, and warn of any other misfit.

    `weights` has the new and the old shape of each layer's first weight.
    """
    layers, is_sequential = keras_config.layers_of(model), keras_config.is_sequential(model)
    signals: dict[str, _Signal] = {}
    for number, layer in enumerate(layers):
        name, kind = keras_config.name_of(layer), layer["class_name"]
        sources = list(signals)[-1:] if is_sequential else keras_config.sources_of(layer)
        inputs = [signals[source] for source in sources if source in signals]
        fed = max(inputs, key=lambda signal: signal.is_edited, default=_Signal(name))
        if not inputs and (shapes := _input_shapes(layer)):
            fed = _Signal("the input", shapes[0][-1])
        if not _is_channels_last(layer):
            fed = fed._replace(width=None)
        new, old = weights.get(name) or ((), ())
        taken = _taken(layer, new)
        has_changed = taken != _taken(layer, old)
        if taken and fed.width not in (None, taken):
            is_first = all(each["class_name"] == "InputLayer" for each in layers[:number])
            if is_sequential and is_first and has_changed:
                _widen_input(model, taken)
            else:
                progress.warn(
                    f"{name} takes a width of {taken}, and {fed.source} gives {fed.width}, so "
                    "Keras will not load this model"
                )
        elif new and (has_changed or fed.is_edited) and not (taken and fed.width):
            progress.warn(f"graftd cannot tell whether {name} still fits what feeds it")
        if new and kind in (*WIDTHS, "Embedding"):
            width = new[-1] if _is_channels_last(layer) else None
            signals[name] = _Signal(name, width, new[-1:] != old[-1:])
        elif kind == "InputLayer" or _KEEPS_WIDTH.fullmatch(kind):
            signals[name] = fed._replace(width=taken) if taken else fed
        else:
            signals[name] = _Signal(name, None, fed.is_edited and not new)
