"""Make a folder's index of shards anew, from the shards that are there."""

import os
import re
from contextlib import suppress
from typing import Any

from graftd_daemon.core import tree
from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import FolderPlan, NewIndex
from graftd_daemon.formats.hf import reader
from graftd_daemon.formats.hf.settings_files import json_file
from graftd_daemon.formats.refusals import HUB_CACHE
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import DiskError, FormatError, NotFoundError
from graftd_protocol.units import listed

_INDEX = ".index.json"
_SHARD = re.compile(
    r"(?P<stem>[^.].*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>\.safetensors|\.bin)"
)


def _index_of(shard: re.Match[str]) -> str:
    return shard["stem"].removesuffix(shard["suffix"]) + shard["suffix"] + _INDEX


def _set_of(shard: re.Match[str]) -> str:
    return f"{shard['stem']}-*-of-{shard['count']}{shard['suffix']}"


def _require_one_whole_set(shards: list[re.Match[str]]) -> None:
    if len(sets := sorted({_set_of(shard) for shard in shards})) > 1:
        raise FormatError(f"it has shards of {len(sets)} sets, {listed(sets)}; keep only one there")
    first, numbers = shards[0], {int(shard["number"]) for shard in shards}
    count = int(first["count"])
    # Some writers count from 0, and of those some name the last number and some the total.
    wanted = range(count) if 0 in numbers else range(1, count + 1)
    if gaps := [f"{n:0{len(first['number'])}}" for n in wanted if n not in numbers]:
        raise FormatError(f"{sets[0]} has a gap: it lacks number {listed(gaps)}")
    if max(numbers) > count:
        raise FormatError(f"{sets[0]} has a shard numbered {max(numbers)}, which is past its count")


def _shard_names(present: list[str], entry: str | None, listing: list[str]) -> list[str]:
    """The one set of numbered shards, and the files of other names that the old index lists."""
    numbered = [shard for name in present if (shard := _SHARD.fullmatch(name))]
    if entry:
        numbered = [s for s in numbered if _index_of(s) == entry or s[0] in listing]
    if numbered:
        _require_one_whole_set(numbered)
    names = {shard[0] for shard in numbered}
    for name in listing:
        old = _SHARD.fullmatch(name)
        if old and numbered and _set_of(old) != _set_of(numbered[0]):
            continue
        if name not in present:
            raise FormatError(f"{name} is missing, and nothing there takes its place")
        names.add(name)
    if not names:
        raise FormatError("it has no shards named like model-00001-of-00002.safetensors")
    return sorted(names, key=tree.natural)


def _metadata(old: dict[str, Any], shards: list[reader.Shard], same_keys: bool) -> dict[str, Any]:
    metadata = dict(stated) if isinstance(stated := old.get("metadata"), dict) else {}
    tensors = {t.tie: t for shard in shards for t in shard.tensors.values()}.values()
    metadata["total_size"] = sum(tensor.nbytes for tensor in tensors)
    if "total_parameters" in metadata and not same_keys:
        metadata["total_parameters"] = sum(tensor.count for tensor in tensors)
    return metadata


def reindex(path: str) -> NewIndex:
    """Plan the index of a folder, or a named index. Raises if the shards leave any doubt."""
    folder, entry = (path, None) if os.path.isdir(path) else os.path.split(path)
    present = sorted(os.listdir(folder))
    if entry is None:
        entries = signatures.hf_entries_among(present)
        entry = next((n for n in entries if n in signatures.HF_ENTRY_FILES or _INDEX in n), None)
    if entry and not entry.endswith(_INDEX):
        raise FormatError(f"its weights are loaded from {entry}, which needs no index")
    old: dict[str, Any] = {}
    if entry:
        with suppress(FormatError):  # a damaged index is replaced like a stale one
            old = reader.read_index(SourceFile(os.path.join(folder, entry)))[0]
    before: dict[str, str] = old.get("weight_map", {})
    names = _shard_names(present, entry, sorted(set(before.values())))
    if entry is None:
        first = _SHARD.fullmatch(names[0])
        assert first
        entry = _index_of(first)
    shards = [reader.read_shard(folder, name) for name in names]
    after = dict(sorted(reader.homes_of(shards).items()))
    if mixed := reader.differing_steps(shards):
        raise FormatError(mixed[0])
    metadata = _metadata(old, shards, before.keys() == after.keys())
    index = {"metadata": {}, **old} | {"metadata": metadata, "weight_map": after}
    plan = FolderPlan(folder, {} if index == old else {entry: json_file(index)}, [])
    file, sources = os.path.join(folder, entry), tuple(shard.file for shard in shards)
    return NewIndex(file, plan, sources, before, after, bool(HUB_CACHE.search(file)))


def advice(path: str) -> str:
    """A sentence to add to the error of a folder that does not open, if `reindex` would mend it."""
    try:
        new = reindex(path)
    except (FormatError, DiskError, NotFoundError, OSError):
        return ""
    if new.before == new.after:
        return ""
    shards = listed([file.name for file in new.shards], 3)
    return f". `reindex` makes a new index from the shards that are there: {shards}"
