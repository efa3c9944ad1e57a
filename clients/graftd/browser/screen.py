"""The browser's screen and its keys."""

import os
import queue
import textwrap
from collections.abc import Callable
from functools import partial

from prompt_toolkit import ANSI, Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import AnyFormattedText, StyleAndTextTuples
from prompt_toolkit.key_binding import (
    ConditionalKeyBindings,
    KeyBindings,
    KeyBindingsBase,
    KeyPressEvent,
    merge_key_bindings,
)
from prompt_toolkit.layout import (
    BufferControl,
    CompletionsMenu,
    ConditionalContainer,
    Float,
    FloatContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    VSplit,
    Window,
)
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.styles import Style

from graftd.browser import rows
from graftd.browser.actions import Browser
from graftd.language.interpreter import Interpreter
from graftd.shell.completion import MENU_STYLE, ShellCompleter
from graftd.shell.keys import completion_keys
from graftd_protocol import paths
from graftd_protocol.units import counted

_HINTS = (
    "q quit,? help,/ search,s sort,space mark,r rename,d delete,u undo,w save,"
    "arrows move,tab view,= diff,c check,: command"
)
_HELP = """\
Up, Down, j, k     move; also PgUp, PgDn, Home, End, g and G
Right, Enter, l    open a directory
Left, h            close it, or the one around the cursor
Tab                histogram, heatmap or values
s                  sort by size, by name, or in diff mode by change
a                  show or hide entries such as __config__
/                  search the names; n and N go to the next and the last
c                  check; n and N then go through the findings
=                  shade the tree by its change from a file; n goes through them
Space              mark
d, Delete          remove the marked entries, or else this one
r                  rename, or move by typing a path
u, U               undo, redo
w                  save
:                  run any command, in this entry's directory
Ctrl-C             cancel what is running
q                  leave; unsaved edits stay in the session

Before a row: * has unsaved edits, > is marked, ! has a finding."""
_MOST_MESSAGE_LINES = 8
_COMPARE = "compare with (empty for the saved file): "
_COMPLETED = {":": "", _COMPARE: "diff "}  # the line that each answer would end


class Screen:
    def __init__(self, interpreter: Interpreter, path: str) -> None:
        self._posted: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._app: Application[None] | None = None
        self.browser = browser = Browser(interpreter, path, self.post)
        self._outline, self._first_row, self._scroll = browser.outline, 0, 0
        self._question = ""
        self._on_answer: Callable[[str], None] = browser.say
        self._completer = ShellCompleter(browser.attachment, interpreter.table)
        self._line = Buffer(
            multiline=False,
            accept_handler=self._accept,
            completer=ThreadedCompleter(self._completer),
        )
        self._tree = Window(FormattedTextControl(self._rows, focusable=True), width=self._left)
        self._tree.always_hide_cursor = Condition(lambda: True)
        self._app = Application(
            self._layout(),
            key_bindings=self._keys(),
            full_screen=True,
            style=Style.from_dict(MENU_STYLE),
            color_depth=None if browser.console.colour else ColorDepth.MONOCHROME,
            before_render=lambda _: self._before_render(),
        )
        self._app.ttimeoutlen = 0.05  # so that Escape acts at once

    @property
    def app(self) -> Application[None]:
        assert self._app
        return self._app

    def post(self, action: Callable[[], None]) -> None:
        """Have the keyboard's thread do something before it next draws."""
        self._posted.put(action)
        if self._app:
            self._app.invalidate()

    # Drawing

    @property
    def _width(self) -> int:
        return max(self.app.output.get_size().columns, 30)

    def _left(self) -> int:
        return min(self._width // 2, 64)

    def _hints(self) -> list[str]:
        hints = [hint.replace(" ", "\0") for hint in _HINTS.split(",")]
        return textwrap.wrap("  ".join(hints), self._width - 1)[:2]

    def _message(self) -> list[str]:
        text = self.browser.message[0]
        if self.browser.work.waiting:
            text = f"{self.browser.progress or 'working'}... Ctrl-C cancels"
        lines = [paths.printable(line) for line in text.split("\n")]
        wrapped = [piece for line in lines for piece in textwrap.wrap(line, self._width)]
        if len(wrapped) > _MOST_MESSAGE_LINES:
            shown = _MOST_MESSAGE_LINES - 1
            return [*wrapped[:shown], f"... and {len(wrapped) - shown} more lines"]
        return wrapped or [""]

    @property
    def _height(self) -> int:
        below = len(self._hints()) + (1 if self._question else len(self._message()))
        return max(self.app.output.get_size().rows - 1 - below, 1)

    def _before_render(self) -> None:
        while not self._posted.empty():
            self._posted.get()()
        if self.browser.interpreter.has_exited and self.app.is_running and not self.app.is_done:
            self.app.exit()
        height = max(self.app.output.get_size().rows - 2 - len(self._hints()), 1)
        self.browser.pane_size = self._width - self._left() - 3, height
        self.browser.update_pane()

    def _title(self) -> str:
        browser, outline = self.browser, self._outline
        unsaved = browser.attachment.unsaved
        facts = [f"{len(outline.marks):,} marked"] if outline.marks else []
        if browser.changes:
            facts.append(f"against {os.path.basename(browser.changes.against)}")
        if any(len(each.entries) < each.total for each in outline.listings.values()):
            facts.append("listing...")
        facts += [f"by {outline.order}", counted(unsaved, "unsaved edit") if unsaved else "saved"]
        right = " | ".join(facts)
        name = paths.printable(os.path.basename(browser.attachment.file))
        name += f":{outline.top}" if outline.top != "/" else ""
        return f" {rows.fitted(name, max(self._width - len(right) - 3, 4))} {right} "

    def _rows(self) -> StyleAndTextTuples:
        browser, cursor, height = self.browser, self._outline.cursor, self._height
        last_page = max(len(self._outline.rows) - height, 0)
        self._first_row = min(max(self._first_row, cursor - height + 1), cursor, last_page)
        shown = range(self._first_row, self._first_row + height)
        return rows.draw(
            browser.console, self._outline, shown, self._left(), browser.changes, browser.damaged
        ) or [("", " (empty)")]

    def _footer(self) -> AnyFormattedText:
        if self.browser.output:
            return [("bold", " arrows"), ("", " scroll  "), ("bold", "q"), ("", " back")]
        pieces: StyleAndTextTuples = []
        for line in self._hints():
            for key, _, meaning in (hint.partition("\0") for hint in line.split()):
                pieces += [("bold", f" {key}"), ("", f" {meaning} ")]
            pieces.append(("", "\n"))
        return pieces[:-1]

    def _layout(self) -> Layout:
        browser = self.browser

        def text(content: Callable[[], AnyFormattedText], style: str = "") -> Window:
            return Window(FormattedTextControl(content), style=style, dont_extend_height=True)

        is_asking = Condition(lambda: bool(self._question))
        rule = Window(width=1, char="│" if browser.console.unicode else "|")
        pane = Window(FormattedTextControl(lambda: ANSI("\n".join(browser.pane))))
        panes = VSplit([self._tree, rule, Window(width=1), pane], height=lambda: self._height)
        output = FormattedTextControl(
            lambda: ANSI("\n".join(browser.output[self._scroll :][: self._height]))
        )
        cover = ConditionalContainer(
            Window(output, wrap_lines=True), Condition(lambda: bool(browser.output))
        )
        line = BufferControl(self._line, [BeforeInput(lambda: self._question, "bold")])
        message = text(lambda: [(browser.message[1], "\n".join(self._message()))])
        body = HSplit(
            [
                text(self._title, "reverse"),
                FloatContainer(panes, [Float(cover, top=0, bottom=0, left=0, right=0)]),
                ConditionalContainer(message, ~is_asking),
                ConditionalContainer(Window(line, height=1), is_asking),
                Window(FormattedTextControl(self._footer), height=lambda: len(self._hints())),
            ]
        )
        menu = Float(CompletionsMenu(max_height=10), xcursor=True, ycursor=True)
        return Layout(FloatContainer(body, [menu]), self._tree)

    # Keys

    def _ask(self, question: str, then: Callable[[str], None], start: str = "") -> None:
        self._question, self._on_answer = question, then
        self._completer.lead = _COMPLETED.get(question, "")
        self._line.reset(Document(start))
        self.app.layout.focus(self._line)

    def _stop_asking(self) -> None:
        self._question = ""
        self.app.layout.focus(self._tree)

    def _accept(self, line: Buffer) -> bool:
        self._stop_asking()
        self._on_answer(line.text.strip())
        return False

    def _rename(self) -> None:
        if entry := self._outline.selected:
            rename = partial(self.browser.rename, entry["path"], self._outline.revision)
            self._ask("rename to: ", rename, paths.split(entry["path"])[-1])

    def _save(self) -> None:
        name = paths.printable(os.path.basename(self.browser.attachment.file))

        def answered(text: str) -> None:
            if text.lower() in ("y", "yes"):
                self.browser.save()

        self._ask(f"save {rows.fitted(name, 40).rstrip()}? [y/N] ", answered)

    def _diff(self) -> None:
        if self.browser.changes:
            self.browser.compare(None)
        else:
            self._ask(_COMPARE, self.browser.compare)

    def _move(self, steps: int) -> None:
        if output := self.browser.output:
            self._scroll = max(min(self._scroll + steps, len(output) - self._height // 2), 0)
        else:
            self._outline.move(steps)

    def _show(self, lines: list[str]) -> None:
        self.browser.output, self._scroll = lines, 0

    def _quit(self) -> None:
        if self.browser.work.waiting:
            self.browser.work.add(lambda: None, lambda _: self.app.exit())  # a save must finish
        else:
            self.app.exit()

    def _keys(self) -> KeyBindingsBase:
        browser, outline, keys = self.browser, self._outline, KeyBindings()
        is_asking = Condition(lambda: bool(self._question))
        is_reading = Condition(lambda: bool(browser.output)) & ~is_asking
        far = 1 << 30
        moves: dict[str, Callable[[], None]] = {
            "up k": lambda: self._move(-1),
            "down j": lambda: self._move(1),
            "pageup": lambda: self._move(-self._height),
            "pagedown": lambda: self._move(self._height),
            "home g": lambda: self._move(-far),
            "end G": lambda: self._move(far),
            ":": lambda: self._ask(":", self._run),
            "c-c": browser.cancel,
            "c-z": lambda: self.app.suspend_to_background(),
        }
        actions: dict[str, Callable[[], None]] = {
            "right l enter": outline.enter,
            "left h backspace": outline.leave,
            "tab": lambda: browser.cycle_view(1),
            "s-tab": lambda: browser.cycle_view(-1),
            "s": browser.cycle_order,
            "a": browser.toggle_hidden,
            "space": browser.mark,
            "/": lambda: self._ask("/", browser.search),
            "n": lambda: browser.next_match(1),
            "N": lambda: browser.next_match(-1),
            "c": browser.check,
            "=": self._diff,
            "d delete": browser.delete,
            "r": self._rename,
            "u": lambda: browser.step("undo"),
            "U": lambda: browser.step("redo"),
            "w": self._save,
            "?": lambda: self._show(_HELP.split("\n")),
            "q": self._quit,
        }

        def press(action: Callable[[], None], _: KeyPressEvent) -> None:
            browser.say("")
            action()

        for table, when in (
            (moves, ~is_asking),
            (actions, ~is_asking & ~is_reading),
            ({"q escape enter": lambda: self._show([])}, is_reading),
            ({"escape c-c": self._stop_asking}, is_asking),
        ):
            for names, action in table.items():
                for name in names.split():
                    keys.add(name, filter=when, eager=True)(partial(press, action))
        keys.add("tab", filter=is_asking)(lambda _: None)
        completes = Condition(lambda: self._question in _COMPLETED)
        tab = ConditionalKeyBindings(completion_keys(self._completer), completes)
        return merge_key_bindings([keys, tab])

    def _run(self, line: str) -> None:
        self._show([])
        self.browser.run(line, self._width)


def browse(interpreter: Interpreter, path: str) -> None:
    """Show the browser until it is left. It borrows the interpreter's place in the session."""
    attachment = interpreter.attachment
    screen = Screen(interpreter, path)
    browser = screen.browser
    before = attachment.on_event, attachment.on_notice, attachment.progress, attachment.directory
    attachment.on_event = lambda *event: screen.post(partial(browser.hear, *event))
    attachment.on_notice = browser.note
    attachment.progress = lambda report: screen.post(partial(browser.report, report))
    try:
        screen.app.run()
    finally:
        browser.close()
        attachment.on_event, attachment.on_notice, attachment.progress = before[:3]
        attachment.directory = before[3]
        attachment.find_footing()
