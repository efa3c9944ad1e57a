"""Which checkpoints a folder, a glob or a list of files means."""

import glob
import os
import re
from collections.abc import Sequence

from graftd_daemon.core import progress, tree
from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import Candidate, Format
from graftd_daemon.formats.open import canonical, detect
from graftd_daemon.formats.registry import FORMATS, HF
from graftd_daemon.formats.write import require_absolute
from graftd_protocol import urls
from graftd_protocol.errors import CancelledError, Error, NotFoundError, UsageError

MOST_CHECKPOINTS = 20_000

STEP_FOLDER = re.compile(
    r"(.*(checkpoint|ckpt|step|iter|iteration|epoch)s?[-_=]?)?\d+(\.ckpt)?", re.I
)
_EXTENSIONS = (*(extension for known in FORMATS for extension in known.extensions), ".index")
# What trainers write beside their checkpoints.
_SIDE_FILE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.\w+|\D*\.pkl"
)
_UNFINISHED = re.compile(r"(?<![a-z])(tmp|temp|part|partial|incomplete)$|^tmp[-_]")


def is_glob(text: str) -> bool:
    """Whether a name is a pattern. One that exists is itself, whatever its characters."""
    return glob.has_magic(text) and not urls.is_url(text) and not os.path.lexists(text)


def _format_of(path: str) -> Format | None:
    try:
        return detect(Candidate(path))
    except CancelledError:
        raise
    except (Error, OSError):
        return None


def _is_member(path: str) -> bool:
    """Whether something that was not named outright is a checkpoint, or a broken one."""
    progress.current().advance()
    name = os.path.basename(path)
    if name.startswith(".") or _UNFINISHED.search(name) or _SIDE_FILE.fullmatch(name):
        return False
    if os.path.isdir(path):
        return bool(STEP_FOLDER.fullmatch(name) or _format_of(path))
    return name.lower().endswith(_EXTENSIONS) or bool(
        STEP_FOLDER.fullmatch(name) and _format_of(path)
    )


def _is_one_checkpoint(folder: str, names: list[str]) -> bool:
    """Whether a folder's own files belong together. Loose files also open as a folder."""
    known = _format_of(folder)
    if known is HF:
        entry = signatures.hf_entries_among(names)[0]
        return entry in signatures.HF_ENTRY_FILES or entry.endswith(".json")
    return known is not None and known.name != "tensorflow"


def _members(folder: str) -> list[str]:
    names = os.listdir(folder)
    paths = [os.path.join(folder, name) for name in names]
    if not _is_one_checkpoint(folder, names):
        found = [_checkpoint_in(path) for path in paths if _is_member(path)]
        inner = os.path.join(folder, "checkpoints")
        if os.path.isdir(inner):
            return [path for path in found if not path.startswith(inner)] + _members(inner)
        return found
    steps = [p for p in paths if STEP_FOLDER.fullmatch(os.path.basename(p)) and os.path.isdir(p)]
    if _format_of(folder) is HF:
        # The Trainer leaves the final model beside its checkpoints, and DeepSpeed's state in each.
        return [*(p for p in steps if not os.path.basename(p).startswith("global_step")), folder]
    return [path for path in steps if not os.path.basename(path).isdigit()] or [folder]


def _checkpoint_in(path: str) -> str:
    """The path itself, or the one checkpoint that a step's folder is only a wrapper for."""
    if not os.path.isdir(path) or _format_of(path):
        return path
    try:
        inner = [p for name in os.listdir(path) if _is_member(p := os.path.join(path, name))]
    except OSError:
        return path
    return inner[0] if len(inner) == 1 and "-of-" not in os.path.basename(inner[0]) else path


def _matches(pattern: str) -> list[str]:
    top = pattern
    while not os.path.isdir(top):  # the folders that exist may have brackets in their names
        top = os.path.dirname(top)
    names = glob.glob(os.path.relpath(pattern, top), root_dir=top, recursive=True)
    found = [os.path.join(top, name) for name in names]
    return [_checkpoint_in(path) for path in list(filter(_is_member, found)) or found]


def files_of(run: Sequence[str], may_be_empty: bool = False) -> list[str]:
    """The canonical paths of a run's checkpoints, each once, in the natural order of names."""
    found: list[str] = []
    for text in run:
        if not urls.is_url(text):
            require_absolute(text)
        if is_glob(text):
            members, lack = _matches(text), f"no checkpoint matches {text}"
        elif os.path.isdir(text) and not run[1:]:
            members, lack = _members(os.path.realpath(text)), f"{text} holds no checkpoint"
        elif urls.is_url(text) or os.path.lexists(text) or _format_of(canonical(text)):
            members, lack = [_checkpoint_in(text)], ""
        else:
            members, lack = [], f"{text}: no such file or folder"
        if not members and not may_be_empty:
            raise NotFoundError(lack)
        found += members
    if len(found) > MOST_CHECKPOINTS:
        raise UsageError(
            f"a run has at most {MOST_CHECKPOINTS:,} checkpoints; give a narrower glob"
        )
    return sorted(set(map(canonical, found)), key=tree.natural)
