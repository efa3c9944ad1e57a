"""What a format is: its row in the registry, and what its `read` and `plan` take and return.

A format's module is imported at first need. It has `read(candidate) -> Checkpoint`, and if it can
be written, `plan(job) -> Plan`. Planning writes nothing.
"""

import importlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tree.node import Node
from graftd_daemon.encodings import ggml
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import paths, urls
from graftd_protocol.errors import FormatError, UsageError
from graftd_protocol.paths import Path

Outcome = TypeVar("Outcome")


class Candidate:
    """Something on disk that may be a checkpoint.

    A reader that reaches files only through these methods also works on a server.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    @cached_property
    def is_file(self) -> bool:
        return "file" in self.__dict__ or os.path.isfile(self.path)

    @property
    def is_optional_file(self) -> bool:
        """Like `is_file`, for one that can be done without if a server refuses it."""
        return self.is_file

    @property
    def exists(self) -> bool:
        return self.is_file or os.path.exists(self.path)

    @cached_property
    def file(self) -> SourceFile:
        return SourceFile(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, which decide the format. Empty for a folder or a bare prefix."""
        return self.file.extent().read(0, 4096) if self.is_file else b""

    @cached_property
    def names(self) -> list[str]:
        """What is in it, if it is a folder."""
        return sorted(os.listdir(self.path)) if self.is_folder else []

    def beside(self, path: str) -> "Candidate":
        """Another file of the same checkpoint."""
        return Candidate(path)

    def map(self, work: Callable[[str], Outcome], names: Iterable[str]) -> list[Outcome]:
        """Work on several of the checkpoint's files: at once, where that hides latency."""
        return [work(name) for name in names]


class Checkpoint(NamedTuple):
    root: Node
    format: str
    path: str
    sources: tuple[SourceFile, ...]  # every file that it was read from
    details: object = None  # what its format wants to remember for a save
    problems: tuple[str, ...] = ()  # oddities that did not stop it from opening
    imports: frozenset[str] = frozenset()  # the names that an unsafe load would import
    # The job's tree as another format should get it, if that is not as it is shown.
    portable: "Callable[[Job], Node] | None" = None

    def recheck(self) -> None:
        """Bring `is_current` up to date. For remote files it knows only what reads have shown."""
        if urls.is_url(self.path):
            from graftd_daemon.storage.remote import files

            files.recheck(self.sources)

    @property
    def is_current(self) -> bool:
        return all(source.is_current for source in self.sources)

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)


def inside(folder: str, name: object) -> str:
    """The path of a file that a checkpoint names, which must not lead out of its folder.

    A symbolic link that is there may point anywhere, as those of the Hugging Face cache do.
    """
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if not parts[0] or ".." in parts or "\0" in str(name):
        raise FormatError(f"it names the file {name!r}, which is not inside its folder")
    return os.path.join(folder, *(part for part in parts if part not in ("", ".")))


@dataclass
class Job:
    root: Node
    source: Checkpoint
    destination: str
    origin: Path = ()  # where `root` is in the session's tree
    exporting: bool = False
    shard_bytes: int | None = None
    shard_format: str | None = None
    dtype: str | None = None  # set if every floating-point tensor was converted to it
    loader: str | None = None  # set if it takes less than the format can hold
    context: ReadContext = field(default_factory=ReadContext)
    lost: list[str] = field(default_factory=list)

    def spell(self, path: Path) -> str:
        return paths.spell(self.origin + path)

    def lose(self, path: Path, what: str) -> None:
        """Note a value that the format cannot hold. The save stops, unless it is `--lossy`."""
        self.lost.append(f"{self.spell(path)} ({what})")


class PlannedFile(NamedTuple):
    nbytes: int  # as counted by `stream`, for the progress bar
    write: Callable[[Output], None]
    like: str | None = None  # the local file that this is a copy of, and so has its permissions


class FolderPlan(NamedTuple):
    """A checkpoint of several files. The last of `files` is the one that loaders start from."""

    folder: str
    files: dict[str, PlannedFile]
    superseded: list[str]
    whole_folder: bool = True  # false if the checkpoint only lies in the folder, among other files
    amended: tuple[str, ...] = ()  # of `files`, those that keep what they said, so need no -f
    like: str | None = None  # the local folder that this is a copy of


Plan = PlannedFile | FolderPlan


class Format(NamedTuple):
    name: str
    title: str
    module: str
    claims: Callable[[Candidate], bool]
    extensions: tuple[str, ...] = ()  # the first format with an extension is its default
    # Maps any path that means a checkpoint of this format to the one that names its session.
    locate: Callable[[str], str | None] | None = None
    writes_folders: bool = False

    def load(self) -> object:
        return importlib.import_module(f"graftd_daemon.formats.{self.module}")

    def read(self, candidate: Candidate) -> Checkpoint:
        checkpoint: Checkpoint = vars(self.load())["read"](candidate)
        return checkpoint

    def plan(self, job: Job) -> Plan:
        planner: Callable[[Job], Plan] | None = vars(self.load()).get("plan")
        if planner is None:
            raise UsageError(f"graftd cannot write {self.title}; save as .safetensors or .pt")
        if job.source.portable and job.source.format != self.name:
            job.root = job.source.portable(job)
        root, lost = job.root, list(job.lost)
        plan = planner(job)
        # Looking for GGUF's blocks only now saves every other save a pass over the tree.
        if job.lost != lost and (decoded := ggml.decode_all(root)) is not root:
            job.root, job.lost[:] = decoded, lost
            return planner(job)
        return plan
