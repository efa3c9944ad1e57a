"""The state that transformers' Trainer and Accelerate save beside the weights.

Each file is a hidden entry of the folder's tree, and is written again only if an edit reached it.
"""

import contextlib
import dataclasses
import json
import os
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.formats import side_files, signatures
from graftd_daemon.formats.api import Candidate, Checkpoint, Job, PlannedFile
from graftd_daemon.formats.torch import legacy as torch_legacy
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.models import anatomy
from graftd_daemon.storage import places
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import DiskError, Error, FormatError, UnreadFormatError
from graftd_protocol.units import listed


class Part(NamedTuple):
    """One file of training state. It has no `node` if it could not be read."""

    file: SourceFile
    node: Node | None
    original: Checkpoint | None = None  # of a torch file
    problems: tuple[str, ...] = ()


def _read(entry: str, candidate: Candidate) -> Part | None:
    from graftd_daemon.formats.hf.reader import settings_node

    file = candidate.file
    if entry == anatomy.TRAINER_STATE:
        return Part(file, settings_node(file))
    if signatures.zip_archive(candidate):
        original = torch_zip.read(candidate)
    elif signatures.torch_legacy(candidate):
        original = torch_legacy.read(candidate)
    else:
        raise signatures.refusal(candidate)
    root = original.root
    if not is_kind(root, "dict") or ("optimizer" in entry and not anatomy.is_optimizer(root)):
        return None
    return Part(file, root, original, tuple(f"{file.name}: {text}" for text in original.problems))


def read(near: Candidate, folder: str) -> dict[str, Part]:
    """A folder's training state, by entry. A broken file does not stop it from opening."""
    parts, present = {}, set[str]()
    if not urls.is_url(folder):
        present = set(near.beside(folder).names)
    elif urls.is_bucket(folder):
        with contextlib.suppress(DiskError):  # a reader may have no right to list
            present = set(near.beside(folder).names)
    for entry, names in anatomy.TRAINING_FILES.items():
        name = next((name for name in names if name in present), None)
        if name is None or not (candidate := near.beside(os.path.join(folder, name))).is_file:
            continue
        try:
            part = _read(entry, candidate)
        except (UnreadFormatError, DiskError, OSError):
            continue  # it stays a side file, of which `check` and `save` speak
        except FormatError as error:
            reason = str(error).removeprefix(f"{candidate.path}: ")
            part = Part(candidate.file, None, None, (f"{name} will not load: {reason}",))
        if part:
            parts[entry] = part
    return parts


def _contents(node: Node) -> list[tuple[str, Node]]:
    return [item for item in node.children.items() if item[0] != anatomy.LINK]


def _is_untouched(node: Node, old: Node) -> bool:
    new, was = _contents(node), _contents(old)
    return len(new) == len(was) and all(
        one[0] == other[0] and one[1] is other[1] for one, other in zip(new, was, strict=True)
    )


def _written(job: Job, entry: str, name: str, node: Node, part: Part | None) -> PlannedFile:
    from graftd_daemon.formats.hf.settings_files import json_file

    if entry == anatomy.TRAINER_STATE:
        try:
            json.dumps(value := keys.to_python(node))
        except (keys.NotLiteralError, TypeError) as error:
            raise Error(f"/{entry} holds something that JSON cannot: {error}") from None
        if not isinstance(value, dict):
            raise Error(f"/{entry} must be a dict, since {name} is a JSON object")
        return json_file(value)
    source = part.original if part and part.original else job.source
    root = Node(node.value, dict(_contents(node)))
    own = dataclasses.replace(job, root=root, source=source, destination=name, origin=(entry,))
    return (torch_legacy.plan if source.format == "torch-legacy" else torch_zip.plan)(own)


def _notice_stale_optimizers(job: Job, origin: str) -> None:
    """Warn of the optimizer files that no edit has reached, if the weights have another layout."""
    names = []
    for entry in anatomy.FOLDER_OPTIMIZERS:
        node, opened = job.root.children.get(entry), job.source.root.children.get(entry)
        if node is opened:
            files = anatomy.TRAINING_FILES[entry]
            names += [name for name in files if places.is_file(os.path.join(origin, name))]
    if names:
        old, new = (
            [(path, tensor.shape) for path, tensor in tree.tensors(root)]
            for root in (job.source.root, job.root)
        )
        if old != new:
            progress.warn(f"{listed(names)} is as it was, and may not fit the edited weights")


def plan(
    job: Job, parts: dict[str, Part], origin: str | None, folder: str
) -> tuple[dict[str, PlannedFile], list[str]]:
    """The files to write into `folder`, and the names of those whose entries were removed."""
    files, removed = dict[str, PlannedFile](), list[str]()
    if job.weights_only:
        return files, removed
    parts = {} if job.origin else parts
    for name, node in job.root.children.items():
        if node.slot.hidden and name not in anatomy.TRAINING_FILES and anatomy.is_optimizer(node):
            job.lose((name,), "an optimizer under a name that no trainer reads")
    for entry, names in anatomy.TRAINING_FILES.items():
        part, edited = parts.get(entry), job.root.children.get(entry)
        name = os.path.basename(part.file.path) if part else names[0]
        if edited is None or edited.slot.role != "annotation":
            removed += [name] if part and part.node else []
        elif not (part and part.node and _is_untouched(edited, part.node)):
            files[name] = _written(job, entry, name, edited, part)
        elif origin != folder or not part.file.is_current:
            files[name] = side_files.copied(part.file.path, part.file)
    if origin:
        _notice_stale_optimizers(job, origin)
    if gone := [name for name in removed if places.existing([os.path.join(folder, name)])]:
        progress.notice(f"{listed(gone)} is deleted, as its entry was removed")
    return files, removed
