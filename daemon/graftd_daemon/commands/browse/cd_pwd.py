"""`cd` and `pwd`. The client keeps the directory, and the daemon checks it."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Param, Result, query
from graftd_daemon.core.tree import select
from graftd_protocol import paths
from graftd_protocol.errors import UsageError


class Directory(Result, kw_only=True):
    path: str


@query("pwd", "Browse")
def working_directory(
    call: Call, path: Annotated[str, Param("the client's directory")] = "/"
) -> Directory:
    """Print the current directory."""
    return Directory(path=paths.spell(select.select_one(call.root, path)[0]))


@query("cd", "Browse", "cd model/layers/0", "cd -")
def change_directory(
    call: Call,
    path: Annotated[
        str, Arg("DIR", "path", "where to go: the root by default, or - to go back")
    ] = "/",
) -> Directory:
    """Change the current directory.

    Each client has its own, which follows the directory if anyone moves it.
    """
    found, node = select.select_one(call.root, path)
    if found and not node.is_directory:
        raise UsageError(f"{paths.spell(found)} is not a directory; `cat` shows it")
    return Directory(path=paths.spell(found))
