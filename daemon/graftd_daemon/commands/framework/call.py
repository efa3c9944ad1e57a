"""Run a command: check its parameters, take the turn if it changes anything, and commit."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from graftd_daemon.commands.framework.command_line import command_line
from graftd_daemon.commands.framework.declare import Command, Edited, Result
from graftd_daemon.commands.framework.repeats import Repeats
from graftd_daemon.compute.cluster.attachment import CLUSTER
from graftd_daemon.compute.executor import Threads
from graftd_daemon.core import progress
from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.core.edits.history import History
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.models import training_notes
from graftd_daemon.models.quantized import guard
from graftd_daemon.models.rules import RULES
from graftd_daemon.models.torch import optimizer_links
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.sessions.session import Session, moves_between
from graftd_daemon.storage import descriptors
from graftd_daemon.storage.descriptors import Pin
from graftd_daemon.storage.sources import refs_of
from graftd_protocol import urls
from graftd_protocol.errors import ConflictError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import shortened

_MOST_EFFECTS = 10_000


class Call:
    """What a handler is given. `history` and `root` stay as they were when it started."""

    session: Session
    history: History
    script: tuple[str, ...] = ()

    def __init__(
        self, registry: Registry, client: Client, command: Command, params: object
    ) -> None:
        self.registry = registry
        self.client = client
        self.command = command
        self.others: dict[str, Checkpoint] = {}  # those that it has opened, by path
        self._pins: list[Pin] = []
        try:
            checked = msgspec.convert({} if params is None else params, command.schema)
        except (msgspec.ValidationError, UnicodeError) as error:
            names = ", ".join(parameter.wire_name for parameter in command.parameters) or "none"
            raise UsageError(
                f"wrong parameters for {command.name}: {error}. It takes {names}"
            ) from None
        self._arguments: dict[str, Any] = msgspec.structs.asdict(checked)
        for parameter in command.parameters:
            parameter.check(self._arguments[parameter.name])
        self._session_id = self._arguments.pop("session") if command.kind != "service" else None
        self._if_revision = self._arguments.pop("if_revision", None)
        self.dry_run: bool = command.kind == "edit" and self._arguments.pop("dry_run")
        self.follows: bool = command.follows and not self._arguments.pop("no_follow")
        only_reads = command.edits_with and self._arguments[command.edits_with] in (None, False)
        self.kind = "query" if only_reads else command.kind

    @property
    def is_ordered(self) -> bool:
        return self.command.ordered or self.needs_turn

    @property
    def needs_turn(self) -> bool:
        return self.kind in ("edit", "control")

    @property
    def opens(self) -> str | None:
        """The file that it opens, if that is all it does."""
        return self._arguments["file"] if self.command.name == "open" else None

    @property
    def root(self) -> Node:
        return self.history.root

    @cached_property
    def context(self) -> ReadContext:
        """How this call reads tensors: from the session's resident copies, where it has them."""
        session = vars(self).get("session")
        copy_of = session.residency.copy_of if session else lambda data: None
        is_resident = session and session.residency.blocks()  # which no worker elsewhere can read
        executor = Threads() if is_resident else CLUSTER.executor()
        return ReadContext(resident_copy=copy_of, executor=executor)

    @cached_property
    def edit(self) -> Edit:
        return Edit(self.root, self.history.saved.root, RULES)

    @cached_property
    def text(self) -> str:
        """The command as the log shows it."""
        return command_line(self.command, self._arguments | {"no_follow": not self.follows})

    @cached_property
    def slot_notes(self) -> dict[Path, str]:
        return optimizer_links.slot_notes(self.root)

    def prepare(self) -> Callable[[], Result]:
        """Quick, and done in arrival order: a query sees no edit that was sent after it."""
        if self._session_id is not None:
            self.session = self.registry.get(self._session_id)
            self.history = self.session.view(self.client)
            self._pins.append(Pin(refs_of(self.session.checkpoint.sources), "command"))
        return self._run_and_release

    def hold(self, checkpoint: Checkpoint) -> Checkpoint:
        """Keep a checkpoint's files open until this call ends, even if they are deleted."""
        self._pins.append(Pin(refs_of(checkpoint.sources), "command").open())
        return checkpoint

    def _run_and_release(self) -> Result:
        try:
            return self._run()
        finally:
            self._pins.clear()
            descriptors.retire()

    def _run(self) -> Result:
        job = progress.current()
        if self._session_id is None:
            result = self._handle()
        elif self.kind == "query":
            self._catch_up()
            self.session.mention_mix()
            result = self._handle()
            if isinstance(result, Edited):
                self.describe(result, self.history)
        else:
            with self.session.changing(self.client):
                self._catch_up()
                self.session.mention_mix()
                self.history = self.session.view(self.client)
                if self._if_revision not in (None, self.history.revision):
                    raise ConflictError(
                        f"the session is at revision {self.history.revision}, "
                        f"not {self._if_revision}; look again, then retry"
                    )
                result = self._edit() if self.kind == "edit" else self._handle()
        result.notices, result.warnings = job.notices, job.warnings
        return result

    def _handle(self) -> Result:
        if self._session_id is not None:
            self.hold(self.session.checkpoint)  # it may have been reloaded since `prepare`
        return self.command.handler(self, **self._arguments) or Edited()

    def _catch_up(self) -> None:
        session = self.session
        if not session.is_stale or session.turn.holder not in (None, self.client):
            return
        problem = session.refresh(self.client)
        if not session.is_stale:
            self.history = session.view(self.client)
        elif self.command.name not in ("reload", "revert", "close", "save"):
            advice = (
                f"cannot be read now ({problem})" if problem else "`reload` moves your edits to it"
            )
            if not problem and not urls.is_url(session.path) and self._is_deleted():
                advice = "is gone; `save DEST` keeps this version with your edits"
            where = "on the server" if urls.is_url(session.path) else "on disk"
            changed = (
                f"this is the version that was opened; the file has changed {where}, and {advice}"
            )
            progress.warn(session.conflict or changed)

    def _is_deleted(self) -> bool:
        return not any(os.path.lexists(source.path) for source in self.session.checkpoint.sources)

    def _make(self, edit: Edit) -> Result:
        """Run the handler on the tree that this edit starts from."""
        self.edit = edit
        self.history = replace(self.history, state=replace(self.history.state, root=edit.root))
        return self._handle()

    def _idle_result(self) -> Result:
        """The result of an edit that had nothing to do: each of its counts is 0."""
        fields = msgspec.structs.fields(self.command.result)
        return self.command.result(**{each.name: each.type() for each in fields if each.required})

    def _edit(self) -> Result:
        if self.session.conflict:
            raise ConflictError(self.session.conflict)
        history = self.history
        edit, result = Repeats(history, self.command, self._arguments).run(self._make, self.follows)
        self.history, result = history, result or self._idle_result()
        assert isinstance(result, Edited)
        guard.review(edit.trail, edit.root, refuses=self.follows or not self.command.follows)
        if self.follows or not self.command.follows:
            training_notes.review(edit.trail, edit.root)
        self.session.checkpoint.notice_side_files(edit, self.follows)
        if self.dry_run:
            effects = [line for change in edit.trail.changes for line in change.describe()]
            result.effects = shortened(effects, _MOST_EFFECTS)
            result.dry_run = True
        elif edit.changes:
            progress.current().advance()
            record = history.record("edit", self.client.author, self.text, *edit.changes)
            history = history.edited(replace(record, script=self.script), edit.root)
            self.session.commit(self.client, history)
        return self.describe(result, history)

    def describe(self, result: Edited, history: History) -> Edited:
        result.revision, result.unsaved = history.revision, history.state.unsaved_count
        result.moves = moves_between(self.history, history)
        return result
