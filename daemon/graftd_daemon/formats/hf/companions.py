"""The files of a model folder that are not its weights: config, tokenizer, model card."""

import os
import re
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.formats import side_files, side_weights
from graftd_daemon.formats.api import Checkpoint, Job, PlannedFile
from graftd_daemon.formats.hf import settings_files
from graftd_daemon.formats.hf.reader import (
    CONFIG_FILE,
    candidate_in,
    folder_of,
    read_index,
    remote_folder,
)
from graftd_daemon.models.anatomy import CONFIG, TRAINING_NAMES
from graftd_daemon.models.hf import settings
from graftd_daemon.models.hf.config import POSITION_COUNTS, config_in, updates
from graftd_daemon.models.hf.config_differences import differences
from graftd_daemon.storage import places
from graftd_protocol.errors import Error
from graftd_protocol.units import listed

_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model|tf_model|flax_model|rust_model)"
    r"(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack|ot)(\.index(\.\w+)?\.json)?"
)
# Files that prepare a model's inputs, and the settings that they must agree with.
_PICTURES_AND_SOUND = ("image_size", "num_channels", "max_source_positions", "num_mel_bins")
_PREPARERS = {
    "preprocessor_config.json": _PICTURES_AND_SOUND,
    "processor_config.json": _PICTURES_AND_SOUND,
    "sentence_bert_config.json": POSITION_COUNTS,
}
_DISTRIBUTED = re.compile(r"[^/]*\.distcp|\.metadata")


def is_weights(name: str) -> bool:
    """Whether a file of a model folder holds weights, in any of the forms that it can have."""
    return bool(_WEIGHTS.fullmatch(name)) or bool(_DISTRIBUTED.fullmatch(name))


def weight_files(folder: str, entry: str) -> list[str]:
    """An entry file and the shards that it lists, as far as they are there."""
    try:
        shards = (
            list(read_index(places.open_file(os.path.join(folder, entry)))[1])
            if entry.endswith(".json")
            else []
        )
    except Error:
        shards = []
    present = set(places.names(folder))
    return [name for name in (entry, *shards) if name in present]


def stored_config(source: Checkpoint) -> dict[str, Any] | None:
    return settings_files.stored(source, CONFIG)


def notice_overridden(source: Checkpoint, edit: Edit) -> None:
    """Warn of an edit to a setting that the loader takes from another file."""
    settings_files.notice_ignored_template(source, edit.trail.before, edit.root)


def notice_stale_config(source: Checkpoint, edit: Edit) -> None:
    """Warn if an edit outdates the config beside a weights file that was opened by itself."""
    folder = None if CONFIG in edit.root.children else folder_of(source)
    if (config := folder and stored_config(source)) and (
        stale := updates(config, edit.trail, edit.root)
    ):
        names = listed([path[-1] for path in stale])
        progress.warn(f"{CONFIG_FILE} is now out of date ({names}); open {folder} for it to follow")


def notice_stale_inputs(source: Checkpoint, edit: Edit) -> None:
    """Warn if the model now takes other inputs than a file of its folder prepares."""
    if edit.trail.before.children.get(CONFIG) is edit.root.children.get(CONFIG):
        return
    changed = differences(config_in(edit.trail.before) or {}, config_in(edit.root) or {})
    for name, inputs in _PREPARERS.items():
        stale = [setting for setting in changed if setting.rpartition(".")[2] in inputs]
        if stale and (file := candidate_in(source, name)) and file.is_optional_file:
            progress.warn(f"{name} is left as it is, and may not suit the new {listed(stale)}")


def plan_copies(job: Job, folder: str) -> dict[str, PlannedFile]:
    """Plan copies of the source folder's other files, less those that would be stale."""
    others_held = {*settings.FILES.values(), *TRAINING_NAMES}
    own = {file.path for file in job.source.sources if file.name not in others_held}
    if remote := remote_folder(job.source):
        others = remote.other_files(
            lambda name: os.path.join(folder, name) not in own and not _WEIGHTS.fullmatch(name)
        )
        copies = {name: side_files.copied(file.path, file) for name, file in others.items()}
    else:
        copies = side_files.copies(
            folder,
            job.destination,
            job.source.sources,
            lambda name: os.path.join(folder, name) in own or is_weights(name),
        )
    return side_weights.sifted(job, folder, copies)
