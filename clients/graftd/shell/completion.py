"""The shell's completion menu. It is filled off the typing thread."""

from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from graftd.shell.candidates import Candidates
from graftd.shell.suggestions import suggest
from graftd.transport.attachment import Attachment
from graftd_protocol.table import Table


class ShellCompleter(Completer):
    def __init__(self, attachment: Attachment, table: Table) -> None:
        self._table = table
        self._candidates = Candidates(attachment, table)

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        suggestion = suggest(document.text_before_cursor, self._table)
        for text, shown, remark in self._candidates.of(suggestion):
            yield Completion(text, -suggestion.typed, shown, remark)
