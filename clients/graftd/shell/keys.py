"""The keys of a prompt: Tab walks down the tree, and Enter goes on with unfinished Python."""

from collections.abc import Callable

from prompt_toolkit.application import get_app
from prompt_toolkit.buffer import CompletionState
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from graftd.shell.completion import ShellCompleter

_INDENT = "    "


@Condition
def _is_on_directory() -> bool:
    state = get_app().current_buffer.complete_state
    return bool(state and state.current_completion and state.current_completion.text[-1] in "/.")


@Condition
def _is_in_margin() -> bool:
    document = get_app().current_buffer.document
    return document.cursor_position_row > 0 and not document.current_line_before_cursor.strip()


def completion_keys(completer: ShellCompleter) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("tab", filter=~_is_in_margin)
    def complete(event: KeyPressEvent) -> None:
        """Type what all the candidates share. If that is nothing, go round them."""
        buffer = event.current_buffer
        state = buffer.complete_state
        if state and state.complete_index is not None and state.completions[1:]:
            buffer.go_to_completion((state.complete_index + 1) % len(state.completions))
            return
        # The menu may still be on its way, and keys that were typed ahead must not outrun it.
        found, shared = completer.complete(buffer.document)
        if shared:
            buffer.apply_completion(shared)
            buffer.start_completion()
        elif found[1:]:
            buffer.complete_state = CompletionState(buffer.document, found)
            buffer.go_to_completion(0)

    @keys.add("/", filter=_is_on_directory)
    @keys.add("right", filter=_is_on_directory)
    def descend(event: KeyPressEvent) -> None:
        event.current_buffer.complete_state = None
        event.current_buffer.start_completion()

    return keys


def block_keys(is_unfinished: Callable[[str], bool]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if not is_unfinished(buffer.text):
            buffer.validate_and_handle()
            return
        buffer.cursor_position += buffer.document.get_end_of_line_position()
        opens_block = buffer.document.current_line.rstrip().endswith(":")
        in_string = buffer.text.count('"""') % 2 or buffer.text.count("'''") % 2
        # Keys that arrive together are a paste, which brings its own indentation.
        indents = not (in_string or event.app.key_processor.input_queue)
        buffer.newline(copy_margin=indents)
        buffer.insert_text(_INDENT * (opens_block and indents))

    @keys.add("tab", filter=_is_in_margin)
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text(_INDENT)

    @keys.add("backspace", filter=_is_in_margin)
    def dedent(event: KeyPressEvent) -> None:
        column = event.current_buffer.document.cursor_position_col
        event.current_buffer.delete_before_cursor((column - 1) % len(_INDENT) + 1 if column else 1)

    return keys
