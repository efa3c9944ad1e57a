"""Read a folder's shards into one tree."""

import json
import os
from typing import Any, NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, from_python, leaf, nested
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.formats import safetensors, signatures
from graftd_daemon.formats.api import Candidate, Checkpoint, inside
from graftd_daemon.formats.hf import training_files
from graftd_daemon.formats.remote import RemoteCandidate
from graftd_daemon.formats.torch import legacy as torch_legacy
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import settings
from graftd_daemon.models.torch import module_metadata
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import FormatError, UnreadFormatError
from graftd_protocol.units import counted, listed

CONFIG_FILE = settings.FILES[CONFIG]


class Shard(NamedTuple):
    name: str
    file: SourceFile
    tensors: dict[str, AnyTensor]
    metadata: dict[str, str] | None  # of a safetensors file
    original: Checkpoint | None  # of a torch file
    problems: tuple[str, ...] = ()


class Folder(NamedTuple):
    path: str
    entry: str  # the index, or the only file of weights
    shard_index: dict[str, Any] | None
    shards: list[Shard]
    remote: RemoteCandidate | None = None  # the folder, if it is on a server
    training: dict[str, training_files.Part] = {}  # noqa: RUF012


def folder_of(source: Checkpoint) -> str | None:
    """The model folder that a checkpoint is, or that it is the only weights file of."""
    if isinstance(source.details, Folder):
        return source.details.path
    folder, name = os.path.split(source.path)
    configs = (settings.FILES[entry] for entry in (CONFIG, settings.ADAPTER_CONFIG))
    is_model = name in signatures.HF_ENTRY_FILES and any(
        os.path.isfile(os.path.join(folder, config)) for config in configs
    )
    return folder if is_model else None


def remote_folder(source: Checkpoint) -> RemoteCandidate | None:
    return source.details.remote if isinstance(source.details, Folder) else None


def candidate_in(source: Checkpoint, name: str) -> Candidate | None:
    """A file of the checkpoint's model folder, on disk or on its server. It may not exist."""
    near, folder = remote_folder(source) or Candidate(source.path), folder_of(source)
    return near.beside(os.path.join(folder, name)) if folder else None


def read_json(file: SourceFile) -> Any:
    if file.size > MAX_HEADER_BYTES:
        raise FormatError(f"{file.name} is over the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        return json.loads(file.extent().read())  # which also takes a byte order mark, and UTF-16
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.name} is not valid JSON: {error}") from None


def read_index(file: SourceFile) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The index, and the keys that it puts in each shard."""
    index = read_json(file)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(
        type(name) is str for name in weight_map.values()
    ):
        raise FormatError(f"{file.name} has no weight_map of tensor names to files")
    listing: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        listing.setdefault(name, []).append(key)
    return index, dict(sorted(listing.items(), key=lambda item: tree.natural(item[0])))


def read_shard(folder: str, name: str, near: Candidate | None = None) -> Shard:
    candidate = (near or Candidate(folder)).beside(inside(folder, name))
    try:
        if signatures.safetensors(candidate):
            tensors, metadata, problems = safetensors.read_tensors(candidate.file)
            return Shard(name, candidate.file, tensors, metadata, None, problems)
        if signatures.zip_archive(candidate):
            original = torch_zip.read(candidate)
        elif signatures.torch_legacy(candidate):
            original = torch_legacy.read(candidate)
        else:
            raise FormatError(signatures.explain(candidate))
        tensors = {}
        for relative, node in tree.entries(original.root):
            if isinstance(node.value, Tensor | Encoded):
                tensors[keys.key_text(relative, node)] = node.value
            elif not node.slot.hidden:
                raise FormatError(
                    f"{'.'.join(relative)} is not a tensor; open this file on its own"
                )
        if not original.root.is_directory:
            raise FormatError("it is not a state dict; open this file on its own")
        return Shard(name, candidate.file, tensors, None, original, original.problems)
    except FormatError as error:
        raise type(error)(f"{name}: {error}") from None


def homes_of(shards: list[Shard]) -> dict[str, str]:
    """The name of the shard that holds each key."""
    homes: dict[str, str] = {}
    for shard in shards:
        for key in shard.tensors:
            if homes.setdefault(key, shard.name) != shard.name:
                raise FormatError(f"{key} is in both {homes[key]} and {shard.name}")
    return homes


def differing_steps(shards: list[Shard]) -> list[str]:
    """Report shards whose metadata name different training steps."""
    for key in ("step", "global_step", "iteration", "epoch"):
        homes = {s.metadata[key]: s.name for s in shards if s.metadata and key in s.metadata}
        if len(homes) > 1:
            steps = listed([f"{name} has {key} {value}" for value, name in homes.items()], 3)
            return [f"the shards may be of two versions: {steps}"]
    return []


def _read_shards(
    near: Candidate, folder: str, file: SourceFile
) -> tuple[dict[str, Any], list[Shard], list[str]]:
    """The index in `file`, the shards that it names, and their problems."""
    index, listing = read_index(file)
    present = near.map(lambda name: near.beside(inside(folder, name)).exists, listing)
    missing = [
        f"{name} is missing, with {counted(len(names), 'tensor')}: {listed(names, 20)}"
        for (name, names), exists in zip(listing.items(), present, strict=True)
        if not exists
    ]
    if missing:
        raise FormatError(
            f"{'; '.join(missing)}. Fetch it again, or open the other shards one by one"
        )
    shards = near.map(lambda name: read_shard(folder, name, near), listing)
    homes, problems = homes_of(shards), list[str]()
    for shard in shards:
        absent = [key for key in listing[shard.name] if key not in homes]
        if absent:
            raise FormatError(f"the index puts {listed(absent)} in {shard.name}, which lacks them")
        expected = set(listing[shard.name])
        if extra := [key for key in shard.tensors if key not in expected]:
            problems.append(
                f"{shard.name} holds {listed(extra)}, which the index does not put there"
            )
    if index["weight_map"] == homes:
        own = dict(zip(homes, homes, strict=True))  # keep the shards' strings, in the index's order
        index["weight_map"] = {own[key]: homes[key] for key in index["weight_map"]}
    return index, shards, problems + differing_steps(shards)


def _entry_file(candidate: Candidate) -> tuple[str, str]:
    if not candidate.is_folder:
        return os.path.split(candidate.path)
    first, *others = signatures.hf_entries_among(candidate.names)
    if others and first not in signatures.HF_ENTRY_FILES:
        raise UnreadFormatError(
            f"the folder holds several models; open one of {listed([first, *others])}"
        )
    return candidate.path, first


def read(candidate: Candidate) -> Checkpoint:
    folder, entry = _entry_file(candidate)
    sources, index, problems = [], None, list[str]()
    first = candidate.beside(os.path.join(folder, entry))
    if entry.endswith(".json"):
        sources.append(first.file)
        index, shards, problems = _read_shards(candidate, folder, first.file)
    else:
        if not first.exists:
            raise FormatError(f"{entry} is a link to a file that is missing")
        shards = [read_shard(folder, entry, candidate)]
    sources += [shard.file for shard in shards]
    problems += [f"{shard.name}: {problem}" for shard in shards for problem in shard.problems]
    entries: list[Entry] = [leaf(*item) for shard in shards for item in shard.tensors.items()]
    container = new_dict()
    original = shards[0].original if shards else None
    if original is None:
        entries.append(safetensors.metadata_entry(shards[0].metadata if shards else None))
    elif isinstance(original.root.value, Container):
        container = original.root.value
        if table := module_metadata.table_of(original.root):
            entries.append(nested(module_metadata.NAME, table, table.slot))
    for name, file in _settings_files(candidate, folder).items():
        sources.append(file)
        try:
            entries.append(nested(name, settings_node(file), ANNOTATION))
        except FormatError as error:
            problems.append(str(error))
    training = training_files.read(candidate, folder)
    for name, part in training.items():
        sources.append(part.file)
        problems += part.problems
        entries += [nested(name, part.node, ANNOTATION)] if part.node else []
    remote = candidate.beside(folder) if isinstance(candidate, RemoteCandidate) else None
    details = Folder(folder, entry, index, shards, remote, training)
    root = build(container, entries)
    return Checkpoint(root, "hf", candidate.path, tuple(sources), details, tuple(problems))


def _settings_files(near: Candidate, folder: str) -> dict[str, SourceFile]:
    """The settings files that the folder has, by the name of their hidden entry."""

    def find(name: str) -> SourceFile | None:
        candidate = near.beside(os.path.join(folder, name))
        return candidate.file if candidate.is_optional_file else None

    found = zip(settings.FILES, near.map(find, settings.FILES.values()), strict=True)
    return {entry: file for entry, file in found if file}


def settings_node(file: SourceFile) -> Node:
    config = read_json(file)
    if not isinstance(config, dict):
        raise FormatError(f"{file.name} is not a JSON object")
    try:
        return from_python(config, separator=None)
    except RecursionError:
        raise FormatError(f"{file.name} is nested too deeply") from None
