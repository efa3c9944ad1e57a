"""Find the candidates for a suggestion."""

import contextlib
import os
from collections.abc import Iterator

from graftd.shell.suggestions import Suggestion
from graftd.transport.attachment import Attachment
from graftd_protocol import paths
from graftd_protocol.errors import Error
from graftd_protocol.table import Table
from graftd_protocol.units import counted

MOST = 300

Candidate = tuple[str, str, str]  # the whole word, what the menu shows, and a remark


def on_disk(word: str) -> Iterator[Candidate]:
    folder, slash, start = word.rpartition("/")
    start = paths.unescape(start)
    place = os.path.expanduser(paths.unescape(folder + slash)) or "."
    try:
        found = sorted(os.scandir(place), key=lambda entry: entry.name)
    except (OSError, ValueError):
        return
    for entry in found:
        if entry.name.startswith(start) and (start or not entry.name.startswith(".")):
            name, end = entry.name, "/" if entry.is_dir() else ""
            yield folder + slash + paths.escape(name) + end, paths.printable(name) + end, ""


def _children(
    attachment: Attachment, typed: str, start: str, separator: str, only_directories: bool
) -> list[Candidate]:
    """Entries of the directory that `typed` names, which ends in the separator or is empty."""
    directory = paths.join(
        attachment.directory, typed.removesuffix(".") if separator == "." else typed
    )
    prefix = paths.unescape(start)
    params = {"path": directory, "prefix": prefix, "limit": MOST, "all": prefix.startswith("_")}
    try:
        listing = attachment.peek("ls", params)
    except Error:
        return []
    candidates = []
    for entry in listing["entries"] if listing["directory"] else ():
        name = paths.split(entry["path"])[-1] + (separator if entry["kind"] == "directory" else "")
        if entry["kind"] == "tensor":
            remark = f"{entry['dtype']} {entry['shape']}"
        else:
            remark = entry.get("preview") or counted(entry.get("children", 0), "entry")
        if entry["directory"] or not only_directories:
            candidates.append((typed + name, name, remark[:40]))
    return candidates


def _nodes(attachment: Attachment, word: str, only_directories: bool) -> list[Candidate]:
    for separator in "/.":
        start = paths.split(word, separator)[-1]
        typed = word[: len(word) - len(start)]
        if (separator == "/" or (typed and "/" not in start)) and (
            found := _children(attachment, typed, start, separator, only_directories)
        ):
            return found
    return []


class Candidates:
    def __init__(self, attachment: Attachment, table: Table) -> None:
        self._attachment = attachment
        self._table = table
        self._other: tuple[str, Attachment] | None = None  # open while a path in it is typed

    def _in_other(self, file: str, word: str) -> list[Candidate]:
        """Complete FILE::PATH, in a private session since it means the file as it is on disk."""
        if file and self._other is None:
            self._other = file, Attachment(paths.unescape(file), "completion", private=True)
            with contextlib.suppress(Error):
                self._other[1].open()
        start, attachment = file + "::", self._other[1] if self._other else self._attachment
        found = _nodes(attachment, word.removeprefix(start), False)
        return [(start + text, shown, remark) for text, shown, remark in found]

    def of(self, suggestion: Suggestion) -> list[Candidate]:
        kind, word, _, command, parameter = suggestion
        name = command.name if command else None
        takes_other = kind == "checkpoint" or (kind, name) == ("path", "cp")
        file = paths.split_file(word)[0] if takes_other else None
        if self._other and self._other[0] != file:
            self._other[1].disconnect()
            self._other = None
        if file is not None:
            return self._in_other(file, word)
        if kind == "path":
            nodes = _nodes(self._attachment, word, name == "cd")
            return list(on_disk(word)) if takes_other and not nodes else nodes
        if kind in ("file", "named file", "checkpoint"):
            return list(on_disk(word))
        if kind == "command":
            options = [(name, known.summary) for name, known in self._table.commands.items()]
        elif kind == "flag" and command:
            options = [(flag, p.help) for p in command.parameters for flag in p.flags]
        elif kind == "choice" and parameter:
            options = [(choice, "") for choice in parameter.choices]
        else:
            options = [(choice, "") for choice in self._table.words.get(kind, [])]
        return [(name, name, remark) for name, remark in options if name.startswith(word)]
