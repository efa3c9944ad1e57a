"""Which checkpoints a folder, a glob or a list of files means."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence

from graftd_daemon.core import progress, tree
from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import Format
from graftd_daemon.formats.open import candidate_at, canonical, detect
from graftd_daemon.formats.registry import FORMATS, HF
from graftd_daemon.formats.write import require_absolute
from graftd_daemon.storage import places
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
    return glob.has_magic(text) and not _exists(text)


def _exists(text: str) -> bool:
    """A web server has no listing to match a glob with, so its names are taken as they are."""
    if not urls.is_bucket(text):
        return urls.is_url(text) or os.path.lexists(text)
    try:
        return "?" not in text and candidate_at(canonical(text)).exists
    except NotFoundError:
        return False


def _is_folder(path: str) -> bool:
    """Unlike `places.is_folder`, it needs no right to list for an object."""
    try:
        return candidate_at(path).is_folder if urls.is_bucket(path) else os.path.isdir(path)
    except NotFoundError:
        return False


def _format_of(path: str) -> Format | None:
    try:
        return detect(candidate_at(path))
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
    if places.is_folder(path):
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
    names = places.names(folder)
    paths = [os.path.join(folder, name) for name in names]
    if not _is_one_checkpoint(folder, names):
        found = [_checkpoint_in(path) for path in paths if _is_member(path)]
        inner = os.path.join(folder, "checkpoints")
        if places.is_folder(inner):
            return [path for path in found if not path.startswith(inner)] + _members(inner)
        return found
    steps = [p for p in paths if STEP_FOLDER.fullmatch(os.path.basename(p)) and _is_folder(p)]
    if _format_of(folder) is HF:
        # The Trainer leaves the final model beside its checkpoints, and DeepSpeed's state in each.
        return [*(p for p in steps if not os.path.basename(p).startswith("global_step")), folder]
    return [path for path in steps if not os.path.basename(path).isdigit()] or [folder]


def _checkpoint_in(path: str) -> str:
    """The path itself, or the one checkpoint that a step's folder is only a wrapper for."""
    if not _is_folder(path) or _format_of(path):
        return path
    try:
        inner = [p for name in places.names(path) if _is_member(p := os.path.join(path, name))]
    except OSError:
        return path
    return inner[0] if len(inner) == 1 and "-of-" not in os.path.basename(inner[0]) else path


def _in_bucket(top: str, parts: Sequence[str]) -> Iterator[str]:
    """What the parts of a glob match below a folder. Only folders that match are listed."""
    part, *rest = parts
    names = [name for name in places.in_bucket(top) if name[0] != "." or part[0] == "."]
    if part == "**":
        yield from _in_bucket(top, rest or ["*"])
        for name in (name for name in names if name.endswith("/")):
            yield from _in_bucket(f"{top}/{name[:-1]}", parts)
        return
    for name in names:
        if (bare := name.rstrip("/")) == part or fnmatch.fnmatchcase(bare, part):
            if not rest:
                yield f"{top}/{bare}"
            elif name != bare:
                yield from _in_bucket(f"{top}/{bare}", rest)


def _on_disk(pattern: str) -> list[str]:
    top = pattern
    while not os.path.isdir(top):  # the folders that exist may have brackets in their names
        top = os.path.dirname(top)
    names = glob.glob(os.path.relpath(pattern, top), root_dir=top, recursive=True)
    return [os.path.join(top, name) for name in names]


def _matches(pattern: str) -> list[str]:
    if urls.is_bucket(pattern):
        parts = pattern.rstrip("/").split("/")
        # The folders above the first wildcard are not listed, since that may be forbidden.
        first = next((n for n in range(3, len(parts)) if glob.has_magic(parts[n])), 0)
        top = "/".join(parts[:first])
        found = list(_in_bucket(canonical(top), list(filter(None, parts[first:])))) if top else []
    else:
        found = _on_disk(pattern)
    return [_checkpoint_in(path) for path in list(filter(_is_member, found)) or found]


def files_of(run: Sequence[str], may_be_empty: bool = False) -> list[str]:
    """The canonical paths of a run's checkpoints, each once, in the natural order of names."""
    found: list[str] = []
    for text in run:
        if not urls.is_url(text):
            require_absolute(text)
        is_pattern = is_glob(text)
        path = canonical(text) if urls.is_url(text) and not is_pattern else text
        if is_pattern:
            members, lack = _matches(text), f"no checkpoint matches {text}"
        elif _is_folder(path) and not run[1:]:
            folder = path if urls.is_url(path) else os.path.realpath(path)
            members, lack = _members(folder), f"{text} holds no checkpoint"
        elif _exists(path) or _format_of(canonical(text)):
            members, lack = [_checkpoint_in(path)], ""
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
