"""A command line that names a run: several files, as a system shell leaves of a glob."""

from __future__ import annotations

import os
import re
import shlex
from itertools import takewhile

from graftd_protocol.errors import Error, UsageError
from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.transport.attachment import Attachment
    from graftd_protocol.table import Table


def more_files(words: list[str], table: Table) -> list[str]:
    """The words after FILE that are files too, and not the start of a line of Python."""
    names = list(takewhile(lambda word: word not in table.commands and word != "--json", words))
    following = [word for word in words[len(names) :] if word != "--json"]
    command = table.commands.get(following[0]) if following else None
    if command and command.takes_run and "=" not in names:
        return names
    files = list(takewhile(os.path.lexists, names))
    return files if re.search(r"[./\d]", "".join(files)) else []


def advice(count: int, words: list[str]) -> str:
    line = words[1] if words[:1] == ["-c"] and words[1:] else shlex.join(words)
    ways = [f"each {shlex.quote(line)}"] if line else ["table", "timeline", "each 'SCRIPT'"]
    if words[:1] == ["cat"] and words[1:]:
        ways.insert(0, shlex.join(["table", *words[1:]]))
    commands = "\n".join(f"  graftd FILE... {way}" for way in ways)
    return f"that is {counted(count, 'checkpoint')}; name one, or take them as a run:\n{commands}"


def explained(error: Error, attachment: Attachment, words: list[str]) -> Error:
    """Replace the failure to open a run as one checkpoint with the commands that take it."""
    file = attachment.files[0]
    may_be_run = attachment.more_files or os.path.isdir(file) or not os.path.lexists(file)
    if not (attachment.has_failed_to_open and may_be_run) or "://" in file:
        return error
    try:
        found = attachment.call("graftd/checkpoints", {"run": attachment.files})["checkpoints"]
    except Error as listing_error:
        return listing_error if attachment.more_files else error
    if not attachment.more_files and sum(not each["problem"] for each in found) < 2:
        return error
    cause = f"{error}\nBut " if os.path.isdir(file) and not attachment.more_files else ""
    return UsageError(cause + advice(len(found), words))
