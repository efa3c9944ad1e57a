"""What a format's `read` is given, and what it returns."""

import os
from functools import cached_property
from typing import NamedTuple

from graftd_daemon.core.tree import Node
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import FormatError


class Candidate:
    """Something on disk that may be a checkpoint."""

    def __init__(self, path: str, file: SourceFile | None = None) -> None:
        self.path = path
        self.is_folder = file is None and os.path.isdir(path)
        if file is not None:
            self.file = file

    @cached_property
    def file(self) -> SourceFile:
        return SourceFile(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, which decide the format. Empty for a folder or a bare prefix."""
        readable = "file" in self.__dict__ or os.path.isfile(self.path)
        return self.file.extent().read(0, 4096) if readable else b""


class Checkpoint(NamedTuple):
    root: Node
    format: str
    path: str
    sources: tuple[SourceFile, ...]  # every file that it was read from
    details: object = None  # what its format wants to remember for a save
    problems: tuple[str, ...] = ()  # oddities that did not stop it from opening
    imports: frozenset[str] = frozenset()  # the names that an unsafe load would import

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
