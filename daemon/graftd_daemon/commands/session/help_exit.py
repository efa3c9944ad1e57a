"""Commands that a terminal runs itself. They are declared here so that there is one table."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Result, query, service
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
