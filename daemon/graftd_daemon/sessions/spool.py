"""The bytes that a journal refers to: in the checkpoint's own file, or copied beside it."""

import os
from collections.abc import Mapping
from typing import Any

from graftd_daemon.core import task, tree
from graftd_daemon.core.changes import tensor_at
from graftd_daemon.core.contents import contents
from graftd_daemon.core.data import Data
from graftd_daemon.core.follow import conventions
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensors import Tensor
from graftd_daemon.core.tree import Node
from graftd_daemon.sessions.loans import Copies, Loan
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.paths import Path


def twins(written: Node, read_back: Node) -> dict[Data, Data]:
    """For the storages that a save copied whole, where the same bytes are in the new file."""
    found = {}
    for path, old in () if conventions.of(written).moves_on_save() else tree.tensors(written):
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
    """`saves` are the trees before and after each save, which lead old data to the current file."""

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
        self._output: tuple[str, Output] | None = None
        self._files: dict[str, SourceFile] = {}

    @property
    def _known(self) -> dict[Data, list[Any]]:
        if self._places is None:
            self._places = places = dict[Data, list[Any]]()
            for path, tensor in tree.tensors(self._saved_root):
                for number, part in enumerate(tensor.parts):
                    places.setdefault(part.storage.data, ["saved", path, number])
            for written, read_back in reversed(self._saves):
                moved = twins(written, read_back).items()
                places |= {old: places[new] for old, new in moved if new in places}
        return self._places

    def _is_reproducible(self, value: object) -> bool:
        if isinstance(value, Data) and (value in self._known or value in self._pending):
            return True
        if isinstance(value, Stored):
            return all(self._is_reproducible(getattr(value, f)) for f in value.__struct_fields__)
        if isinstance(value, tuple | Mapping):
            return all(
                map(self._is_reproducible, value.values() if isinstance(value, Mapping) else value)
            )
        return value is None or isinstance(value, int | float | complex | str | bytes | list | Loan)

    def locate(self, value: object) -> list[Any] | None:
        if isinstance(value, Loan):
            self.loans.append(value)
            return ["loan", value.name, value.file, value.versions, tuple(value.places)]
        if not isinstance(value, Data):
            return None
        place = self._known.get(value) or self._pending.get(value)
        if place is not None or self._is_reproducible(value):
            return place
        if self._output is None:
            self._output = f"spool-{os.urandom(8).hex()}", Output(self._folder, 0o600)
            task.current().begin("copying values to the journal")
        name, output = self._output
        self._pending[value] = ["spool", name, output.position, value.nbytes]
        task.current().total += value.nbytes
        output.copy(value, "an unsaved value")
        return self._pending[value]

    def finish(self) -> None:
        """Make durable what `locate` has copied, ahead of the frame that refers to it."""
        if self._output is not None:
            name, output = self._output
            output.finish()
            output.replace(os.path.join(self._folder, name))
            self._known.update(self._pending)

    def reset(self) -> None:
        if self._output is not None:
            self._output[1].close()
        self._output, self._pending, self.loans = None, {}, []

    def fetch(self, location: list[Any]) -> object:
        if location[0] == "loan":
            return self._copies.recovered(*location[1:])
        if location[0] == "saved":
            path: Path = location[1]
            return tensor_at(self._saved_root, path).parts[location[2]].storage.data
        _, name, start, nbytes = location
        if name not in self._files:
            self._files[name] = SourceFile(os.path.join(self._folder, name))
        data = self._files[name].extent(start, nbytes)
        self._known[data] = location
        return data
