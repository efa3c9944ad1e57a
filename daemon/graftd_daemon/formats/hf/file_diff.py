"""Compare the files of two model folders that are not in their trees, such as tokenizers."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.formats import side_files
from graftd_daemon.formats.api import Checkpoint, FileChange
from graftd_daemon.formats.hf.reader import candidate_in, folder_of, remote_folder
from graftd_daemon.models.anatomy import TRAINING_NAMES
from graftd_daemon.models.hf import settings, tokens
from graftd_daemon.storage.sources import Extent, SourceFile
from graftd_protocol.units import format_size, listed

_CHUNK_BYTES = 1 << 20
_MOST_TEXT_BYTES = 128 << 20


def _names(source: Checkpoint) -> set[str]:
    if remote := remote_folder(source):
        with progress.Task().running():  # what it warns of is about a save
            return set(remote.other_files(lambda _: True))
    return set(side_files.names_in(folder_of(source) or source.path))


def _in_tree(source: Checkpoint) -> set[str]:
    """The files that the tree stands for. Settings that could not be read are not among them."""
    folder = folder_of(source) or source.path
    unread = {name for entry, name in settings.FILES.items() if entry not in source.root.children}
    unread |= TRAINING_NAMES  # `diff` leaves their entries out
    return {file.path.removeprefix(folder).lstrip("/") for file in source.sources} - unread


def _file(source: Checkpoint, name: str) -> SourceFile | None:
    candidate = candidate_in(source, name)
    return candidate.file if candidate and candidate.is_optional_file else None


def _same_bytes(old: Data, new: Data) -> bool:
    places = [(data.file.ref, data.start) for data in (old, new) if isinstance(data, Extent)]
    if places[1:] and places[0] == places[1]:
        return True
    if old.nbytes != new.nbytes:
        return False
    for start in range(0, old.nbytes, _CHUNK_BYTES):
        progress.current().advance()
        if old.read(start, _CHUNK_BYTES) != new.read(start, _CHUNK_BYTES):
            return False
    return True


def _token_changes(name: str, old: Any, new: Any) -> list[str]:
    try:
        return tokens.changes(tokens.ids_in(name, old), tokens.ids_in(name, new))
    except (LookupError, TypeError, ValueError):
        return []


def _fields(old: Any, new: Any, levels: int = 2) -> Iterator[str]:
    """The dotted names of the fields in which two JSON objects differ."""
    for key in old | new:
        before, after = old.get(key, ...), new.get(key, ...)
        if before == after:
            continue
        if levels > 1 and isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{key}.{inner}" for inner in _fields(before, after, levels - 1))
        else:
            yield key


def _json_summary(name: str, old: Any, new: Any) -> str | None:
    if old == new:
        return None
    parts = _token_changes(name, old, new) if name in tokens.FILES else []
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return "its contents differ"
    fields = list(_fields(old, new))
    if parts:
        told = ("added_tokens", "model.vocab") if name == "tokenizer.json" else old | new
        fields = [field for field in fields if field not in told]
    if fields:
        parts.append(f"differs in {listed(fields)}")
    return "; ".join(parts)


def _text_summary(name: str, old: list[str], new: list[str]) -> str:
    if old == new:
        return "only its line endings or its byte order mark differ"
    if name in tokens.FILES and (parts := _token_changes(name, old, new)):
        return "; ".join(parts)
    before, after = Counter(old), Counter(new)
    same = next(n for n, (a, b) in enumerate(zip_longest(old, new)) if a != b)
    counts = f"{(after - before).total():,} added, {(before - after).total():,} removed"
    return f"lines differ from line {same + 1:,}: {counts}"


def _summary(name: str, old: Data, new: Data) -> str | None:
    """How two files of unequal bytes differ. None if they are the same JSON."""
    if max(old.nbytes, new.nbytes) <= _MOST_TEXT_BYTES:
        contents = [file.read() for file in (old, new)]
        if name.endswith(".json"):
            try:
                return _json_summary(name, *map(json.loads, contents))
            except (ValueError, RecursionError):
                pass
        if not any(b"\0" in content for content in contents):
            try:
                return _text_summary(name, *(c.decode("utf-8-sig").splitlines() for c in contents))
            except UnicodeError:
                pass
    if old.nbytes == new.nbytes:
        return "its contents differ"
    return f"{format_size(old.nbytes)} -> {format_size(new.nbytes)}"


def compare_named(before: Mapping[str, Data], after: Mapping[str, Data]) -> list[FileChange]:
    """The differences, by content, between two sets of files."""
    found = []
    for name in sorted({*before, *after}):
        old, new = before.get(name), after.get(name)
        if old and new:
            if not _same_bytes(old, new) and (text := _summary(os.path.basename(name), old, new)):
                found.append(FileChange(name, "changed", text))
        elif only := old or new:
            found.append(FileChange(name, "removed" if old else "added", format_size(only.nbytes)))
    return found


def compare_files(before: Checkpoint, after: Checkpoint) -> list[FileChange]:
    """The differences among the files that are neither weights nor settings."""
    names = (_names(before) - _in_tree(before)) | (_names(after) - _in_tree(after))
    old, new = (
        {name: file.extent() for name in names if (file := _file(side, name))}
        for side in (before, after)
    )
    return compare_named(old, new)
