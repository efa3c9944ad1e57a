"""A program's handle on a session."""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from graftd.api import results, values
from graftd.api.events import Change, Watch
from graftd.api.methods import Methods
from graftd.api.result import Result
from graftd.api.warning import PendingWarnings
from graftd.transport.attachment import Attachment
from graftd_protocol import paths
from graftd_protocol.errors import CancelledError, NotFoundError, UsageError
from graftd_protocol.table import Table

if TYPE_CHECKING:
    import torch

_table = cache(Table.load)
_OTHER = {"diff": "other", "fit": "reference"}  # parameters that also take a program's weights
_MOST_COMPLETIONS = 20_000


def _named(value: object) -> object:
    """A dtype or a device of torch or NumPy, as the name that commands take."""
    kind = type(value)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    return str(value) if kind.__module__ == "numpy.dtypes" else value


class Checkpoint(Methods):
    """Every command is a method, which returns the protocol's result as a dict.

    Notes about harm are also issued as `CheckpointWarning`. So is every note of an assignment or
    a `del`, which have no result to carry them.

    Leaving a `with` block detaches. The session stays, with its unsaved edits.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._fetched: set[str] = set()  # the latest run of fetches
        self._has_assigned = False
        self._ever_fetched: set[str] = set()
        self._editing = threading.RLock()  # a batch is one thread's, and others' edits wait
        self._watches = watches = weakref.WeakSet[Watch]()
        self._variables: Any = None
        self._warnings = PendingWarnings()

        def relay(method: str, event: dict[str, Any]) -> None:
            for watch in list(watches):
                watch.events.put((method, event))

        attachment.on_event = relay
        attachment.on_warning = self._warnings.add
        weakref.finalize(self, attachment.disconnect)
        self._open()

    def __repr__(self) -> str:
        return f"<graftd.Checkpoint {self.file}>"

    def _repr_html_(self) -> str:
        from html import escape

        return f"<code>{escape(self.file)}</code>{self._run('tree', {})._repr_html_()}"

    def _ipython_key_completions_(self) -> list[str]:
        """Every path, from the root and from the current directory. IPython picks by prefix."""
        found = self._attachment.ask("find", {"path": "/", "limit": _MOST_COMPLETIONS})["entries"]
        names = [entry["path"] for entry in found]
        here = paths.join(self._attachment.directory, "")
        return names + [name[len(here) :] for name in names if name.startswith(here)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.exit()

    @property
    def file(self) -> str:
        return self._attachment.file

    @property
    def session(self) -> str:
        return self._open()

    @property
    def revision(self) -> int:
        return self.ls("/", itself=True)["revision"]

    def _open(self) -> str:
        with self._warning():
            return self._attachment.open()

    @contextlib.contextmanager
    def _warning(self) -> Iterator[None]:
        """Issue the warnings of the block's calls when it ends."""
        try:
            yield
        finally:
            self._warnings.issue()

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Ctrl-C cancels the daemon's work, and then reaches the program as usual."""
        try:
            yield
        except CancelledError:
            raise KeyboardInterrupt from None
        connection = self._attachment.connection
        if connection and connection.was_interrupted:
            connection.was_interrupted = False
            raise KeyboardInterrupt

    def _call(self, name: str, params: dict[str, Any]) -> Any:
        with self._warning():
            return self._run(name, params)

    def _run(self, name: str, params: dict[str, Any]) -> Any:
        attachment = self._attachment
        given = {
            key: _named(value)
            for key, value in params.items()
            if value is not ... and (value is not None or key == "value")
        }
        command = _table().commands[name]
        if command.takes_run:  # a run of one checkpoint, as it is on disk
            from graftd.api.run import Run

            return Run(self.file)._call(name, given)
        if not isinstance(given.get(_OTHER.get(name, ""), ""), str):
            return self._run_on_weights(name, given)
        is_change = command.kind in ("edit", "control")
        with self._editing if is_change else contextlib.nullcontext(), self._interruptible():
            was_in_batch = attachment.in_batch
            result = attachment.run(command, given)
            if name == "save" and was_in_batch and not attachment.in_batch:
                attachment.begin(one_step=True)
        return Result.of(command, given, result)

    def _run_on_weights(self, name: str, params: dict[str, Any]) -> Any:
        from graftd.api.live_weights import as_file

        with as_file(params[_OTHER[name]], with_values=name == "diff") as file:
            result = self._run(name, params | {_OTHER[name]: file})
        if name == "diff":
            result["before"] = "the state dict"
        return result

    def py(self, code: str) -> None:
        """Run Python with the current directory's entries as variables."""
        from graftd.language import python_lines

        self._variables = self._variables or python_lines.Variables()
        with self._warning(), self._editing:
            python_lines.run(self._attachment, code, self._variables, lambda: None, capture=False)

    def browse(self, path: str = ".") -> None:
        """Open the full-screen browser on this session, in a terminal."""
        from graftd.language.interpreter import Interpreter

        attachment = self._attachment
        own = attachment.on_notice, attachment.progress
        try:
            Interpreter(attachment).browse(path)
        finally:
            attachment.on_notice, attachment.progress = own

    def exit(self) -> None:
        """Detach. A later call attaches again."""
        for watch in list(self._watches):
            watch.events.put(("graftd/didClose", {}))
        self._attachment.disconnect()

    @contextlib.contextmanager
    def batch(self) -> Iterator[Self]:
        """Make the block's edits one undo step: all of them, or none if it raises.

        Other clients see none of them until the end, and their own edits wait.
        """
        with self._warning(), self._editing:
            if self._attachment.in_batch:
                yield self
                return
            self._attachment.begin(one_step=True)
            try:
                yield self
            except BaseException:
                self._attachment.end(keep=False)
                raise
            self._attachment.end(keep=True)

    def watch(self, timeout: float | None = None) -> Iterator[Change]:
        """Iterate over every client's changes from now on, until `timeout` seconds have none."""
        watch = Watch(timeout)
        self._open()
        self._watches.add(watch)
        return watch

    def _absolute(self, path: str) -> str:
        return paths.join(self._attachment.directory, path)

    def _fetch(self, path: str, **options: Any) -> Any:
        if self._has_assigned:
            self._fetched, self._has_assigned = set(), False
        with self._warning(), self._interruptible():
            return values.fetch(
                self._attachment, self._absolute(path), fetched_paths=self._fetched, **options
            )

    def __getitem__(self, path: str) -> Any:
        """Fetch the caller's own copy of a tensor (on the CPU), a value, or a directory's dict."""
        return self._fetch(path)

    def __setitem__(self, path: str, value: object) -> None:
        """Set a node, or part of a tensor, such as `weight[2:4, 0]`.

        The value counts as computed from the latest fetches, and any of the node. If a trainer
        rewrites the file and those values differ there, that is a conflict.
        """
        path = self._absolute(path)
        self._ever_fetched |= self._fetched
        names = paths.parse(path)
        if path.endswith("]") and (pieces := paths.split(path, "["))[1:]:
            from graftd.api.tensors import as_elements

            entry, *_ = self.ls(pieces[0], itself=True)["entries"]
            if entry["kind"] != "tensor":
                raise UsageError(f"{entry['path']} is not a tensor, so it takes no index")
            names, value = paths.parse(entry["path"]), as_elements(value, entry["dtype"])
        holders = {paths.spell(names[:depth]) for depth in range(len(names) + 1)}
        # Of a directory that was fetched, only the assigned part counts: a loop assigns them all.
        sources = self._fetched - holders
        sources |= {paths.spell(names)} if holders & self._ever_fetched else set()
        with self._warning(), self._editing, self._interruptible():
            result = values.put(self._attachment, {path: value}, computed_from=sorted(sources))
            self._warnings.add(*result["notices"])
            self._fetched -= holders
            self._has_assigned = True

    def __delitem__(self, path: str) -> None:
        with self._warning():
            self._warnings.add(*self._run("rm", {"paths": [path]})["notices"])

    def __contains__(self, path: str) -> bool:
        try:
            self.ls(path, itself=True, limit=1)
        except NotFoundError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        """The paths of the entries in the current directory."""
        return iter(self.keys())

    def keys(self, path: str = ".", *, recursive: bool = False) -> list[str]:
        """The paths of a directory's entries. With `recursive`, of every tensor and value below."""
        if not recursive:
            return [entry["path"] for entry in self.ls(path)["entries"]]
        found = self.find(path)["entries"]
        return [entry["path"] for entry in found if entry["kind"] != "directory"]

    def state_dict(
        self, path: str = ".", device: "str | int | torch.device | None" = None, alias: bool = False
    ) -> "OrderedDict[str, Any]":
        """The tensors below `path` under dotted keys, with their ties and `_metadata`.

        Tensors that `load` made resident are not read from disk again: on the CPU they are mapped
        without a copy, and on a GPU they are copied there. `alias=True` skips that copy too, but
        then a write changes the resident tensor for every client, and for a save.
        """
        result: OrderedDict[str, Any] = self._fetch(
            path, state_dict=True, device=device, alias=alias
        )
        return result


def open(
    file: str | os.PathLike[str],
    *,
    private: bool = False,
    author: str | None = None,
    whole: bool = False,
) -> Checkpoint:
    """Join the checkpoint's session, starting the daemon if need be.

    `private` gives a throwaway session of the file as it is on disk. `author` is the name that
    edits carry; by default it is the terminal's. With `whole`, one shard or one rank's file opens
    all that it is a part of.
    """
    attachment = Attachment(os.fspath(file), "python", private, author, shared=True, whole=whole)
    return Checkpoint(attachment)


def reindex(
    folder: str | os.PathLike[str], *, dry_run: bool = False, force: bool = False
) -> results.Reindexed:
    """Do what `Checkpoint.reindex` does, for a folder that `open` refuses."""
    attachment = Attachment(os.fspath(folder), "python", False, None, shared=True)
    pending = PendingWarnings()
    attachment.on_warning = pending.add
    try:
        result: results.Reindexed = attachment.run(
            _table().commands["reindex"], {"dryRun": dry_run, "force": force}
        )
    finally:
        attachment.disconnect()
    pending.issue()
    return result
