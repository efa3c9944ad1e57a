"""The files that lie in a checkpoint's folder beside its weights: which are copied, which not."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator

from graftd_daemon.formats.api import Candidate, PlannedFile
from graftd_daemon.storage import places
from graftd_daemon.storage.output import Portable, is_debris
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls

MODULES = "modules.json"
_NOT_THE_MODEL = (".git", ".cache")


def copied(path: str, file: SourceFile | None = None) -> PlannedFile:
    """Plan a copy of a file. With a hard link, a later overwrite of one would change both."""
    return PlannedFile(
        file.size if file else os.path.getsize(path),
        Portable(lambda output: output.copy((file or SourceFile(path)).extent(), path)),
        like=None if urls.is_url(path) else path,
    )


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        found = [entry for entry in os.scandir(folder) if not is_debris(entry.name)]
    except OSError:
        return []
    return sorted(found, key=lambda entry: entry.name)


def _files(folder: str, destination: str) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.name in _NOT_THE_MODEL or entry.path == destination:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files(entry.path, destination)
        elif os.path.isfile(entry.path):
            yield entry.path


def names_in(folder: str) -> Iterator[str]:
    """The relative names of a folder's files at any depth, without `.git` and the like."""
    if urls.is_bucket(folder):
        names, hidden = places.in_bucket(folder, is_deep=True), _NOT_THE_MODEL
        return (n for n in names if not any(is_debris(p) or p in hidden for p in n.split("/")))
    return (os.path.relpath(path, folder) for path in _files(folder, ""))


def module_folders(folder: Candidate) -> list[str]:
    """The subfolders of a sentence-transformers model's further parts, such as its pooling."""
    listing = folder.beside(os.path.join(folder.path, MODULES))
    if not listing.is_file:
        return []
    try:
        names = [module["path"] for module in json.loads(listing.file.extent().read(0, 1 << 20))]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return [name for name in names if isinstance(name, str) and re.fullmatch(r"\w+", name)]


def copies(
    folder: str, destination: str, held: Collection[SourceFile], is_weights: Callable[[str], object]
) -> dict[str, PlannedFile]:
    """Plan a copy of all but the weights, by relative name. A `held` file is copied as opened."""
    opened = {file.path: file for file in held}
    if urls.is_bucket(folder):
        paths = {name: f"{folder}/{name}" for name in names_in(folder) if not is_weights(name)}
        inside = f"{destination}/" if destination.startswith(f"{folder}/") else ()
        return {
            name: copied(path, opened.get(path) or places.open_file(path))
            for name, path in paths.items()
            if not (path.startswith(inside) or name.endswith("/"))
        }
    names = {os.path.relpath(path, folder): path for path in _files(folder, destination)}
    return {
        name: copied(path, opened.get(path)) for name, path in names.items() if not is_weights(name)
    }


def _others_in_bucket(folder: str, known: Collection[str]) -> list[str]:
    found = []
    for name in sorted(places.in_bucket(folder)):
        path = f"{folder}/{name}"
        if name.endswith("/") and any(each.startswith(path) for each in known):
            found += _others_in_bucket(path[:-1], known)
        elif path.rstrip("/") not in known and not is_debris(name.rstrip("/")):
            found.append(path)
    return found


def others(folder: str, known: Collection[str]) -> list[str]:
    """The paths in a folder that are not `known`. A whole subfolder ends in a slash.

    Empty subfolders are left out, since nothing is lost with them.
    """
    if urls.is_bucket(folder):
        return _others_in_bucket(folder, known)
    found = []
    for entry in _entries(folder):
        if entry.path in known:
            continue
        if not os.path.isdir(entry.path):
            found.append(entry.path)
        elif any(path.startswith(entry.path + "/") for path in known):
            found += others(entry.path, known)
        elif _entries(entry.path) or not os.access(entry.path, os.R_OK):
            found.append(entry.path + "/")
    return found
