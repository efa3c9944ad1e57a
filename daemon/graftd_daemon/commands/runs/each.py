"""`each`: the same commands on every checkpoint of a run."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import (
    COMMANDS,
    Arg,
    Flag,
    Param,
    Record,
    Result,
    service,
)
from graftd_daemon.commands.framework.run_files import Run, RunCheckpoint, described
from graftd_daemon.core import progress
from graftd_daemon.runs import members
from graftd_daemon.runs.members import Member
from graftd_protocol.errors import CancelledError, Error, UsageError


class RunListing(Result, kw_only=True):
    checkpoints: list[RunCheckpoint]


@service("checkpoints", None, since="0.2.0")
def checkpoints(call: Call, run: Run) -> RunListing:
    """List the checkpoints of a run in step order, reading only their headers."""
    found = members.in_step_order(members.listed(run), call.context)
    return RunListing(checkpoints=list(map(described, found)))


class MethodCall(Record, kw_only=True):
    """A method's name, such as `rm`, and its parameters but for `session`."""

    method: str
    params: dict[str, Any] = msgspec.field(default_factory=dict)


class EachRow(RunCheckpoint, kw_only=True):
    """`unsaved` means that the script ended on an edit, which was dropped.

    `results` are those of its commands, and `output` is what a script printed.
    `bytesAfter` is its size after a save in place.
    """

    outcome: Literal["saved", "would save", "done", "unsaved", "failed"]
    results: list[Any] = msgspec.field(default_factory=list)
    output: str = ""
    bytes_after: int | None = None


class EachReport(Result, kw_only=True):
    """`ok` means that no checkpoint failed, had a finding, or was left with unsaved edits."""

    ok: bool
    dry_run: bool
    rows: list[EachRow]


def _vet(calls: list[MethodCall]) -> None:
    for number, step in enumerate(calls, 1):
        command = COMMANDS.get(step.method)
        if step.method == "save" and number == len(calls) and not step.params.get("destination"):
            continue
        if command is None or command.kind != "edit":
            raise UsageError(f"`calls` are edits and then a `save` in place, not {step.method!r}")


def _apply(call: Call, member: Member, calls: list[MethodCall], dry_run: bool) -> EachRow:
    row = EachRow(**asdict(described(member)), outcome="unsaved")
    session, request = None, progress.current()
    try:
        session = call.registry.open(call.client, member.file, private=True)
        for step in calls:
            params = step.params | {"session": session.id}
            if step.method == "save":
                params["dryRun"] = dry_run = dry_run or bool(params.get("dryRun"))
            with progress.Task(lambda: request.umask).running():
                inner = Call(call.registry, call.client, COMMANDS[step.method], params)
                row.results.append(inner.prepare()())
        if calls[-1].method == "save":
            row.outcome = "would save" if dry_run else "saved"
            if not dry_run:
                [saved] = members.in_step_order(members.listed([member.file]), call.context)
                row.bytes_after = saved.size
    except (Error, OSError) as error:
        member.fail(error)
        row.outcome, row.problem = "failed", member.problem
    finally:
        if session:
            call.registry.leave(call.client, session)
    return row


@service(
    "each",
    "Runs",
    "each 'rm optimizer; save' -n",
    "each 'export model {name}.safetensors'",
    ordered=True,
    since="0.2.0",
)
def each(
    call: Call,
    run: Run,
    script: Annotated[
        str | None, Arg("SCRIPT", "raw", "commands as for -c; end with `save` to keep edits")
    ] = None,
    dry_run: Annotated[
        bool, Flag("-n --dry-run", "try the script on every checkpoint, and write nothing")
    ] = False,
    calls: Annotated[
        list[MethodCall] | None, Param("in place of a script: edits, and then `save`")
    ] = None,
) -> EachReport:
    """Run a script on every checkpoint of a run, and report each outcome.

    FILE is a folder of checkpoints, a quoted glob, or several files. A checkpoint gets all of the
    script's edits or none, and one that fails does not stop the rest. What is saved cannot be
    undone, since the old files' space is freed at once. In a file's name, `{name}` and `{step}`
    are the checkpoint's. A script may hold Python, so the client runs it; a program without a
    client gives `calls`.
    """
    if script is not None or not calls:
        raise UsageError("the daemon runs nobody's script; give `calls`, or use a client's `each`")
    _vet(calls)
    rows: list[EachRow] = []
    for member in members.in_step_order(members.listed(run), call.context):
        try:
            progress.current().begin(member.name)
            progress.current().advance()
        except CancelledError:
            raise CancelledError(
                f"cancelled before {member.name}; those before it are done"
            ) from None
        rows.append(_apply(call, member, calls, dry_run))
    is_ok = all(row.outcome in ("saved", "would save") for row in rows)
    return EachReport(ok=is_ok, dry_run=dry_run, rows=rows)
