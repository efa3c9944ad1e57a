"""What the commands that take a whole run share."""

from typing import Annotated

from msgspec import Meta

from graftd_daemon.commands.framework.declare import Param, Record
from graftd_daemon.runs.members import Member

# Clients know a command that takes a run by a parameter of this type named `run`.
Run = Annotated[
    list[str],
    Meta(min_length=1),
    Param("absolute paths: a folder of checkpoints, a glob, or several files"),
]


class RunCheckpoint(Record, kw_only=True):
    """`name` is `file` without the folders that the run shares. `problem` says what is wrong."""

    file: str
    name: str
    step: int | None
    bytes: int
    problem: str | None


def described(member: Member) -> RunCheckpoint:
    return RunCheckpoint(
        file=member.file,
        name=member.name,
        step=member.step,
        bytes=member.size,
        problem=member.problem,
    )
