"""A diffusers pipeline: `model_index.json` lists components, and each is a model folder."""

import os
import re
from dataclasses import replace
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, from_python, nested
from graftd_daemon.core.tree.node import ANNOTATION, Node, find
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats import side_files, side_weights, signatures
from graftd_daemon.formats.api import (
    Candidate,
    Checkpoint,
    Codec,
    FileChange,
    FolderPlan,
    Format,
    Job,
    PlannedFile,
    inside,
)
from graftd_daemon.formats.containers import members
from graftd_daemon.formats.containers.rows import MODEL_INDEX, PIPELINE, is_one_model
from graftd_daemon.formats.hf import companions, file_diff, reader, settings_files
from graftd_daemon.formats.hf.reader import CONFIG_FILE, read_json
from graftd_daemon.formats.remote import RemoteCandidate
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf.components import INDEX
from graftd_daemon.storage import places
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import Error, FormatError, NotFoundError, UnreadFormatError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

# The files that are hidden entries of the tree. Loaders start from the last.
_SETTINGS = {"__scheduler_config__": "scheduler/scheduler_config.json", INDEX: MODEL_INDEX}
_OTHER_WEIGHTS = (".onnx", ".msgpack", ".gguf", ".xml", ".h5", ".pt", ".pth", ".ckpt", ".flashpack")


def _folder_of(source: Checkpoint) -> Candidate:
    assert isinstance(source.details, Candidate)
    return source.details


def _settings(file: SourceFile) -> dict[str, Any]:
    if not isinstance(found := read_json(file), dict):
        raise FormatError(f"{file.name} is not a JSON object")
    return found


def _components(index: dict[str, Any]) -> list[str]:
    """The names that have a library and a class. One that is switched off has two nulls."""
    return [
        name
        for name, value in index.items()
        if isinstance(value, list) and [type(item) for item in value] == [str, str]
        if not name.startswith("_")
    ]


def _read_component(folder: Candidate) -> Checkpoint | None:
    """Read the weights that a loader takes by default, or else a variant of them such as fp16."""
    name = os.path.basename(folder.path)
    plain = [entry for entry in signatures.HF_ENTRY_FILES if entry in folder.names]
    variants = list(filter(signatures.VARIANT_ENTRY.fullmatch, folder.names))
    variants.sort(key=lambda file: ".bin" in file)
    if not (entries := plain[:1] + variants):
        if signatures.hf(folder):
            return reader.read(folder)
        if any(file.endswith(_OTHER_WEIGHTS) for file in folder.names):
            progress.notice(f"the weights of {name} are not shown; open their file on its own")
        elif CONFIG_FILE in folder.names and not re.search("tokenizer|processor|extractor", name):
            raise NotFoundError(f"{name} has a config, and its file of weights is missing")
        return None
    if entries[1:]:
        progress.notice(f"/{name} is {entries[0]}; {listed(entries[1:])} opens on its own")
    member = reader.read(folder.beside(os.path.join(folder.path, entries[0])))
    return member._replace(path=folder.path)


def read(candidate: Candidate) -> Checkpoint:
    folder = candidate if candidate.is_folder else candidate.beside(os.path.dirname(candidate.path))
    if folder.path.startswith("http"):
        raise UnreadFormatError(
            "cannot read a pipeline from a web server, which does not list its files; "
            "open one of its components"
        )
    sources, entries, problems, found = [], [], [], dict[Path, Checkpoint]()
    for entry, name in reversed(_SETTINGS.items()):
        file = folder.beside(os.path.join(folder.path, name))
        if entry == INDEX or file.is_optional_file:
            sources.append(file.file)
            entries.append(nested(entry, from_python(_settings(file.file), None), ANNOTATION))
    for name in _components(_settings(sources[0])):
        if "/" in name or name == ".":
            raise FormatError(f"{MODEL_INDEX} names the component {name!r}, which is a path")
        home = folder.beside(inside(folder.path, name))
        try:
            if not home.is_folder:
                raise NotFoundError(f"{MODEL_INDEX} lists {name}, whose folder is missing")
            member = _read_component(home)
        except NotFoundError as error:
            problems.append(str(error))
            continue
        except FormatError as error:
            raise type(error)(f"{name}: {error}") from None
        if member:
            found[name,] = member
            sources += member.sources
            entries.append(nested(name, member.root))
            problems += [f"{name}: {problem}" for problem in member.problems]
    if not found and problems:
        raise FormatError("; ".join(problems))
    if not found:
        raise UnreadFormatError("cannot read it: no component has safetensors or torch weights")
    root = build(new_dict(None), entries)
    return Checkpoint(
        root, PIPELINE.name, candidate.path, tuple(sources), folder, tuple(problems), members=found
    )


def _files(source: Checkpoint) -> dict[str, SourceFile]:
    """Every file of the pipeline, by relative name. Those that are open are as they were opened."""
    folder, files = _folder_of(source), dict[str, SourceFile]()
    if isinstance(folder, RemoteCandidate):
        for name in ("", *_components(_settings(source.sources[0]))):
            part = folder.beside(os.path.join(folder.path, name).rstrip("/"))
            with progress.Task().running():  # it would warn of the subfolders, which come next
                others = part.other_files(lambda _: True) if part.is_folder else {}
            files |= {os.path.join(name, inner): file for inner, file in others.items()}
    else:
        names = list(side_files.names_in(folder.path))
        for name in _components(_settings(source.sources[0])):
            if os.path.islink(home := os.path.join(folder.path, name)):  # shared among pipelines
                names += [os.path.join(name, inner) for inner in side_files.names_in(home)]
        files = {name: SourceFile(os.path.join(folder.path, name)) for name in names}
    return files | {source.file_name(file.path): file for file in source.sources}


def _literal(root: Node, entry: str) -> Any:
    try:
        return keys.to_python(root.children[entry]) if entry in root.children else None
    except keys.NotLiteralError as error:
        raise Error(f"/{entry} holds something that JSON cannot: {error}") from None


def _check_index(index: dict[str, Any], held: set[str]) -> None:
    """Hold an edited index against the components that the tree has."""
    names = _components(index)
    if paths := [name for name in names if "/" in name or name in ("", ".", "..")]:
        raise UsageError(f"/{INDEX} names the component {paths[0]!r}, which is a path")
    if unlisted := sorted(held.difference(names)):
        text = f"/{INDEX} has no library and class for {listed(unlisted)}"
        if held.isdisjoint(names):
            raise UsageError(f"{text}, so the pipeline would have no weights")
        progress.warn(f"{text}, so loaders and graftd will pass over those weights")


def _edited_settings(job: Job, removed: list[str]) -> dict[str, PlannedFile]:
    files = {}
    for entry, name in _SETTINGS.items():
        stored, value = _literal(job.source.root, entry), _literal(job.root, entry)
        if value is None and stored is not None:
            progress.warn(f"{name} is kept as it was: removing /{entry} does not delete the file")
            value = stored
        if value is not None and not isinstance(value, dict):
            raise Error(f"/{entry} must be a dict, since {name} is a JSON object")
        if value and entry == INDEX and removed:
            value = value | {component: [None, None] for component in removed}
            progress.warn(
                f"{name} now has no {listed(removed)}, so the pipeline runs only if it can do "
                "without, or is given one"
            )
        if repr(value) != repr(stored):
            if entry == INDEX:
                _check_index(value, {part for (part,) in job.source.members}.difference(removed))
            try:
                files[name] = settings_files.json_file(value)
            except TypeError as error:
                raise Error(f"/{entry} holds something that JSON cannot: {error}") from None
    return files


def _copies(job: Job, planned: set[str]) -> dict[str, PlannedFile]:
    """Plan copies of the files outside the `planned` components, less stale weights at the top."""
    source = job.source
    copies = {
        name: side_files.copied(file.path, file)
        for name, file in _files(source).items()
        if name.partition("/")[0] not in planned and not file.path.startswith(f"{job.destination}/")
    }
    others = {n: file for n, file in copies.items() if (n.partition("/")[0],) not in source.members}
    kept = side_weights.sifted(job, _folder_of(source).path, others)
    if is_one_model(top := [name for name in kept if "/" not in name]):
        for name in signatures.hf_entries_among(top):  # the folder would open as this file
            del kept[name]
    return {name: file for name, file in copies.items() if name in kept or name not in others}


def plan(job: Job) -> FolderPlan:
    jobs, source = members.jobs(job, PIPELINE), job.source
    origin = _folder_of(source).path
    folder = origin if job.is_in_place else job.destination
    if job.is_in_place and not places.is_folder(folder):
        raise NotFoundError(f"{folder} is gone; `save DEST/` writes the weights to another folder")
    removed = [name for (name,) in source.members.keys() - jobs.keys()]
    files, superseded, planned = dict[str, PlannedFile](), list[str](), set(removed)
    for (name,), inner in jobs.items():
        home = os.path.join(folder, name)
        is_replacing = not job.is_in_place and places.is_folder(home)
        if members.needs_writing(inner) or is_replacing or not inner.source.is_current:
            part = members.plan(job, replace(inner, destination=home))
            assert isinstance(part, FolderPlan)
            files |= {f"{name}/{file}": content for file, content in part.files.items()}
            superseded += [f"{name}/{file}" for file in part.superseded]
            planned.add(name)
            # transformers is asked about its own models, once they are saved.
            if members.is_reshaped(inner) and not find(inner.root, (CONFIG, "model_type")):
                progress.warn(
                    f"the keys or shapes of {name} changed, and are not checked against its config"
                )
    if job.is_in_place:
        for name in removed:
            weights = (source.file_name(file.path) for file in source.members[name,].sources)
            superseded += [file for file in weights if companions.is_weights(file.split("/")[-1])]
    else:
        files = _copies(job, planned) | files
    if places.is_folder(folder):
        inner_files = {n for n in side_files.names_in(folder) if (n.split("/")[0],) in jobs}
        side_weights.notice_stale(job, folder, {*files, *superseded, *inner_files})
    files |= _edited_settings(job, sorted(removed))
    # If files change together, the index is written too: its absence is what stops a mix.
    if MODEL_INDEX in files or len(files) + len(superseded) > 1:
        index = source.sources[0]
        files[MODEL_INDEX] = files.pop(MODEL_INDEX, side_files.copied(index.path, index))
    return FolderPlan(folder, files, superseded, like=None if urls.is_url(origin) else origin)


def _convert(job: Job, _: Format) -> Node:
    progress.warn("the tensors of all components go into one model, without their configs")
    return Node(job.root.value, {n: c for n, c in job.root.children.items() if n not in _SETTINGS})


def compare_files(before: Checkpoint, after: Checkpoint) -> list[FileChange]:
    """The differences among the files that the trees do not stand for, such as tokenizers."""
    old, new = (
        {name: file.extent() for name, file in _files(side).items() if file not in side.sources}
        for side in (before, after)
    )
    return file_diff.compare_named(old, new)


CODEC = Codec(read, plan, _convert, compare_files=compare_files)
