"""`reclass`: another name for a pickled class."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, edit
from graftd_daemon.core.edits.reclass import Reclass
from graftd_protocol.errors import UsageError


@edit("reclass", "Edit", "reclass model.Net models.resnet.Net", "reclass __main__ train")
def reclass(
    call: Call,
    old: Annotated[str, Arg("OLD", "text", "a class as `info` lists it, or a module or package")],
    new: Annotated[str, Arg("NEW", "text", "its new name")],
) -> None:
    """Rename a pickled class, or the module that it is imported from."""
    if not all(part.isidentifier() for part in new.split(".")):
        raise UsageError(f"{new!r} is not a dotted Python name, such as models.resnet.Net")
    call.edit.apply(Reclass(old, new))
