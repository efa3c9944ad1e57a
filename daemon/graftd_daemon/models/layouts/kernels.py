"""Flax's and Keras's weights, with the names and the order of axes that torch gives them.

Their kernels are [*window, inputs, outputs], and torch's are [outputs, inputs, *window]. The name
decides that a tensor is a kernel, so a square one is turned like any other.
"""

import re

from graftd_daemon.core import progress
from graftd_daemon.core.edits.reshape import Transpose
from graftd_daemon.models.key_match import Key, Shapes
from graftd_daemon.models.layouts.table import Table, Weight, put
from graftd_protocol import paths
from graftd_protocol.units import listed

_COLLECTIONS = ("params", "batch_stats", "model_weights")
_KERNELS = ("kernel", "depthwise_kernel")
_NAMES = {
    **dict.fromkeys((*_KERNELS, "scale", "gamma", "embedding", "embeddings"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    **dict.fromkeys(("mean", "moving_mean"), "running_mean"),
    **dict.fromkeys(("var", "moving_variance"), "running_var"),
}
_INTO_HEADS = ("query", "key", "value", "query_dense", "key_dense", "value_dense")
_FROM_HEADS = ("out", "attention_output", "output_dense")
# Keras 3 numbers a layer's variables, and names its group for its class.
_VARIABLES = {
    re.compile(r"(\w+_)?dense|(depthwise_)?conv[123]d(_transpose)?"): ("kernel", "bias"),
    re.compile("embedding"): ("embeddings",),
    re.compile("(layer|group)_normalization"): ("gamma", "beta"),
    re.compile("batch_normalization"): ("gamma", "beta", "moving_mean", "moving_variance"),
}
_TURNED = "kernel turned"


def _parsed(key: Key, table: Table) -> tuple[Key, str]:
    """A key's module, and the name that Flax or Keras 2 would give the variable."""
    if key[-2:-1] == ("vars",) and key[2:]:
        kind = re.sub(r"_[0-9]+\Z", "", key[-3])
        names = next((own for group, own in _VARIABLES.items() if group.fullmatch(kind)), ())
        held = [n for n in map(str, range(len(names) + 1)) if (*key[:-1], n) in table]
        # Which variable a norm lacks cannot be told, and a quantized layer has more.
        is_known = len(held) == len(names) or (names[:1] == ("kernel",) and held == ["0"])
        return key[:-2], names[int(key[-1])] if is_known and key[-1] in held else ""
    key = key[:-1] if key[-1] in ("value", "raw_value") and key[1:] else key  # Flax NNX
    return key[:-1], key[-1].removesuffix(":0")


def _has_kernels(keys: Shapes | Table) -> bool:
    return any(n.removesuffix(":0") in (*_KERNELS, "vars") for key in keys for n in key[-2:])


def _turned(module: str, name: str, weight: Weight) -> Weight:
    if len(weight.shape) == 3 and module in _INTO_HEADS:
        weight = weight.reshaped(weight.shape[0], -1)
    elif len(weight.shape) == 3 and module in _FROM_HEADS:
        weight = weight.reshaped(-1, weight.shape[-1])
    elif len(weight.shape) > 2 and "depthwise" in module + name:
        weight = weight.reshaped(*weight.shape[:-2], 1, -1)
    rank = len(weight.shape)
    axes = (rank - 1, rank - 2, *range(rank - 2))
    return weight.then(Transpose((), axes)).because(_TURNED)


def convert(table: Table, wanted: Shapes) -> Table:
    if not _has_kernels(table) or _has_kernels(wanted) or all(k[-1] != "weight" for k in wanted):
        return table
    result: Table = {}
    for key, weight in table.items():
        module, name = _parsed(key, table)
        own = module[-1] if module else ""
        if name in _NAMES and key not in wanted and not {"opt_state", "optimizer"} & {*key}:
            if name in _KERNELS and len(weight.shape) > 1:
                weight = _turned(own, name, weight)
                # Flax's own name for a layer whose kernel, by default, is mirrored.
                weight = weight._replace(sure=not own.startswith("ConvTranspose"))
            elif name == "bias" and own in _INTO_HEADS:
                weight = weight.reshaped(-1).because("heads joined")
            else:
                weight = weight.because("torch's name")
            is_collected = module and module[0] in _COLLECTIONS
            key = (*(module[1:] if is_collected else module), _NAMES[name])
        put(result, key, weight)
    return result


def _names(weights: list[Weight]) -> str:
    return listed([paths.spell(weight.sources[0]) for weight in weights], 3)


def reviewed(table: Table, wanted: Shapes) -> Table:
    """Say what the shapes of the matched kernels cannot confirm, and doubt what they contradict."""
    turned = {key: w for key, w in table.items() if _TURNED in w.reason and key in wanted}
    matrices = {key: weight for key, weight in turned.items() if len(weight.shape) == 2}
    windows = [weight for weight in turned.values() if len(weight.shape) > 2]
    if contrary := [w for key, w in matrices.items() if w.shape != wanted[key] == w.shape[::-1]]:
        progress.warn(
            f"the reference has {_names(contrary)} as [inputs, outputs], so no matrix is sure to "
            "need turning; `transpose` those that do, and `rename` kernel to weight"
        )
        return table | {key: weight._replace(sure=False) for key, weight in matrices.items()}
    if square := [weight for weight in matrices.values() if len(set(weight.shape)) == 1]:
        progress.notice(f"square kernels are turned too, going by their name: {_names(square)}")
    if unclear := [weight for weight in windows if weight.shape[0] == weight.shape[1]]:
        progress.notice(
            f"{_names(unclear)}: as many channels in as out, and taken for a convolution; a Flax "
            "ConvTranspose without transpose_kernel=True has another layout"
        )
    channels = {weight.shape[0] for weight in windows} - {0}
    widths = channels | {weight.shape[0] for weight in matrices.values()}
    flattened = [
        weight
        for weight in matrices.values()
        if weight.shape[1] not in widths and any(weight.shape[1] % n == 0 for n in channels)
    ]
    if flattened:
        progress.warn(
            f"{_names(flattened)} may read a flattened feature map. Its inputs are left with the "
            "channels last, so the torch model must flatten in that order"
        )
    return table
