"""What the configs of two models say differently, though their keys and shapes agree."""

import re
from typing import Any

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.tensors.merge_source import Keyed
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.models import gguf
from graftd_daemon.models.hf.config import config_in
from graftd_daemon.models.hf.layer_settings import leaves
from graftd_daemon.models.quantized.settings import METADATA
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

Settings = dict[str, Any]

# These say how a model was stored, trained or sampled, and not what its weights compute.
_INCIDENTAL = re.compile(
    r"(^|\.)_|version|dtype|quantiz|compression|use_cache|drop|initializer|_token_id|label2id"
    r"|architectures|auto_map|loss|jitter|output_|return_dict|pretraining_tp|checkpointing"
    r"|task_specific|problem_type|finetuning_task"
)
# Versions of transformers keep the same rotary settings in different places.
_ROTARY = re.compile(r"rope_(parameters|scaling)\.(rope_)?")


def _configs(source: Checkpoint, root: Node) -> Settings:
    """A model's config or a GGUF file's settings, and those of a pipeline's components."""
    if (kind := gguf.setting(root, "general.architecture")) is not None:
        names = tree.get(root, (METADATA,)).children
        return {name: gguf.setting(root, name) for name in names if name.startswith(f"{kind}.")}
    parts = {name: config for name, node in root.children.items() if (config := config_in(node))}
    return (config_in(root) or source.stored_config() or {}) | parts


def _settings(source: Checkpoint, root: Node) -> Settings:
    found: Settings = {}
    for place, value in leaves(_configs(source, root)):
        name = _ROTARY.sub("rope_", ".".join(map(str, place)))
        if not _INCIDENTAL.search(name):
            found[name] = value
        if name.endswith("rope_theta"):
            found.setdefault(name.removesuffix("theta") + "type", "default")
    return found


def _moved_labels(mine: object, theirs: object) -> list[str]:
    """The labels that both classifiers have, in different rows."""
    if not isinstance(mine, dict) or not isinstance(theirs, dict):
        return []
    known = set(map(str, theirs.values()))
    return [repr(v) for row, v in mine.items() if str(v) in known and theirs.get(row) != v]


def compare_settings(
    call: Call, own: Keyed, others: list[Checkpoint], outcome: str, refuses: bool = False
) -> None:
    """Warn of the settings that both configs state, and differently.

    With `refuses`, classes in another order are an error, if `own` has a row for each class.
    """
    mine, told = _settings(call.session.checkpoint, call.root), set[str]()
    for other in others if mine else ():
        theirs = _settings(other, other.root)
        moved = _moved_labels(mine.get("id2label"), theirs.get("id2label")) if refuses else []
        if moved and any(t.shape[:1] == (len(mine["id2label"]),) for _, t in own.values()):
            raise UsageError(
                f"{other.path} has {paths.printable(listed(moved, 3))} in other rows of its "
                "classifier. `slice` reorders them, and `-f` merges the rows as they are"
            )
        unlike = [
            f"{name} = {theirs[name]!r:.60} (here {value!r:.60})"
            for name, value in mine.items()
            if name in theirs and theirs[name] != value
        ]
        if unlike and (text := paths.printable(listed(unlike))) not in told:
            told.add(text)
            progress.warn(f"the config of {other.path} has {text}; {outcome}")
