"""From any one of a checkpoint's files, or its folder, to the prefix that they share."""

import os
import re

from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import Candidate
from graftd_daemon.formats.tensorflow import state
from graftd_daemon.storage import commit
from graftd_protocol import urls

MAGIC = bytes.fromhex("57fb808b247547db")
GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_V2_FILE = re.compile(r"\.(index|meta|data-[0-9]{5}-of-[0-9]{5})\Z")
_V1_SHARD = re.compile(r"-(?:[0-9]{5}|\?{5})-of-([0-9]{5})\Z")
_V1_START = re.compile(rb"\0\0[\x80-\xff]{0,4}[\1-\x7f]\n")  # an empty key, and its first field


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def is_table(path: str) -> bool:
    """Whether a file is a sorted table, by its end or, in case it is truncated, by its start."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(8)
            file.seek(max(os.fstat(file.fileno()).st_size - 8, 0))
            return file.read(8) == MAGIC or bool(_V1_START.match(start))
    except OSError:
        return False


def has_index(prefix: str) -> bool:
    """Whether a prefix has an index, counting one that an interrupted save left staged."""
    folder, name = os.path.split(prefix)
    places = (folder, os.path.join(folder, commit.EARLIER_STAGING))
    return any(os.path.isfile(os.path.join(place, name + ".index")) for place in places)


def _siblings(prefix: str, suffix: re.Pattern[str]) -> list[str]:
    folder, stem = os.path.split(prefix)
    names = (name for name in names_in(folder) if name.startswith(stem))
    return [os.path.join(folder, name) for name in names if suffix.match(name, len(stem))]


def data_files(prefix: str) -> list[str]:
    return [path for path in _siblings(prefix, _V2_FILE) if not path.endswith((".index", ".meta"))]


def v1_files(prefix: str) -> list[str]:
    """Every file that a V1 checkpoint should have, whether or not each is there."""
    if os.path.lexists(prefix):
        return [prefix] if is_table(prefix) else []
    shard = next(filter(is_table, _siblings(prefix, _V1_SHARD)), None)
    count = int(shard[-5:]) if shard else 0
    return [f"{prefix}-{number:05}-of-{count:05}" for number in range(count)]


def _is_prefix(path: str) -> bool:
    if os.path.lexists(path):
        return is_table(path)
    return has_index(path) or bool(v1_files(path) or data_files(path))


def without_shard(name: str) -> str:
    return _V1_SHARD.sub("", name)


def prefixes_in(folder: str) -> list[str]:
    """List a folder's checkpoints: the one that its state file names, or else all of them."""
    if latest := state.latest(folder):
        # The state file may still name the place that the folder was copied from.
        local = os.path.join(folder, without_shard(os.path.basename(latest)))
        if _is_prefix(local):
            return [local]
    found = set()
    for name in names_in(folder):
        path = os.path.join(folder, name)
        if name.endswith(".index") and (is_table(path) or commit.is_placeholder(path)):
            found.add(path.removesuffix(".index"))
        elif (_V1_SHARD.search(name) or ".ckpt" in name) and is_table(path):
            found.add(without_shard(path))
    return sorted(found)


def prefix(path: str) -> str | None:
    folder, name = os.path.split(path)
    if os.path.islink(path) and not _V2_FILE.search(name):
        return None  # the link is followed first
    if name == state.NAME and state.latest(folder):
        path = folder
    if os.path.isdir(path):
        found = [] if signatures.hf_entries(path) else prefixes_in(path)
        return (saved_model(found[0]) or found[0]) if len(found) == 1 else None
    if _V2_FILE.search(name) and _is_prefix(stem := _V2_FILE.sub("", path)):
        return stem
    if _V1_SHARD.search(name) and (is_table(path) or "?" in name):
        return without_shard(path) if not os.path.lexists(without_shard(path)) else None
    return None


def is_remote_index(path: str) -> bool:
    """Whether it is the URL of an index, which names a checkpoint where files cannot be listed."""
    return urls.is_url(path) and path.endswith(".index")


def claims(candidate: Candidate) -> bool:
    if is_remote_index(candidate.path):
        return candidate.is_file
    if candidate.is_folder:
        return bool(prefixes_in(candidate.path))
    if candidate.is_file:
        return (
            is_table(candidate.path) and candidate.file.is_current
        )  # not one about to be replaced
    return has_own_index(candidate) or _is_prefix(candidate.path)


def has_own_index(prefix: Candidate) -> bool:
    return not urls.is_url(prefix.path) and prefix.beside(prefix.path + ".index").is_file


def claims_saved_model(candidate: Candidate) -> bool:
    if not candidate.is_folder or urls.is_url(candidate.path):
        return False
    return any(candidate.beside(os.path.join(candidate.path, name)).is_file for name in GRAPHS)


def is_saved_model(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in GRAPHS)


def saved_model(path: str) -> str | None:
    """Find the SavedModel folder that a path is, or is a part of, such as its variables."""
    folder, name = os.path.split(path)
    if _V2_FILE.sub("", name) == "variables" and os.path.basename(folder) == "variables":
        folder = os.path.dirname(folder)
    elif name not in ("variables", "saved_model.pb", "saved_model.pbtxt", "fingerprint.pb"):
        return path if is_saved_model(path) and not os.path.islink(path) else None
    return folder if is_saved_model(folder) else None
