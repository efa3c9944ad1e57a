"""`py`, which runs in the client. It is declared here so that there is one table."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Result, query
from graftd_protocol.errors import UsageError


@query("py", "Edit", "py weight = weight.half()", "py print(fc.weight.std())")
def python(call: Call, code: Annotated[str, Arg("CODE", "code", "the rest of the line")]) -> Result:
    """Run Python with the current directory's entries as variables, and `torch` and `np`.

    It runs in the client, fetches only what it names, and commits what changed as one edit. A
    directory's entries are its attributes and items, and `here` is the current directory, so
    `here.bias = ...` adds an entry. Any other new name is only a variable, and the line says so.
    In the shell and in scripts, `py` may be left off.
    """
    raise UsageError("the daemon runs nobody's code; use `fetch` and `put` from the client")
