"""The tree on the left: which directories are open, their rows, and the cursor."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from graftd_protocol import paths

Entry = dict[str, Any]
Order = Literal["size", "name", "change"]


class Listing(NamedTuple):
    """A directory's entries in natural order. A large one has only its first page for a while."""

    entries: list[Entry]
    total: int
    revision: int


def parent_of(path: str) -> str:
    return paths.spell(paths.parse(path)[:-1])


def lineage(path: str) -> Iterator[str]:
    """A path, and then each directory above it."""
    names = paths.parse(path)
    return (paths.spell(names[:depth]) for depth in range(len(names), -1, -1))


def weight_path(entry: Entry) -> str:
    """The path under which `diff` and `check` speak of an entry."""
    return str(entry.get("quantized", entry)["path"])


class Outline:
    """`fetch` lists a directory, or returns None if it cannot."""

    def __init__(self, top: str, fetch: Callable[[str], Listing | None]) -> None:
        self.top, self._fetch = top, fetch
        self.listings: dict[str, Listing] = {}
        self.opened: set[str] = set()
        self.marks: set[str] = set()
        self.order: Order = "size"
        self.changes: dict[str, float] | None = None  # in diff mode, the largest at or below a path
        self.rows: list[Entry] = []
        self.cursor = 0
        self._wanted: str | None = None  # where the cursor goes once that row is there

    @property
    def selected(self) -> Entry | None:
        return self.rows[self.cursor] if self.rows else None

    @property
    def revision(self) -> int | None:
        """That of the oldest listing on the screen, which an edit must not act beyond."""
        return min((listing.revision for listing in self.listings.values()), default=None)

    def _sorted(self, entries: list[Entry]) -> list[Entry]:
        if self.order == "change" and (changes := self.changes):
            return sorted(entries, key=lambda entry: -changes.get(weight_path(entry), -1))
        if self.order == "size":
            return sorted(entries, key=lambda entry: -entry.get("bytes", 0))
        return entries

    def _rows_of(self, directory: str, holders: set[str]) -> list[Entry]:
        if directory not in self.listings:
            if (listing := self._fetch(directory)) is None:
                return []
            self.listings[directory] = listing
        entries = self._sorted(self.listings[directory].entries)
        if directory not in holders:
            return entries
        rows = []
        for entry in entries:
            rows.append(entry)
            if entry["path"] in self.opened and entry["directory"]:
                rows += self._rows_of(entry["path"], holders)
        return rows

    def rebuild(self) -> None:
        """Lay the rows out again, and keep the cursor on its entry if that is still there."""
        here = self.selected and self.selected["path"]
        self.rows = self._rows_of(self.top, set(map(parent_of, self.opened)))
        places = [entry["path"] for entry in self.rows]
        if self._wanted in places:
            here, self._wanted = self._wanted, None
        self.cursor = places.index(here) if here in places else self.cursor
        self.cursor = max(min(self.cursor, len(places) - 1), 0)

    def open_lone_directories(self) -> None:
        """Lay the rows out, going down until there is something to choose from."""
        self.rebuild()
        while len(self.rows) == len(self.opened) + 1 and self.rows[-1]["directory"]:
            self.opened.add(self.rows[-1]["path"])
            self.rebuild()

    def move(self, steps: int) -> None:
        self.cursor, self._wanted = max(min(self.cursor + steps, len(self.rows) - 1), 0), None

    def reveal(self, path: str) -> None:
        """Open the directories above a path, and put the cursor on it."""
        above = list(lineage(path))[1:]
        self.top = self.top if self.top in above else "/"
        self.opened.update(above)
        self._wanted = path
        self.rebuild()

    def enter(self) -> None:
        """Open the selected directory, and step onto its first entry."""
        if (entry := self.selected) and entry["directory"]:
            self.opened.add(entry["path"])
            self.rebuild()
            self.move(1 if entry.get("children") else 0)

    def leave(self) -> None:
        """Close the selected directory, or else the one around it."""
        path = self.selected["path"] if self.selected else self.top
        path = path if path in self.opened or path == self.top else parent_of(path)
        if path == "/":
            return
        if path == self.top:
            self.top = parent_of(path)
        self.opened = {each for each in self.opened if path not in lineage(each)}
        shown = self.opened | {self.top}
        self.listings = {at: listing for at, listing in self.listings.items() if at in shown}
        self._wanted = path
        self.rebuild()

    def follow(self, groups: list[list[list[str]]]) -> None:
        """Keep the open directories and the cursor through an edit that moved things."""
        self.marks.clear()  # a marked name may now be another layer's
        for moves in groups:
            self.opened = {paths.follow(path, moves) for path in self.opened}
            self.top = paths.follow(self.top, moves)
            if here := self._wanted or (self.selected and self.selected["path"]):
                self._wanted = paths.follow(here, moves)

    def replace(self, listings: dict[str, Listing]) -> None:
        """Take new listings in place of all the old ones."""
        self.listings = listings
        while self.top != "/" and self.top not in listings:
            self.top = parent_of(self.top)
        self.rebuild()
