"""What a format's `plan` is given, and what it returns. Planning writes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.checkpoint import Checkpoint
from graftd_daemon.storage.output import Output
from graftd_protocol import paths
from graftd_protocol.paths import Path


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
