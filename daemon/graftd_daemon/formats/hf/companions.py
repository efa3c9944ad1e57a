"""The files of a model folder that are not its weights: config, tokenizer, model card."""

import json
import os
import re
from typing import Any

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.core.tree import keys
from graftd_daemon.formats import side_files, signatures
from graftd_daemon.formats.api import Candidate, Checkpoint, Job, PlannedFile
from graftd_daemon.formats.hf.reader import CONFIG_FILE, Folder, read_index, read_json
from graftd_daemon.formats.remote import RemoteCandidate
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf.config import updates
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import Error
from graftd_protocol.units import listed

_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model|tf_model|flax_model|rust_model)"
    r"(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack|ot)(\.index(\.\w+)?\.json)?"
)
_DISTRIBUTED = re.compile(r"[^/]*\.distcp|\.metadata")
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")


def is_weights(name: str) -> bool:
    """Whether a file of a model folder holds weights, in any of the forms that it can have."""
    return bool(_WEIGHTS.fullmatch(name)) or bool(_DISTRIBUTED.fullmatch(name))


def folder_of(source: Checkpoint) -> str | None:
    """The model folder that a checkpoint is, or that it is the only weights file of."""
    if isinstance(source.details, Folder):
        return source.details.path
    folder, name = os.path.split(source.path)
    configs = (os.path.join(folder, config) for config in (CONFIG_FILE, "adapter_config.json"))
    return (
        folder if name in signatures.HF_ENTRY_FILES and any(map(os.path.isfile, configs)) else None
    )


def _remote_folder(source: Checkpoint) -> RemoteCandidate | None:
    return source.details.remote if isinstance(source.details, Folder) else None


def weight_files(folder: str, entry: str) -> list[str]:
    """An entry file and the shards that it lists, as far as they are there."""
    try:
        shards = (
            list(read_index(SourceFile(os.path.join(folder, entry)))[1])
            if entry.endswith(".json")
            else []
        )
    except Error:
        shards = []
    present = set(os.listdir(folder))
    return [name for name in (entry, *shards) if name in present]


def json_file(value: object) -> PlannedFile:
    text = (json.dumps(value, indent=2) + "\n").encode()
    return PlannedFile(0, lambda output: output.write(text))


def stored_config(source: Checkpoint) -> dict[str, Any] | None:
    near, folder = _remote_folder(source) or Candidate(source.path), folder_of(source)
    try:
        config = read_json(near.beside(os.path.join(folder, CONFIG_FILE)).file) if folder else None
    except Error:
        return None
    return config if isinstance(config, dict) else None


def notice_stale_config(source: Checkpoint, edit: Edit) -> None:
    """A weights file that was opened by itself has no config in its tree to follow an edit."""
    folder = None if CONFIG in edit.root.children else folder_of(source)
    if (config := folder and stored_config(source)) and (
        stale := updates(config, edit.trail, edit.root)
    ):
        names = listed([path[-1] for path in stale])
        progress.warn(f"{CONFIG_FILE} is now out of date ({names}); open {folder} for it to follow")


def notice_stale_optimizer(job: Job, folder: str) -> None:
    """A trainer's folder has its optimizer in a file of its own, which no edit reaches."""
    names = [name for name in _OPTIMIZER_FILES if os.path.isfile(os.path.join(folder, name))]
    if names:
        old, new = (
            [(path, tensor.shape) for path, tensor in tree.tensors(root)]
            for root in (job.source.root, job.root)
        )
        if old != new:
            progress.warn(f"{listed(names)} is as it was, and may not fit the edited weights")


def config_of(job: Job) -> dict[str, Any] | None:
    """The config to be saved, with the session's edits and the dtype of the weights."""
    node = job.root.children.get(CONFIG)
    if node is not None and node.slot.role == "annotation":
        try:
            config: Any = keys.to_python(node)
            json.dumps(config)
        except (keys.NotLiteralError, TypeError) as error:
            raise Error(f"/{CONFIG} holds something that JSON cannot: {error}") from None
    else:
        config = None if job.origin else stored_config(job.source)
    if isinstance(config, dict) and job.dtype in ("float16", "bfloat16", "float32", "float64"):
        sections = [config, *(part for part in config.values() if isinstance(part, dict))]
        for section in sections:
            section.update(
                {name: job.dtype for name in ("dtype", "torch_dtype") if name in section}
            )
    return config if isinstance(config, dict) else None


def plan_copies(job: Job, folder: str) -> dict[str, PlannedFile]:
    """Everything else in the source's folder, except other copies of the weights."""
    own = {source.path for source in job.source.sources if source.name != CONFIG_FILE}
    if remote := _remote_folder(job.source):
        others = remote.other_files(
            lambda name: os.path.join(folder, name) not in own and not _WEIGHTS.fullmatch(name)
        )
        return {name: side_files.copied(file.path, file) for name, file in others.items()}
    return side_files.copies(
        folder,
        job.destination,
        job.source.sources,
        lambda name: os.path.join(folder, name) in own or is_weights(name),
    )
