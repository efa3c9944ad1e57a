"""What the browser knows and does. Every method runs on the keyboard's thread."""

import contextlib
import io
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from graftd.browser import details
from graftd.browser.changes import Changes
from graftd.browser.details import VIEWS, Page, View
from graftd.browser.lanes import Lane, Post
from graftd.browser.outline import Listing, Order, Outline, lineage, parent_of, weight_path
from graftd.language.interpreter import Interpreter
from graftd_protocol import paths
from graftd_protocol.errors import Error
from graftd_protocol.units import counted, format_size, listed

Json = dict[str, Any]

_FIRST_PAGE, _LATER_PAGE = 300, 5000
_MOST_MATCHES = 10_000


class Browser:
    """`message` is for the line above the keys, and `output` covers the panes until it is read."""

    def __init__(self, interpreter: Interpreter, path: str, post: Post) -> None:
        self.interpreter, self.attachment = interpreter, interpreter.attachment
        self.console, self.post = interpreter.console, post
        self.message, self.output, self.progress = ("", ""), list[str](), ""
        self.view: View = "histogram"
        self.pane: list[str] = []
        self.pane_size = 40, 20
        self.changes: Changes | None = None
        self.findings: dict[str, Json] = {}
        self.damaged: set[str] = set()
        self._other: Json | None = None  # in diff mode, what it compares with
        self._matches: list[str] = []
        self._match = 0
        self._shows_hidden = False
        self._notes: list[str] = []
        self._shown: object = None
        on_errors = self.fail, self.fail, self._fail_to_compare
        self._lanes = [Lane(self.attachment, post, on_error) for on_error in on_errors]
        self.work, self._lister, self._differ = self._lanes
        self._reader = Lane(self.attachment, post, self._fail_in_pane)
        entry = self.attachment.ask("browse", {"path": path})["entry"]
        top = entry["path"] if entry["directory"] else parent_of(entry["path"])
        self.outline = Outline(top, self._first_page)
        if entry["directory"]:
            self.outline.open_lone_directories()
        else:
            self.outline.reveal(entry["path"])

    def close(self) -> None:
        for lane in (*self._lanes, self._reader):
            lane.close()

    def say(self, text: str, style: str = "") -> None:
        self.message = text, style

    def fail(self, error: Exception) -> None:
        self._take_notes()
        self.progress = ""
        self.say(f"error: {error}", "ansired")

    def note(self, text: str) -> None:
        self._notes.append(f"note: {text}")

    def _take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def report(self, report: Json) -> None:
        share = f" {report['done'] / report['total']:.0%}" if report.get("total") else ""
        self.progress = "" if report["kind"] == "end" else report.get("title", "") + share

    # Listings

    def _list(self, directory: str, most: int | None) -> Listing | None:
        entries, params = list[Json](), {"path": directory, "long": True, "all": self._shows_hidden}
        with contextlib.suppress(Error):
            while True:
                page = {"offset": len(entries), "limit": most or _LATER_PAGE}
                found = self.attachment.peek("ls", params | page)
                if found["directory"] is None and directory != "/":  # a file may be one tensor
                    break
                entries += found["entries"]
                if most or not found["entries"] or len(entries) >= found["total"]:
                    return Listing(entries, found["total"], found["revision"])
        return None

    def _first_page(self, directory: str) -> Listing | None:
        listing = self._list(directory, _FIRST_PAGE)
        if listing and len(listing.entries) < listing.total:
            self.post(self.relist)
        return listing

    def relist(self) -> None:
        wanted = {self.outline.top, *self.outline.opened}

        def fetch() -> dict[str, Listing]:
            return {path: found for path in wanted if (found := self._list(path, None))}

        self._lister.replace(fetch, self.outline.replace)

    def hear(self, method: str, event: Json) -> None:
        """Follow a change to the session, whoever made it."""
        if method == "graftd/didChange":
            self.outline.follow(event["moves"])
            self.findings, self.damaged, self._matches = {}, set(), []
            if event.get("client") != self.attachment.client:
                self.say(f"[{event['author']}] {event['command']}", "ansicyan")
            self.relist()
            self._compare()
        elif method == "graftd/didChangeFile":
            self.say("the file has changed on disk; see `:help reload`", "ansiyellow")
        elif method in ("graftd/didClose", "disconnected"):
            self.say("the session has ended; any command, such as `:ls`, opens it again", "ansired")

    def toggle_hidden(self) -> None:
        self._shows_hidden = not self._shows_hidden
        self.relist()

    def cycle_order(self) -> None:
        orders: list[Order] = ["size", "name", "change"] if self.changes else ["size", "name"]
        self.outline.order = orders[(orders.index(self.outline.order) + 1) % len(orders)]
        self.outline.rebuild()

    def cycle_view(self, steps: int) -> None:
        self.view = VIEWS[(VIEWS.index(self.view) + steps) % len(VIEWS)]

    def mark(self) -> None:
        if entry := self.outline.selected:
            self.outline.marks ^= {entry["path"]}
            self.outline.move(1)

    # The pane

    def update_pane(self) -> None:
        """Start on the selected entry's details, unless they are shown or on their way."""
        entry, view = self.outline.selected, self.view
        state = entry, self.outline.revision, view, self.pane_size, self.changes, len(self.findings)
        if state == self._shown:
            return
        self._shown, page = state, Page(self.console, *self.pane_size)
        if entry is None:
            self.pane = []
            return
        remarks = self.changes.remarks(weight_path(entry)) if self.changes else []
        finding = self.findings.get(weight_path(entry), {})
        remarks += [(finding["message"], "red")] if finding else []
        details.heading(page, entry, remarks)
        self.pane = list(page.text)

        def ask(name: str, params: Json) -> Any:
            if self._shown is not state:
                raise Error("no longer wanted")
            return self.attachment.peek(name, params)

        fill = partial(details.body, page, ask, entry, view, finding.get("index") or [])
        self._reader.replace(fill, lambda _: setattr(self, "pane", page.text))

    def _fail_in_pane(self, error: Exception) -> None:
        page = Page(self.console, *self.pane_size)
        page.wrap(str(error), "dim")
        self.pane = self.pane + page.text

    # Commands

    def _do(self, name: str, params: Json, then: Callable[[Json], str]) -> None:
        def finish(result: Json) -> None:
            self.progress = ""
            self.say("\n".join([then(result), *self._take_notes()]))

        self.work.add(partial(self.attachment.ask, name, params), finish)

    def _edit(self, name: str, params: Json, done: str) -> None:
        """Make an edit, unless the session has moved on from what is on the screen."""
        params = params | {"ifRevision": self.outline.revision}
        self._do(name, params, lambda _: f"{done}; u undoes it")

    def delete(self) -> None:
        here = [self.outline.selected["path"]] if self.outline.selected else []
        if chosen := sorted(self.outline.marks) or here:
            self._edit("rm", {"paths": chosen}, f"removed {listed(chosen, 2)}")

    def rename(self, path: str, revision: int | None, name: str) -> None:
        def describe(result: Json) -> str:  # a directory of that name takes it in
            place = reduce(paths.follow, result["moves"], path)
            return f"moved {path} to {place}; u undoes it"

        target = paths.join(parent_of(path), name)
        if name and target != path:
            params = {"sources": [path], "destination": target, "ifRevision": revision}
            self._do("mv", params, describe)

    def step(self, name: str) -> None:
        """Undo or redo."""
        self._do(name, {}, lambda result: listed(result["effects"], 2))

    def save(self) -> None:
        def describe(result: Json) -> str:
            self.relist()
            file = self.console.disk_path(result["file"])
            return f"saved {file} ({format_size(result['bytes'])} written)"

        self._do("save", {}, describe)

    def search(self, text: str) -> None:
        def found(result: Json) -> str:
            self._matches, self._match = [entry["path"] for entry in result["entries"]], -1
            return self._next(1) if self._matches else f"nothing is named like {text}"

        name = text.strip("/").replace("/", ".")  # `find` matches the end of a dotted key
        if "*" not in name:
            name = f"*{name}" if "." in name else f"*{name}*"
        if text:
            self._do("find", {"name": name, "limit": _MOST_MATCHES}, found)

    def _next(self, steps: int) -> str:
        self._match = (self._match + steps) % len(self._matches)
        path = self._matches[self._match]
        self.outline.reveal(path)
        return f"{self._match + 1:,} of {len(self._matches):,}: {path}; n goes to the next"

    def next_match(self, steps: int) -> None:
        self.say(self._next(steps) if self._matches else "search with / or check with c first")

    def check(self) -> None:
        def found(result: Json) -> str:
            placed = [finding for finding in result["findings"] if finding.get("path")]
            placed.sort(key=lambda finding: finding["severity"] != "damage")
            self.findings = {finding["path"]: finding for finding in reversed(placed)}
            self.damaged = {above for path in self.findings for above in lineage(path)}
            self._matches = list(dict.fromkeys(finding["path"] for finding in placed))
            self._match = -1
            if not placed:
                return "\n".join(f["message"] for f in result["findings"]) or "no damage"
            self.view = "values" if placed[0].get("index") else self.view
            self._next(1)
            first = f"{placed[0]['path']}: {placed[0]['message']}"
            return f"{counted(len(result['findings']), 'finding')}; n goes to the next. {first}"

        self._do("check", {}, found)

    def compare(self, other: str | None) -> None:
        """Enter diff mode, against another checkpoint or, if that is empty, the saved one."""
        if other is None:
            self._differ.drop()
            self._other = self.changes = self.outline.changes = None
            self.outline.order, self._matches = "size", []
            self.outline.rebuild()
            return
        self._other = {"other": self.attachment.absolute("checkpoint", other)} if other else {}
        self.say("comparing... Ctrl-C cancels")
        self._compare()

    def _fail_to_compare(self, error: Exception) -> None:
        if self.changes:  # its figures are out of date
            self.compare(None)
        self._other = None
        self.fail(error)

    def cancel(self) -> None:
        (self.work if self.work.waiting else self._differ).interrupt()

    def _compare(self) -> None:
        def show(changes: Changes) -> None:
            if is_new := self.changes is None:
                self.outline.order = "change"
                steps = "n goes to the largest, and " if changes.ranking else ""
                self.say(f"{counted(changes.count, 'difference')}; {steps}= leaves this mode")
            if is_new or not self._matches:
                self._matches, self._match = changes.ranking, -1
            self.changes, self.outline.changes = changes, changes.sizes
            self.outline.rebuild()
            if is_new:
                self.outline.move(-self.outline.cursor)

        if (params := self._other) is not None:
            self._differ.replace(lambda: Changes(self.attachment.peek("diff", params)), show)

    def run(self, line: str, width: int) -> None:
        """Run a line as the shell would, in the directory of the selected entry."""
        entry, interpreter = self.outline.selected, self.interpreter
        directory = parent_of(entry["path"]) if entry else self.outline.top
        page = Page(self.console, width, self.pane_size[1])

        def execute() -> None:
            printed = io.StringIO()
            self.attachment.directory = directory
            # The terminal is the screen's: a note would garble it, and `input()` would take keys.
            usual = sys.stdin, sys.stdout, sys.stderr
            sys.stdin, sys.stdout, sys.stderr = io.StringIO(), printed, printed
            try:
                interpreter.execute_on(page, line)
            finally:
                sys.stdin, sys.stdout, sys.stderr = usual
            page.wrap(printed.getvalue())

        def show(_: None) -> None:
            self.progress, self.output = "", page.text
            self.say("\n".join(self._take_notes()))
            if self.attachment.directory != directory:
                self.outline.top = self.attachment.directory
            self.relist()

        self.work.add(execute, show)
