"""Tell which of a folder's other files are copies of the weights, or a trainer's state.

A copy lacks the session's edits, and some loader may prefer it, so none goes unmentioned.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import side_files
from graftd_daemon.formats.api import Candidate, Checkpoint, Job, PlannedFile
from graftd_daemon.formats.open import read_candidate
from graftd_daemon.formats.registry import FORMATS
from graftd_daemon.models import anatomy
from graftd_protocol import urls
from graftd_protocol.errors import CancelledError, Error
from graftd_protocol.units import listed

Role = Literal["copy", "training", "unknown"]  # the last may be a copy, or a part of the model

_TRAINING = re.compile(
    r"(.*/)?((optimizer|scheduler|scaler|sampler)(_\d+)?\.(pt|bin)|optimizer_\d+/.*|latest"
    r"|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|trainer_state\.json|training_args\.bin"
    r"|[^/]*optim_states\.pt)"
)
_NO_TENSORS = re.compile(
    r"(?<!\.index)\.json\Z|\.(txt|md|jinja|py|ya?ml|csv|jsonl|log|png|jpe?g|gif|pdf|wav|mp[34])\Z"
    r"|\.tfevents\.|(tokenizer|piece|spm)[^/]*\Z"
)
_TENSOR_SUFFIXES = (
    *(extension for known in FORMATS if not known.is_container for extension in known.extensions),
    *(".tflite", ".onnx_data", ".mlmodel", ".engine", ".pte", ".ot"),
)
_MOST_FILES = 5000  # looked at in a folder that a save only writes into
_MOST_HEADERS = 200
_LARGE_BYTES = 16 << 20


class _Weights(NamedTuple):
    """What is compared to recognise a copy, whose dtype and layout may be any."""

    keys: set[tuple[str, ...]]
    sizes: Counter[int]  # how many tensors have each number of elements
    has_optimizer: bool

    @staticmethod
    def of(root: Node) -> "_Weights":
        optimizers = [path for path, node in anatomy.parts_of(root) if anatomy.is_optimizer(node)]
        tensors = {
            path: tensor
            for path, tensor in tree.tensors(root)
            if not any(path[: len(home)] == home for home in optimizers)
        }
        sizes = Counter({tensor.tie: tensor.count for tensor in tensors.values()}.values())
        return _Weights(set(tensors), sizes, bool(optimizers))

    def is_copy_of(self, model: "_Weights") -> bool:
        """Whether it has the model's names under some prefix, or nearly all of its sizes."""
        names = model.keys | {key[1:] for key in model.keys if len(key) > 3}
        shared = sum(any(key[n:] in names for n in range(len(key))) for key in self.keys)
        if 2 * shared > min(len(self.keys), len(model.keys)):
            return True
        return sum((self.sizes & model.sizes).elements()) > 0.75 * sum(model.sizes.elements())


def _may_hold_tensors(candidate: Candidate, model_bytes: int) -> bool:
    """For a file that was not read: its name says so, or it is binary and large enough."""
    if candidate.path.endswith(_TENSOR_SUFFIXES):
        return True
    with suppress(Error, OSError):
        is_large = candidate.file.size > min(_LARGE_BYTES, model_bytes // 8)
        return is_large and b"\0" in candidate.head
    return False


def _read(candidate: Candidate) -> Checkpoint | None:
    """The file's tensors, if its format is known and listing them is quick."""
    try:
        with progress.Task().running():  # its oddities are no news about this save
            known = next((known for known in FORMATS if known.claims(candidate)), None)
            if known is None or known.is_container:
                return None
            if known.name == "pickle" and candidate.file.size > _LARGE_BYTES:
                return None
            return read_candidate(candidate)
    except CancelledError:
        raise
    except (Error, OSError):
        return None


def _roles(source: Checkpoint, folder: str, names: Iterable[str]) -> dict[str, Role]:
    """The role of each file that has one. A subfolder with a copy in it is a copy as a whole."""
    # An index goes first, so that its shards are judged together.
    ordered = sorted(names, key=lambda name: (not name.endswith(".index.json"), name))
    roles: dict[str, Role] = {name: "training" for name in ordered if _TRAINING.fullmatch(name)}
    suspects = [name for name in ordered if name not in roles and not _NO_TENSORS.search(name)]
    if urls.is_url(folder):
        return roles | {name: "unknown" for name in suspects if name.endswith(_TENSOR_SUFFIXES)}
    if not suspects:
        return roles
    model, headers = _Weights.of(source.root), 0
    parts = tuple(f"{name}/" for name in side_files.module_folders(Candidate(folder)))
    for name in suspects:
        if name in roles or name.startswith(parts):
            continue
        progress.current().advance()
        candidate = Candidate(os.path.join(folder, name))
        other = _read(candidate) if headers < _MOST_HEADERS else None
        if other is None:
            if _may_hold_tensors(candidate, source.size):
                roles[name] = "unknown"
            continue
        headers += 1
        weights, home = _Weights.of(other.root), os.path.dirname(name)
        files = {name, *(os.path.relpath(file.path, folder) for file in other.sources)}
        members = [n for n in ordered if n in files and not _NO_TENSORS.search(n)]
        if weights.is_copy_of(model) and not _is_named_adapter(name, roles):
            members = [n for n in ordered if n.startswith(home + "/")] if home else members
            roles |= dict.fromkeys(members, "copy")
        elif weights.has_optimizer:
            roles |= dict.fromkeys(members, "training")
        elif weights.keys:
            roles |= dict.fromkeys(members, "unknown")
    return roles


def _is_named_adapter(name: str, roles: dict[str, Role]) -> bool:
    """Whether this is a further adapter, which PEFT saves in a subfolder under the same keys."""
    home, file = os.path.split(name)
    is_checkpoint = os.path.join(home, "trainer_state.json") in roles
    return bool(home) and file.startswith("adapter_model.") and not is_checkpoint


def _spelled(roles: dict[str, Role], role: Role, names: Collection[str]) -> str:
    """List the files of one role. A subfolder that holds nothing else stands for its files."""
    mixed = {os.path.dirname(name) for name in names if roles.get(name) != role} | {""}
    found = (name for name in names if roles.get(name) == role)
    shown = (name if (home := os.path.dirname(name)) in mixed else home + "/" for name in found)
    return listed(sorted(set(shown)), 20)


def _has_new_weights(job: Job) -> bool:
    return list(tree.tensors(job.root)) != list(tree.tensors(job.source.root))


def sifted(job: Job, folder: str, copies: dict[str, PlannedFile]) -> dict[str, PlannedFile]:
    """Of the files of `folder` that a save would copy, those that should go. Names the doubtful."""
    roles, is_edited = _roles(job.source, folder, copies), _has_new_weights(job)
    left: set[Role] = set()
    if is_edited or job.exporting:
        left.add("copy")
    elif names := _spelled(roles, "copy", copies):
        progress.notice(f"these copies of the weights come along, and may be stale: {names}")
    if job.weights_only:
        left.add("training")
    elif job.exporting and (names := _spelled(roles, "training", copies)):
        progress.warn(f"training state comes along: {names}; --weights-only leaves it out")
    if names := _spelled(roles, "unknown", copies):
        say = progress.warn if is_edited else progress.notice
        say(f"these come along unedited, and are stale if they are copies of the weights: {names}")
    return {name: file for name, file in copies.items() if roles.get(name) not in left}


def notice_stale(job: Job, folder: str, accounted: Collection[str]) -> None:
    """Warn of the copies that stay in the folder that a save writes into."""
    if job.is_in_place and not _has_new_weights(job):
        return
    present = islice(side_files.names_in(folder), _MOST_FILES)
    names = [name for name in present if name not in accounted]
    roles = _roles(job.source, folder, names)
    if stale := _spelled(roles, "copy", names):
        progress.warn(f"these copies of the weights stay in the folder, and are stale: {stale}")
    if unknown := _spelled(roles, "unknown", names):
        progress.warn(
            f"these stay in the folder, and are stale if they are copies of the weights: {unknown}"
        )
