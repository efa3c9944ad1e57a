"""The numbers that trainers store beside the weights: the step, losses and scores."""

import os
import re
from contextlib import suppress
from typing import Any

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_protocol import paths
from graftd_protocol.errors import FormatError, NotFoundError

STEPS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num")
_HOMES = ((), ("__metadata__",), ("meta",), ("metrics",), ("state",), ("trainer",))
_LOWER = r"loss|ppl|perplexity|err|error|wer|cer|mse|mae|rmse|fid"
_HIGHER = r"acc|accuracy|prec|top|f1|auc|map|miou|iou|bleu|reward|psnr"
_METRIC = re.compile(rf"(?<![a-z])({_LOWER}|{_HIGHER}|epoch|lr|score|metric)(?![a-z])", re.I)
_HELD_OUT = re.compile("val|test", re.I)
_LONGEST_TEXT = 1000


def plain(node: Node, context: ReadContext) -> object:
    """A node as a cell: a literal, the number in a tensor of one element, or else a summary."""
    if isinstance(node.value, Tensor) and node.value.count == 1:
        with suppress(KeyError, TypeError):  # NumPy lacks the dtype
            return to_array(node.value, context).item()
    try:
        return keys.to_python(node)
    except keys.NotLiteralError:
        return brief(node, _LONGEST_TEXT)


def _number(node: Node | None, context: ReadContext) -> int | float | None:
    value = plain(node, context) if node and node.is_leaf else None
    if isinstance(value, str):  # the metadata of safetensors is all text
        with suppress(ValueError):
            return int(value) if value.isdigit() else float(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _trainer_state(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.model_folder():
        with suppress(NotFoundError, FormatError):
            return checkpoint.json_beside("trainer_state.json", "the step")
    return {}


def counter(checkpoint: Checkpoint, names: tuple[str, ...], context: ReadContext) -> int | None:
    """The first whole number that the checkpoint stores under one of these names."""
    state = _trainer_state(checkpoint)
    nodes = (tree.find(checkpoint.root, (*home, name)) for home in _HOMES for name in names)
    for value in [*map(state.get, names), *(_number(node, context) for node in nodes)]:
        if isinstance(value, int | float) and 0 <= value < 2**53 and value == int(value):
            return int(value)
    return None


def _logged(state: dict[str, Any]) -> dict[str, object]:
    """The Trainer's latest training figures, and its evaluation of this very step."""
    found = {"epoch": state.get("epoch")}
    history = state.get("log_history")
    for entry in history if isinstance(history, list) else ():
        for name, value in entry.items() if isinstance(entry, dict) else ():
            if name.startswith("eval_"):
                is_speed = name.endswith(("_runtime", "_per_second", "_time"))
                if entry.get("step") == state.get("global_step") and not is_speed:
                    found[name] = value
            elif name in ("loss", "learning_rate"):
                found[name] = value
    return {name: value for name, value in found.items() if isinstance(value, int | float)}


def _monitored(checkpoint: Checkpoint, context: ReadContext) -> dict[str, object]:
    """The scores that Lightning gave this file. Its `current_score` may be an earlier file's."""
    found: dict[str, object] = {}
    callbacks = tree.find(checkpoint.root, ("callbacks",))
    for _, state in tree.entries(callbacks) if callbacks else ():
        monitor, scores = state.children.get("monitor"), state.children.get("best_k_models")
        for key, score in tree.entries(scores) if monitor and scores else ():
            if monitor and os.path.basename(".".join(key)) == os.path.basename(checkpoint.path):
                found[str(plain(monitor, context))] = _number(score, context)
    return found


def usual(checkpoint: Checkpoint, context: ReadContext) -> dict[str, object]:
    """The metrics by path. One from a trainer's log is given as if it were at the top."""
    found: dict[str, object] = {}
    for home in _HOMES:
        holder = tree.find(checkpoint.root, home)
        for name, node in holder.children.items() if holder else ():
            is_metric = home == ("metrics",) or _METRIC.search(name)
            if is_metric and (value := _number(node, context)) is not None:
                found[paths.spell((*home, name))] = value
    logged = _logged(_trainer_state(checkpoint)) | _monitored(checkpoint, context)
    return found | {paths.spell((name,)): value for name, value in logged.items()}


def criterion(columns: list[str]) -> tuple[str, int] | None:
    """The column to rank checkpoints by, with 1 if lower is better and -1 if higher is."""
    for column in sorted(columns, key=lambda column: not _HELD_OUT.search(column)):
        name = paths.parse(column)[-1].lower() if column != "/" else ""
        if re.search("best|scale|weight|coef", name):  # a record so far, or a setting
            continue
        for words, sign in ((_LOWER, 1), (_HIGHER, -1)):
            if re.search(rf"(?<![a-z])({words})(?![a-z])", name):
                return column, sign
    return None
