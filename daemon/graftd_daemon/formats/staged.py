"""A checkpoint as it will be once a save is committed, for reading it back beforehand."""

import os
from functools import cached_property
from typing import NamedTuple

from graftd_daemon.formats.api import Candidate
from graftd_daemon.storage import places
from graftd_daemon.storage.sources import SourceFile


class Overlay(NamedTuple):
    staged: dict[str, str]  # for each path that is written, where its file waits
    superseded: set[str]


class StagedCandidate(Candidate):
    def __init__(self, path: str, overlay: Overlay) -> None:
        super().__init__(path)
        self._overlay = overlay

    @cached_property
    def _staged_names(self) -> set[str]:
        prefix = os.path.join(self.path, "")
        below = (path for path in self._overlay.staged if path.startswith(prefix))
        return {path.removeprefix(prefix).partition("/")[0] for path in below}

    @cached_property
    def is_folder(self) -> bool:
        return not self.is_file and (os.path.isdir(self.path) or bool(self._staged_names))

    @cached_property
    def is_file(self) -> bool:
        if self.path in self._overlay.superseded:
            return False
        return self.path in self._overlay.staged or os.path.isfile(self.path)

    @property
    def exists(self) -> bool:
        return self.is_file or self.is_folder

    @cached_property
    def file(self) -> SourceFile:
        return SourceFile(self.path, staged_at=self._overlay.staged.get(self.path))

    @cached_property
    def names(self) -> list[str]:
        present = places.names(self.path)
        kept = {n for n in present if os.path.join(self.path, n) not in self._overlay.superseded}
        return sorted(kept | self._staged_names)

    def beside(self, path: str) -> "StagedCandidate":
        return StagedCandidate(path, self._overlay)
