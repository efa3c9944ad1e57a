"""What a format's `read` is given, and what it returns."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from graftd_daemon.core.tree.node import Node
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import FormatError

if TYPE_CHECKING:
    from graftd_daemon.formats.planning import Job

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
