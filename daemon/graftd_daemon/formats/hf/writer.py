"""Plan a folder: which tensors go in which shard, and which files need writing at all."""

import dataclasses
import os
import re

from graftd_daemon.core import progress
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree.build import build, leaf, nested
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.formats import flat_table, safetensors, side_weights, signatures
from graftd_daemon.formats.api import FolderPlan, Job, PlannedFile
from graftd_daemon.formats.flat_table import Named
from graftd_daemon.formats.hf import companions, settings_files, training_files
from graftd_daemon.formats.hf.reader import Folder, Shard, folder_of
from graftd_daemon.formats.pickle.tensor_calls import can_dump
from graftd_daemon.formats.torch import legacy as torch_legacy
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.models.anatomy import CONFIG, HEADS, TRAINING_FILES
from graftd_daemon.models.hf import settings
from graftd_daemon.models.torch import module_metadata
from graftd_daemon.storage import places
from graftd_protocol import urls
from graftd_protocol.errors import ExistsError, NotFoundError, UsageError
from graftd_protocol.units import listed

_HEAD = re.compile(rf"(^|\.)({'|'.join(HEADS)})\.weight\Z")
_STEMS = {"model": "pytorch_model", "pytorch_model": "model"}
_INDEX = ".index.json"
# Loaders look for model.fp16.safetensors, and then for model.safetensors.index.fp16.json.
_VARIANT = re.compile(
    r"(?P<stem>(diffusion_)?(pytorch_)?model)(?P<first>\.\w+)?"
    r"(?P<extension>\.safetensors|\.bin)(\.index(?P<last>\.\w+)\.json)?"
)


def _without_tied_heads(table: list[Named]) -> list[Named]:
    heads: list[str] = []
    for group in flat_table.tie_groups(table):
        names = [entry.key for entry in group if _HEAD.search(entry.key)]
        if len(names) < len(group):
            heads += names
    if heads:
        progress.notice(f"the config ties {listed(heads)} to the embeddings, so one copy is stored")
    return [entry for entry in table if entry.key not in heads]


def _by_size(table: list[Named], limit: int) -> list[list[Named]]:
    groups: list[list[Named]] = [[]]
    homes: dict[object, list[Named]] = {}
    size = 0
    for entry in table:
        if entry.tensor.tie not in homes:
            if groups[-1] and size + entry.tensor.nbytes > limit:
                groups.append([])
                size = 0
            size += entry.tensor.nbytes
        homes.setdefault(entry.tensor.tie, groups[-1]).append(entry)
    return groups


def _as_before(table: list[Named], shards: list[Shard]) -> list[list[Named]]:
    """Group tensors by the shard that they came from. A new one joins its neighbour."""
    by_identity = {t.identity: n for n, shard in enumerate(shards) for t in shard.tensors.values()}
    by_key = {key: number for number, shard in enumerate(shards) for key in shard.tensors}
    groups: list[list[Named]] = [[] for _ in shards]
    number = 0
    for entry in table:
        number = by_identity.get(entry.tensor.identity, by_key.get(entry.key, number))
        groups[number].append(entry)
    return groups


def _file_names(job: Job, source: Folder | None, torch: bool, count: int) -> tuple[list[str], str]:
    """The names of the shards, and of the file that a loader starts from."""
    usual = "adapter_model" if settings.ADAPTER_CONFIG in job.root.children else "model"
    entry, variant = source.entry if source else f"{usual}.safetensors", ""
    if found := _VARIANT.fullmatch(entry):
        entry, variant = found["stem"] + found["extension"], found["first"] or found["last"] or ""
    stem, old = os.path.splitext(entry.removesuffix(_INDEX))
    extension = ".bin" if torch else ".safetensors"
    stem = stem if old == extension else _STEMS.get(stem, stem)
    if count == 1:
        return [stem + variant + extension], stem + variant + extension
    if stem == "adapter_model":
        raise UsageError("PEFT loads an adapter only from one file, so it cannot be sharded")
    names = [f"{stem}{variant}-{n + 1:05}-of-{count:05}{extension}" for n in range(count)]
    return names, f"{stem}{extension}.index{variant}.json"


def _torch_shard(job: Job, name: str, group: list[Named], old: Shard | None) -> PlannedFile:
    entries = [leaf(entry.key, entry.tensor) for entry in group]
    container, table = new_dict(), module_metadata.table_of(job.root)
    if table and isinstance(job.root.value, Container):
        container = Container("dict", fresh(), ".", job.root.value.type_name, job.root.value.recipe)
        entries.append(nested(module_metadata.NAME, table, table.slot))
    source = old.original if old and old.original else job.source
    shard_job = dataclasses.replace(
        job, root=build(container, entries), source=source, destination=name, origin=()
    )
    return (torch_legacy.plan if source.format == "torch-legacy" else torch_zip.plan)(shard_job)


def _shard_metadata(job: Job, source: Folder | None, old: Shard | None) -> dict[str, str]:
    """A shard's metadata, with the edits made to the first shard's, which the tree shows."""
    edited = safetensors.metadata_of(job.root)
    if edited is None or source is None or old is None:
        return {"format": "pt"} | (edited or {})
    shown = source.shards[0].metadata or {}
    kept = {
        key: text for key, text in (old.metadata or {}).items() if key in edited or key not in shown
    }
    return kept | {key: text for key, text in edited.items() if shown.get(key) != text}


def _same_module_metadata(root: Node, original: Node) -> bool:
    new, old = module_metadata.table_of(root), module_metadata.table_of(original)
    return new is old or bool(new and old and brief(new, 1 << 30) == brief(old, 1 << 30))


def _is_untouched(job: Job, group: list[Named], old: Shard, metadata: dict[str, str]) -> bool:
    if [(entry.key, entry.tensor) for entry in group] != list(old.tensors.items()):
        return False
    if old.original is None:
        return metadata == (old.metadata or {})
    return _same_module_metadata(job.root, job.source.root)


def _index(source: Folder | None, groups: dict[str, list[Named]], torch: bool) -> dict[str, object]:
    index: dict[str, object] = {"metadata": {}, **((source and source.shard_index) or {})}
    metadata = dict(stated) if isinstance(stated := index.get("metadata"), dict) else {}
    stored = [entry.tensor for group in groups.values() for entry in group]
    stored = list({tensor.tie: tensor for tensor in stored}.values()) if torch else stored
    metadata["total_size"] = sum(tensor.nbytes for tensor in stored)
    if source and isinstance(metadata.get("total_parameters"), int):
        before = sum(tensor.count for shard in source.shards for tensor in shard.tensors.values())
        after = sum(entry.tensor.count for group in groups.values() for entry in group)
        metadata["total_parameters"] += after - before
    weight_map = {entry.key: name for name, group in groups.items() for entry in group}
    if weight_map != index.get("weight_map"):
        index["weight_map"] = dict(sorted(weight_map.items()))
    return index | {"metadata": metadata}


def _strangers(folder: str, own_entry: str, names: list[str]) -> list[str]:
    """Of these names, the files of weights that are in the folder and are not the checkpoint's."""
    there = set(names).intersection(places.names(folder))
    others = there.difference(companions.weight_files(folder, own_entry))
    return sorted(name for name in others if not name.endswith(_INDEX))


def _superseded(folder: str, entry: str, kept: set[str], own_entry: str | None) -> list[str]:
    """The files to remove: the weights that were loaded before, and any that shadow the new."""
    entries = signatures.hf_entries(folder)
    usual = [name for name in entries if name in signatures.HF_ENTRY_FILES]
    old = (
        [own_entry]
        if own_entry
        else [n for n in usual[:1] if ("adapter" in n) == ("adapter" in entry)]
    )
    old += [name for name in entries if name.removesuffix(_INDEX) == entry.removesuffix(_INDEX)]
    index = entry + _INDEX
    shards = companions.weight_files(folder, index) if index in old else []
    if entry == own_entry and entry in entries and _strangers(folder, entry, shards):
        old.remove(index)  # loaders prefer the single file, so another program's shards can stay
    names = {name for first in old for name in companions.weight_files(folder, first)}
    if others := [name for name in usual if name not in names | kept]:
        progress.warn(f"{listed(others)} is still in the folder, and has not been updated")
    return sorted(names - kept, key=lambda name: (not name.endswith(_INDEX), name))


def _spare_strangers(folder: str, own_entry: str, replaced: list[str]) -> None:
    if names := _strangers(folder, own_entry, replaced):
        raise ExistsError.for_file(
            f"this save would replace other weights than those that were opened, {listed(names)} "
            f"in {folder}. `save DEST` keeps both"
        )


def plan(job: Job) -> FolderPlan:
    source = job.source.details if isinstance(job.source.details, Folder) else None
    own = source is not None and job.destination == job.source.path
    folder = source.path if source and own else job.destination
    if own and not places.is_folder(folder):
        raise NotFoundError(f"{folder} is gone; `save DEST/` writes the weights to another folder")
    was_torch = bool(source and source.shards and source.shards[0].original)
    if job.shard_format not in (None, "torch", "safetensors"):
        raise UsageError("the shards of a folder can be safetensors or torch")
    torch = job.shard_format == "torch" if job.shard_format else was_torch
    config = settings_files.to_save(job, CONFIG)
    table = flat_table.flatten(job, can_dump if torch else safetensors.holds, keeps_torch=torch)
    kept = (*settings.FILES, *TRAINING_FILES, "" if torch else safetensors.METADATA)
    flat_table.notice_dropped_annotations(job.root, kept)
    if not torch:
        table = (
            _without_tied_heads(table) if config and config.get("tie_word_embeddings") else table
        )
        flat_table.notice_copied_ties(table)

    olds: dict[str, Shard] = {}
    if source and source.shards and job.shard_bytes is None and not job.origin:
        parts = _as_before(table, source.shards)
        names, entry = _file_names(job, source, torch, len(parts))
        if torch == was_torch:
            olds, entry = {shard.name: shard for shard in source.shards}, source.entry
            names = list(olds)
    else:
        parts = _by_size(table, job.shard_bytes) if job.shard_bytes else [table]
        names, entry = _file_names(job, source, torch, len(parts))
    groups = {name: part for name, part in zip(names, parts, strict=True) if part} or {names[0]: []}

    origin = None if job.origin else folder_of(job.source)
    files = companions.plan_copies(job, origin) if origin and origin != folder else {}
    training, dropped = training_files.plan(job, source.training if source else {}, origin, folder)
    files = {name: file for name, file in files.items() if name not in dropped} | training
    files |= settings_files.plan(job)
    for name, group in groups.items():
        old = olds.get(name)
        metadata = {} if torch else _shard_metadata(job, source, old)
        if old and _is_untouched(job, group, old, metadata) and own and old.file.is_current:
            continue
        files[name] = (
            _torch_shard(job, name, group, old)
            if torch
            else safetensors.plan_table(group, metadata)
        )
    if entry.endswith(".json"):
        index = _index(source, groups, torch)
        # If shards change together, the index is written too: its absence is what stops a mix.
        if not (
            source
            and own
            and index == source.shard_index
            and len(files) <= 1
            and job.source.is_current
        ):
            files[entry] = settings_files.json_file(index)
    own_entry = source.entry if source and own else None
    superseded = _superseded(folder, entry, {*groups, entry}, own_entry)
    # A checkpoint that has itself changed is refused later, with advice that fits it better.
    if own_entry and not job.force and not job.exporting and job.source.is_current:
        _spare_strangers(folder, own_entry, [*groups, *superseded])
    # `_superseded` has spoken of the files that a loader starts from, and so of their shards.
    usual = (name for name in signatures.hf_entries(folder) if name in signatures.HF_ENTRY_FILES)
    named = (name for first in usual for name in companions.weight_files(folder, first))
    side_weights.notice_stale(job, folder, {*files, *groups, entry, *superseded, *named})
    like = origin if origin and not urls.is_url(origin) else None
    superseded += [name for name in dropped if places.existing([os.path.join(folder, name)])]
    return FolderPlan(folder, files, superseded, like=like)
