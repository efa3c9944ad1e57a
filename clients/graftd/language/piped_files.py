"""Text that comes through a pipe, as in `set note --from <(date)`. Only the client can open it."""

from __future__ import annotations

import contextlib
import os

from graftd_protocol.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from graftd.transport.connection import Json
    from graftd_protocol.table import Command

_TEXT_FLAGS = {"--from", "--file", "--pairs", "--labels"}
_OWN_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
_MOST_BYTES = 64 << 20


@contextlib.contextmanager
def spooled(command: Command, params: Json) -> Iterator[Json]:
    """Give the parameters with a temporary copy in place of each pipe."""
    with contextlib.ExitStack() as copies:
        params = dict(params)
        for parameter in command.parameters:
            name = str(params.get(parameter.name))
            is_text = parameter.word == "file" and not _TEXT_FLAGS.isdisjoint(parameter.flags)
            if is_text and name.startswith(_OWN_DESCRIPTORS):
                import tempfile

                folder = copies.enter_context(tempfile.TemporaryDirectory(prefix="graftd-"))
                params[parameter.name] = os.path.join(folder, "piped")
                with open(name, "rb") as pipe, open(params[parameter.name], "wb") as copy:
                    if copy.write(pipe.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                        raise UsageError(f"{name} is over the limit of {_MOST_BYTES:,} bytes")
        yield params
