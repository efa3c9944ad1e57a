"""A model that `llama-gguf-split` spread over several files, read and written as one.

The first file has the metadata, and each has three keys that say which part it is.
"""

import os

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, leaf, nested
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Container, Scalar
from graftd_daemon.formats.api import Candidate, Checkpoint, FolderPlan, Job, PlannedFile
from graftd_daemon.formats.flat_table import Named
from graftd_daemon.formats.gguf import metadata, tensors
from graftd_daemon.formats.gguf_names import parts_of
from graftd_daemon.formats.signatures import gguf
from graftd_protocol.errors import FormatError, UsageError
from graftd_protocol.units import listed

_NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"
_KEYS = (_NUMBER, _COUNT, _TENSORS)


def _tensors(part: Checkpoint) -> dict[str, AnyTensor]:
    entries = ((keys.key_text(path, node), node.value) for path, node in tree.entries(part.root))
    return {key: value for key, value in entries if isinstance(value, AnyTensor)}


def _stated(part: Checkpoint, key: str) -> int | None:
    return metadata.integer(metadata.entries_of(part.root), key)


def notice_part(file: Checkpoint) -> None:
    if (count := _stated(file, _COUNT) or 1) > 1:
        progress.notice(
            f"this model is split over {count} files, and this one opens on its own; "
            "`graftd --whole FILE` opens them all"
        )


def _read_part(near: Candidate, path: str, number: int, count: int) -> Checkpoint:
    candidate, name = near.beside(path), os.path.basename(path)
    try:
        if not gguf(candidate):
            raise FormatError("it is not a GGUF file")
        part = tensors.read(candidate)
    except FormatError as error:
        raise type(error)(f"{name}: {error}") from None
    if (_stated(part, _NUMBER), _stated(part, _COUNT)) != (number, count):
        raise FormatError(f"the metadata of {name} does not say it is part {number + 1} of {count}")
    return part


def read(candidate: Candidate) -> Checkpoint:
    files = parts_of(candidate.path)
    if missing := [os.path.basename(file) for file in files if not candidate.beside(file).exists]:
        verb = "are" if missing[1:] else "is"
        raise FormatError(f"{listed(missing)} {verb} missing, of the model's {len(files)} files")
    parts = candidate.map(lambda f: _read_part(candidate, f, files.index(f), len(files)), files)
    homes: dict[str, str] = {}
    for part in parts:
        name = os.path.basename(part.path)
        if _stated(part, _TENSORS) != _stated(parts[0], _TENSORS):
            raise FormatError(f"{name} is of another model, whose count of tensors differs")
        for key in _tensors(part):
            if homes.setdefault(key, name) != name:
                raise FormatError(f"{key} is in both {homes[key]} and {name}")
    first = parts[0]
    if (total := _stated(first, _TENSORS)) != len(homes):
        raise FormatError(f"its metadata counts {total} tensors, and its files hold {len(homes)}")
    table = first.root.children[metadata.NAME]
    table = replace(table, children={n: c for n, c in table.children.items() if n not in _KEYS})
    assert isinstance(first.root.value, Container) and isinstance(first.details, tensors.Details)
    entries = [leaf(*item) for part in parts for item in _tensors(part).items()]
    root = build(first.root.value, [*entries, nested(metadata.NAME, table, ANNOTATION)])
    details = tensors.Details(first.details.types, frozenset(homes), tuple(parts))
    return Checkpoint(root, "gguf", candidate.path, tuple(p.sources[0] for p in parts), details)


def _as_before(table: list[Named], parts: tuple[Checkpoint, ...]) -> list[list[Named]]:
    """Group tensors by the file that had their name. A new one joins its neighbour."""
    homes = {key: number for number, part in enumerate(parts) for key in _tensors(part)}
    groups: list[list[Named]] = [[] for _ in parts]
    number = min(homes.values(), default=0)
    for entry in table:
        number = homes.get(entry.key, number)
        groups[number].append(entry)
    return groups


def plan(job: Job) -> FolderPlan:
    details, names = job.source.details, [os.path.basename(f) for f in parts_of(job.destination)]
    parts = details.parts if isinstance(details, tensors.Details) else ()
    if len(parts) != len(names):
        raise UsageError("graftd keeps a model's number of files; `llama-gguf-split` changes it")
    table, shared = tensors.contents(job)
    if stated := [key for key in _KEYS if key in shared]:
        raise UsageError(f"each file has its own {listed(stated)}, so remove it from the metadata")
    is_same = shared == metadata.entries_of(job.source.root)
    files: dict[str, PlannedFile] = {}
    for name, part, group in reversed([*zip(names, parts, _as_before(table, parts), strict=True)]):
        assert isinstance(part.details, tensors.Details)
        own, is_first = metadata.entries_of(part.root), part is parts[0]
        is_untouched = (
            [(entry.key, entry.tensor) for entry in group] == list(_tensors(part).items())
            and len(table) == _stated(part, _TENSORS)
            and (is_same or not is_first)
        )
        # If parts change together, the first is written too: its absence is what stops a mix.
        if not (is_untouched and job.is_in_place and part.is_current) or (
            is_first and len(files) > 1
        ):
            entries = shared | {key: own[key] for key in _KEYS} if is_first else own
            entries[_TENSORS] = Node(Scalar(len(table)))
            files[name] = tensors.plan_file(group, entries, part.details.types)
    return FolderPlan(os.path.dirname(job.destination), files, [], whole_folder=False)
