"""The bytes that a journal refers to: in the checkpoint's own file, or copied beside it."""

import contextlib
import errno
import os
import shutil
from typing import Any

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.edits.change import tensor_at
from graftd_daemon.core.tensor.data import Data, walk
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.sessions.journal.loans import Copies, Loan
from graftd_daemon.storage import system
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import Extent, SourceFile
from graftd_protocol.paths import Path
from graftd_protocol.units import format_size

_NEAR_BYTES = 1 << 20


def twins(written: Node, read_back: Node) -> dict[Data, Data]:
    """Map each storage that a save copied whole to the same bytes in the new file."""
    found = {}
    tensors = [] if conventions.of(written).moves_on_save() else tree.tensors(written, hidden=True)
    for path, old in tensors:
        node = tree.find(read_back, path)
        new = node and node.value
        # Names made up for keys that are not strings may have passed to another key.
        named = not any("~" in name or "<" in name for name in path)
        if named and isinstance(old, Tensor) and isinstance(new, Tensor):
            alike = (old.dtype, old.shape) == (new.dtype, new.shape)
            if alike and contents(old) is old.storage.data and contents(new) is new.storage.data:
                found[old.storage.data] = new.storage.data
    return found


class Spool:
    """Says where a journal's data is kept, and copies what has no lasting place.

    `saves` are the trees before and after each save, which lead old data to the current file.
    """

    def __init__(
        self, folder: str, saved_root: Node, saves: list[tuple[Node, Node]], copies: Copies
    ) -> None:
        self._copies = copies
        self.loans: list[Loan] = []  # those that the frame being written refers to
        self._folder = folder
        self._saved_root = saved_root
        self._saves = saves
        self._places: dict[Data, list[Any]] | None = None
        self._pending: dict[Data, list[Any]] = {}
        self.overflow: str | None = None  # a folder for the frame's copies, if they are large
        self._outputs: dict[str, tuple[str, Output]] = {}
        self._named: list[str] = []
        self._copied = 0
        self._reproducible: dict[Data, bool] = {}
        self._files: dict[str, SourceFile] = {}

    @property
    def _known(self) -> dict[Data, list[Any]]:
        if self._places is None:
            self._places = places = dict[Data, list[Any]]()
            for path, tensor in tree.tensors(self._saved_root, hidden=True):
                for number, part in enumerate(tensor.parts):
                    places.setdefault(part.storage.data, ["saved", path, number])
            for written, read_back in reversed(self._saves):
                moved = twins(written, read_back).items()
                places |= {old: places[new] for old, new in moved if new in places}
        return self._places

    def _is_reproducible(self, top: Data) -> bool:
        """Whether the journal can hold how some data is computed, and need not copy its bytes."""

        def is_settled(data: Data) -> bool:
            return data in self._reproducible or data in self._known or data in self._pending

        for data in walk(top, is_opaque=is_settled):
            if not is_settled(data):
                inside = (self._reproducible.get(source, True) for source in data.inputs())
                self._reproducible[data] = not isinstance(data, Extent) and all(inside)
        return self._reproducible[top]

    def locate(self, value: object) -> list[Any] | None:
        if isinstance(value, Loan):
            self.loans.append(value)
            return ["loan", value.name, value.file, value.versions, tuple(value.places)]
        if not isinstance(value, Data):
            return None
        place = self._known.get(value) or self._pending.get(value)
        if place is not None or self._is_reproducible(value):
            return place
        self._copied += value.nbytes
        folder = self.overflow if self.overflow and self._copied > _NEAR_BYTES else self._folder
        if value.nbytes > shutil.disk_usage(folder).free:
            reason = f"it needs {format_size(value.nbytes)} more"
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, as {reason}")
        if folder not in self._outputs:
            self._outputs[folder] = f"spool-{os.urandom(8).hex()}", Output(folder, 0o600)
            progress.current().begin("copying values to the journal")
        name, output = self._outputs[folder]
        self._pending[value] = ["spool", name, output.position, value.nbytes]
        progress.current().total += value.nbytes
        output.copy(value, "an unsaved value")
        return self._pending[value]

    def finish(self) -> None:
        """Make durable what `locate` has copied, ahead of the frame that refers to it."""
        for folder, (name, output) in self._outputs.items():
            output.finish()
            path = os.path.join(self._folder, name)
            self._named.append(path)
            if folder != self._folder:
                link, path = path, os.path.join(folder, f".graftd-undo-{name}")
                self._named.append(path)
                os.symlink(path, link)
                system.sync_folder(self._folder)
            output.replace(path)

    def keep(self) -> None:
        """Let later frames refer to these copies, now that their frame is in the journal."""
        if self._pending:
            self._known.update(self._pending)
        self._named = []

    def reset(self) -> None:
        """Get ready for the next frame, and remove the copies of one that was not written."""
        for _, output in self._outputs.values():
            output.close()
        for path in reversed(self._named):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._outputs, self._pending, self.loans, self._named, self._copied = {}, {}, [], [], 0
        self._reproducible = {}

    def fetch(self, location: list[Any]) -> object:
        if location[0] == "loan":
            return self._copies.recovered(*location[1:])
        if location[0] == "saved":
            path: Path = location[1]
            return tensor_at(self._saved_root, path).parts[location[2]].storage.data
        _, name, start, nbytes = location
        if name not in self._files:
            self._files[name] = SourceFile(os.path.join(self._folder, name)).pinned()
        data = self._files[name].extent(start, nbytes)
        self._known[data] = location
        return data
