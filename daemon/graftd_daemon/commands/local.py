"""Commands that a terminal runs itself. They are declared here so that there is one table."""

from typing import Annotated

from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import Arg, Result, query, service
from graftd_protocol.errors import UsageError
from graftd_protocol.table import Table


class Help(Result, kw_only=True):
    text: str


@service("help", "Session", "help", "help mv")
def show_help(
    call: Call, command: Annotated[str | None, Arg("COMMAND", "text", "the one to explain")] = None
) -> Help:
    """List the commands, or explain one."""
    return Help(text=Table.load().help(command))


@query("exit", "Session", ordered=True)
def leave(call: Call) -> Result:
    """Leave. Unsaved edits stay in the session, for the next client."""
    call.registry.leave(call.client, call.session)
    return Result()


@query("py", "Edit", "py weight = weight.half()", "py print(fc.weight.std())")
def python(call: Call, code: Annotated[str, Arg("CODE", "code", "the rest of the line")]) -> Result:
    """Run Python with the current directory's entries as variables, and `torch` and `np`.

    It runs in the client, fetches only what it names, and commits what changed as one edit. A
    directory's entries are its attributes and items, and `here` is the current directory, so
    `here.bias = ...` adds an entry. Any other new name is only a variable, and the line says so.
    In the shell and in scripts, `py` may be left off.
    """
    raise UsageError("the daemon runs nobody's code; use `fetch` and `put` from the client")
