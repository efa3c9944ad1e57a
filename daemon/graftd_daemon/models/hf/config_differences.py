"""What two configs say differently about what their weights compute."""

import re
from typing import Any

from graftd_daemon.models.hf.layer_settings import leaves

Settings = dict[str, Any]

# These say how a model was stored or trained.
_INCIDENTAL = re.compile(
    r"(^|\.)_|version|dtype|quantiz|compression|use_cache|drop|initializer|label2id"
    r"|architectures|auto_map|loss|jitter|output_|return_dict|pretraining_tp|checkpointing"
    r"|task_specific|problem_type|finetuning_task"
)
_MULTI_LABEL = "multi_label_classification"
# Versions of transformers keep the same rotary settings in different places.
_ROTARY = re.compile(r"rope_(parameters|scaling)\.(rope_)?")


def _telling(config: Settings) -> Settings:
    found: Settings = {}
    for place, value in leaves(config):
        name = _ROTARY.sub("rope_", ".".join(map(str, place)))
        if not _INCIDENTAL.search(name):
            found[name] = value
        if name.endswith("rope_theta"):
            found.setdefault(name.removesuffix("theta") + "type", "default")
    if "id2label" in config:  # only this kind changes how scores are made
        found["problem_type"] = _MULTI_LABEL if config.get("problem_type") == _MULTI_LABEL else None
    return found


def differences(first: Settings, second: Settings) -> dict[str, tuple[Any, Any]]:
    """The two values of each setting that both configs state, and differently."""
    others = _telling(second)
    return {
        name: (value, others[name])
        for name, value in _telling(first).items()
        if name in others and others[name] != value
    }
