"""The shell's completion menu. It is filled off the typing thread."""

import os
import threading
from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from graftd.shell.candidates import MOST, Candidates
from graftd.shell.suggestions import suggest
from graftd.transport.attachment import Attachment
from graftd_protocol.table import Table

MENU_STYLE = {
    "completion-menu": "bg:#3a3a3a #eeeeee",
    "completion-menu.meta.completion": "bg:#3a3a3a #b2b2b2",
    "completion-menu.completion.current": "noreverse bg:#005faf #ffffff bold",
    "completion-menu.meta.completion.current": "bg:#005faf #ffffff",
}


class ShellCompleter(Completer):
    def __init__(self, attachment: Attachment, table: Table) -> None:
        self._table = table
        self.lead = ""  # what is taken to come before the text
        self._lock = threading.Lock()
        self.attach(attachment)

    def attach(self, attachment: Attachment) -> None:
        self._candidates = Candidates(attachment, self._table)

    def complete(self, document: Document) -> tuple[list[Completion], Completion | None]:
        """The candidates, and the start that they share if it adds to what is typed."""
        if document.cursor_position_row:  # a block of Python
            return [], None
        suggestion = suggest(self.lead + document.text_before_cursor, self._table)
        with self._lock:
            found = self._candidates.of(suggestion)
        words = [text for text, _, _ in found] if len(found) < MOST else []
        shared = os.path.commonprefix(words)  # noqa: RUF071
        if found[1:]:
            shared = shared.rstrip("\\")  # half of an escape
        elif found and suggestion.kind in ("command", "flag"):
            shared += " "
        start = -suggestion.typed
        return (
            [Completion(text, start, shown, remark) for text, shown, remark in found],
            Completion(shared, start) if len(shared) > len(suggestion.word) else None,
        )

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        yield from self.complete(document)[0]
