"""What a plan does to each file: write it, keep it, remove it, or leave it behind."""

import os
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.formats import registry as formats
from graftd_daemon.formats import side_files, signatures
from graftd_daemon.formats.api import Checkpoint, FolderPlan, Job
from graftd_daemon.storage import places
from graftd_protocol import urls
from graftd_protocol.units import listed


class Inventory(NamedTuple):
    """What a write does to each file, by absolute path. A whole subfolder ends in a slash."""

    written: list[str]
    kept: list[str]  # at the destination, as they are
    removed: list[str]
    left_behind: list[str]  # in the source's folder, and not copied
    space_needed: int


def _own_folder(checkpoint: Checkpoint) -> str | None:
    """The folder that a checkpoint consists of, as opposed to one that it lies in."""
    is_unlisted = urls.is_url(checkpoint.path) and not urls.is_bucket(checkpoint.path)
    if is_unlisted or not formats.named(checkpoint.format).writes_folders:
        return None
    # The disk cannot tell, since the folder may have been deleted.
    is_folder = any(file.path.startswith(checkpoint.path + "/") for file in checkpoint.sources)
    return checkpoint.path if is_folder else os.path.dirname(checkpoint.path)


def _left_behind(job: Job, plan: FolderPlan) -> list[str]:
    folder = plan.like or _own_folder(job.source)
    if folder is None or job.destination in (folder, job.source.path):
        return []
    if not places.is_folder(folder):
        progress.warn(f"{folder} is gone, so any side files, such as a tokenizer, are not copied")
    weights = [*job.source.sources[:1], *job.source.value_files]
    carried = {job.destination, *(file.path for file in weights)}
    carried |= {os.path.join(folder, name) for name in plan.files if plan.whole_folder}
    return side_files.others(folder, carried)


def _warn_of_shadow(written: list[str], removed: list[str]) -> None:
    """Warn of a new file that loaders will take in place of the shards beside it."""
    for path in written:
        name, index = os.path.basename(path), f"{path}.index.json"
        is_entry = name in signatures.HF_ENTRY_FILES and index not in removed
        if is_entry and places.existing([path, index]) == [index]:
            progress.warn(f"loaders will read {name} in place of the shards that {index} lists")


def of(job: Job, plan: FolderPlan) -> Inventory:
    """List a plan's files, before it is carried out."""
    written = [os.path.join(plan.folder, name) for name in plan.files]
    superseded = (os.path.join(plan.folder, name) for name in plan.superseded)
    removed = places.existing(superseded)
    touched = {*written, *removed}
    if plan.whole_folder:
        kept = side_files.others(plan.folder, touched)
    elif job.is_in_place:
        kept = [file.path for file in job.source.sources if file.path not in touched]
    else:
        kept = []
    _warn_of_shadow(written, removed)
    return Inventory(written, kept, removed, _left_behind(job, plan), plan.space_needed)


def mention_left_behind(files: Inventory) -> None:
    if files.left_behind:
        folder = os.path.commonpath([os.path.dirname(p.rstrip("/")) for p in files.left_behind])
        if urls.is_url(files.left_behind[0]):
            folder = folder.replace(":/", "://", 1)
        names = [path.removeprefix(folder).lstrip("/") for path in files.left_behind]
        progress.notice(f"left behind in {folder}: {listed(names, 20)}")
