"""What zip and tar share: which of their files are checkpoints, and what a save changes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.limits import MAX_ARCHIVE_FILES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, stream
from graftd_daemon.core.tree.build import build, nested
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats import archive, repeats
from graftd_daemon.formats.api import Candidate, Checkpoint, FileChange, Format, Job, PlannedFile
from graftd_daemon.formats.containers import inner_files, members
from graftd_daemon.formats.containers.rows import is_member_name
from graftd_daemon.formats.hf import file_diff
from graftd_daemon.formats.open import detect
from graftd_daemon.storage.sources import Extent
from graftd_protocol.errors import FormatError, UnreadFormatError
from graftd_protocol.units import listed

# The others have rules for edits, which hold only at the root of a tree.
_MEMBER_FORMATS = ("torch", "torch-legacy", "safetensors", "npy", "npz", "flax", "pickle")
_OTHER_WEIGHTS = (".h5", ".keras", ".onnx", ".gguf", ".pb", ".distcp", ".tflite")
_SETTINGS = (".json", ".yaml", ".yml", "data")  # the last is stable-baselines3's


class Bundle(NamedTuple):
    whole: Data
    files: dict[str, Data]  # the regular files, by plain name


def plain_name(name: str) -> str:
    """A name without `./` and doubled slashes. One that leads out of the archive is refused."""
    if name.startswith(("/", "\\")) or name[1:3] in (":/", ":\\") or ".." in _parts(name):
        raise FormatError(f"it has a member named {name!r}, which leads out of the archive")
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _parts(name: str) -> list[str]:
    return name.replace("\\", "/").split("/")


def check_count(count: int) -> None:
    if count > MAX_ARCHIVE_FILES:
        raise UnreadFormatError(f"it has more than the limit of {MAX_ARCHIVE_FILES:,} files")


def _in_one_piece(path: str, files: dict[str, Data]) -> dict[str, Data | FormatError]:
    """Members' bytes where they can be read in any order, or else what is wrong with them.

    That is the archive itself, or one temporary file for all that are compressed.
    """
    found, starts = dict[str, Data | FormatError](), dict[str, int]()

    def expand() -> Iterator[memoryview]:
        position = 0
        for name, data in files.items():
            try:
                if isinstance(data, archive.Deflated):
                    start = position
                    for chunk in stream(data, name, ReadContext()):
                        position += len(chunk)
                        yield chunk
                    starts[name] = start
                elif isinstance(data, archive.Member):
                    found[name] = data.archive.part(data.start(), data.nbytes)
                else:
                    found[name] = data
            except FormatError as error:
                found[name] = error

    expanded = inner_files.expanded(path, expand())
    return found | {name: expanded.part(at, files[name].nbytes) for name, at in starts.items()}


def _read_member(outer: Candidate, name: str, data: Data, piece: Data | FormatError) -> Checkpoint:
    if isinstance(piece, FormatError):
        raise piece
    assert isinstance(piece, Extent)
    candidate = inner_files.InnerCandidate(f"{outer.path}/{name}", piece)
    if (known := detect(candidate)).name not in _MEMBER_FORMATS:
        raise UnreadFormatError(known.title)
    # Expanding has verified a compressed member, and a torch file has checksums of its own.
    is_unverified = isinstance(data, archive.Member) and known.name != "torch"
    checksummed = {name: data} if is_unverified else {}
    return known.codec.read(candidate)._replace(sources=(outer.file,), checksummed=checksummed)


def read(candidate: Candidate, kind: Format, listing: list[tuple[str, Data]]) -> Checkpoint:
    """Open the checkpoints among an archive's regular files. Of two with one name, the last."""
    files, found = dict(listing), {}
    folders = {name[:at] for name in files for at, letter in enumerate(name) if letter == "/"}
    if clashes := sorted(folders.intersection(files)):
        raise FormatError(f"it has {listed(clashes)} as both a file and a folder")
    repeated = repeats.among(name for name, _ in listing if is_member_name(name))
    problems = list(repeats.problems(repeated))
    unread = [name for name in files if name.endswith(_OTHER_WEIGHTS)]
    names = list(filter(is_member_name, files))
    progress.current().begin("opening members", sum(files[name].nbytes for name in names))
    pieces = _in_one_piece(candidate.path, {name: files[name] for name in names})
    for name in names:
        try:
            found[name] = member = _read_member(candidate, name, files[name], pieces[name])
            problems += [f"{name}: {problem}" for problem in member.problems]
        except UnreadFormatError:
            unread.append(name)
        except FormatError as error:
            problems.append(f"{name} is damaged, and is not shown: {error}")
    if not found and problems:
        raise FormatError("; ".join(problems))
    if not found:
        advice = f"; unpack it to open {listed(unread)}" if unread else ""
        raise UnreadFormatError(f"cannot read {kind.title} with no member that opens{advice}")
    if unread:
        progress.notice(f"these are kept as they are, and not shown: {listed(unread)}")
    root = build(new_dict("/"), [nested(name, member.root) for name, member in found.items()])
    homes = {tuple(name.split("/")): member for name, member in found.items()}
    if not all(tree.find(root, home) for home in homes):
        raise UnreadFormatError("its members are nested too deeply; unpack it first")
    details, sources = Bundle(candidate.file.extent(), files), (candidate.file,)
    whole = Checkpoint(root, kind.name, candidate.path, sources, details, tuple(problems))
    others = {name: data for name, data in files.items() if name not in found and data.checksum()}
    return whole._replace(members=homes, checksummed=others)


def of(source: Checkpoint) -> Bundle:
    assert isinstance(source.details, Bundle)
    return source.details


def convert(job: Job, _: Format) -> Node:
    progress.notice("each key starts with its member's name; `export MEMBER DEST` writes one alone")
    return job.root


def changes(job: Job, kind: Format) -> dict[str, PlannedFile | None]:
    """Plan the members that change, by plain name. None stands for one that was removed."""
    jobs, planned, reshaped = members.jobs(job, kind), dict[str, PlannedFile | None](), []
    for path, member in job.source.members.items():
        name, inner = "/".join(path), jobs.get(path)
        if inner is None:
            planned[name] = None
        elif members.needs_writing(inner):
            part = members.plan(job, replace(inner, destination=member.path))
            planned[name] = inner_files.single_file(part)
        if name in planned and (inner is None or members.is_reshaped(inner)):
            reshaped.append(name)
    settings = [name for name in of(job.source).files if name.endswith(_SETTINGS)]
    if reshaped and settings:
        progress.warn(
            f"the keys or shapes of {listed(reshaped)} changed, and {listed(settings)} did not, "
            "so they may no longer fit"
        )
    return planned


def space_needed(job: Job, planned: dict[str, PlannedFile | None]) -> int:
    """The new archive, and beside it each new member before it is packed."""
    bundle = of(job.source)
    kept = sum(data.nbytes for name, data in bundle.files.items() if name not in planned)
    return kept + 2 * sum(plan.nbytes for plan in planned.values() if plan)


def compare_files(before: Checkpoint, after: Checkpoint) -> list[FileChange]:
    """The differences among the files that are not checkpoints."""
    old, new = (
        {name: data for name, data in of(side).files.items() if not _is_shown(side, name)}
        for side in (before, after)
    )
    return file_diff.compare_named(old, new)


def _is_shown(source: Checkpoint, name: str) -> bool:
    return tuple(name.split("/")) in source.members
