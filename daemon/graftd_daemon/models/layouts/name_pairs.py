"""A user's list of old and new names, for keys or for the modules above them."""

import json
import re
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.models.key_match import Key, Shapes
from graftd_daemon.models.layouts.table import Table, Weight, put, spell
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_ARROW = re.compile(r"-+>|=>|→|:(?=[\s\"']|$)")
_NAME = re.compile(r"[\"“]([^\"”]*)[\"”]|['‘`]([^'’`]*)['’`]|([^\s,;=|(){}\[\]]+)")  # noqa: RUF001


class Line(NamedTuple):
    place: str  # for a message
    names: list[Key]


def _key(name: str) -> Key:
    return tuple(re.split(r"[./]", name.strip().strip("./")))


def parse(text: str, file: str) -> list[Line]:
    """Split a file into lines of names. Which of them are headings is decided by the keys."""
    try:
        items = json.loads(text, object_pairs_hook=list)
        return [Line(f"{file}, entry {n}", [*map(_key, row)]) for n, row in enumerate(items, 1)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass  # it is not JSON, or no table of strings
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        found = _NAME.findall(_ARROW.sub(" ", re.split(r"(?:^|\s)#", line)[0]))
        names = [name for groups in found if (name := "".join(groups)).strip(" -\ufeff\x1a")]
        if names:
            lines.append(Line(f"{file}, line {number}", list(map(_key, names))))
    return lines


def _stars(pattern: Key, key: Key) -> list[str] | None:
    """What each `*` of a pattern stands for, if the pattern matches the start of a key."""
    found = []
    for part, name in zip(pattern, key, strict=False):
        start, star, end = part.partition("*")
        if star and name.startswith(start) and name[len(start) :].endswith(end):
            found.append(name[len(start) : len(name) - len(end)])
        elif part != name:
            return None
    return found if len(pattern) <= len(key) else None


def _filled(pattern: Key, stars: list[str]) -> Key:
    rest = iter(stars)
    return tuple(part.replace("*", next(rest)) if "*" in part else part for part in pattern)


class _Index:
    """Keys by how their names start, so that a line for each of many keys stays quick."""

    def __init__(self, names: list[tuple[Key, Key]]) -> None:
        self._below: dict[Key, list[tuple[Key, Key]]] = {}
        for name, key in names:
            for length in range(len(name) + 1):
                self._below.setdefault(name[:length], []).append((name, key))

    def find(self, pattern: Key) -> list[tuple[Key, Key, list[str]]]:
        progress.current().advance()
        plain = next((n for n, part in enumerate(pattern) if "*" in part), len(pattern))
        found = self._below.get(pattern[:plain], [])
        return [(name, key, s) for name, key in found if (s := _stars(pattern, name)) is not None]


def _stored_names(weight: Weight, top: Path) -> list[Key]:
    """A weight's name before it was converted: from the model, and from the file's root."""
    [source, *others] = weight.sources
    return [] if others else [_key(".".join(source[len(top) :])), _key(".".join(source))]


def _renamed(table: Table, lines: list[Line], wanted: Shapes, top: Path) -> dict[Key, Key]:
    names = [(n, key) for key, w in table.items() for n in {key, *_stored_names(w, top)}]
    own, theirs = _Index(names), _Index([(key, key) for key in wanted])
    headings, has_begun = [], False
    best: dict[Key, tuple[int, Key, str]] = {}  # the line with the longest old name wins
    for place, (old, *rest) in lines:
        if not has_begun and not any(own.find(n) or theirs.find(n) for n in (old, *rest)):
            headings.append(place)
            continue
        has_begun = True
        if len(rest) != 1:
            raise UsageError(f"{place}: expected an old and a new name, and found {len(rest) + 1}")
        [new], found = rest, own.find(old)
        stars = [[part.count("*") for part in name if "*" in part] for name in (old, new)]
        if stars[0] != stars[1] or set(stars[0]) - {1}:
            raise UsageError(f"{place}: both names need as many *, and at most one between dots")
        if not found and own.find(new) and theirs.find(old):
            raise UsageError(
                f"{place}: the checkpoint's name must come first, then the reference's"
            )
        if not theirs.find(new):
            raise UsageError(f"{place}: the reference has no {spell(new)}")
        if not found and not own.find(new):  # else it was renamed before
            raise UsageError(f"{place}: this checkpoint has no {spell(old)}")
        for name, key, values in found:
            below = name[len(old) :]
            if below and name != key:  # a module's variable keeps its converted name
                below = (*below[: -2 if below[-2:-1] == ("vars",) else -1], key[-1])
            line = len(name) - len(old), _filled(new, values) + below, place
            earlier = best.setdefault(key, line)
            if earlier[0] == line[0] and earlier[1] != line[1]:
                raise UsageError(f"{place}: {spell(name)} has another new name in {earlier[2]}")
            best[key] = min(earlier, line)
    if not has_begun:
        raise UsageError("the file of pairs names no key of this checkpoint or of the reference")
    if headings:
        progress.notice(f"taken for a heading, since it names no key: {listed(headings, 3)}")
    return {key: new for key, (_, new, _) in best.items() if new != key}


def apply(table: Table, lines: list[Line], wanted: Shapes, top: Path) -> Table:
    """Rename the weights that the lines name, all at once, so that names may swap."""
    renamed, result = _renamed(table, lines, wanted, top), Table()
    for key, weight in table.items():
        put(result, renamed.get(key, key), weight.because("paired") if key in renamed else weight)
    return result
