"""The running means and variances of batch norms, as torch, Keras and Flax name them."""

import re

from graftd_protocol.paths import Path

TORCH_NAMES = ("running_mean", "running_var")
FLAX_COLLECTION = "batch_stats"

_KERAS_3 = r"batch_normalization(_\d+)?\.vars\."
_MEAN = re.compile(rf"(running_mean|moving_mean(:0)?|{_KERAS_3}2|batch_stats\..*\.mean)\Z")
_VARIANCE = re.compile(rf"(running_var|moving_variance(:0)?|{_KERAS_3}3|batch_stats\..*\.var)\Z")
_ENDINGS = ("mean", "var", "variance", ":0", "2", "3")  # to spare most tensors the search


def is_variance(path: Path) -> bool:
    return bool(path and path[-1].endswith(_ENDINGS) and _VARIANCE.search(".".join(path)))


def is_statistic(path: Path) -> bool:
    return is_variance(path) or bool(_MEAN.search(".".join(path)))
