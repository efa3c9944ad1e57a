"""Find the nodes that a path or pattern names."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

from graftd_daemon.core import progress, tree
from graftd_daemon.core.limits import (
    MAX_BRACE_EXPANSIONS,
    MAX_DEPTH,
    MAX_KEY_SEGMENTS,
    MAX_PATH_CHARACTERS,
    MAX_TEXT_GROWTH,
)
from graftd_daemon.core.tensor import geometry
from graftd_daemon.core.tensor.derived import selected
from graftd_daemon.core.tensor.encoding import stand_in
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path

Found = TypeVar("Found")

_TOKEN = re.compile(r"\\.|.", re.DOTALL)
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})")
_LONGEST_GUESSED = 300  # difflib is quadratic


def _check_length(text: str) -> None:
    if len(text) > MAX_PATH_CHARACTERS:
        raise UsageError(f"a path or pattern is longer than {MAX_PATH_CHARACTERS:,} characters")


def has_wildcard(text: str) -> bool:
    _check_length(text)
    return ("*" in text or "?" in text) and not {"*", "?"}.isdisjoint(_TOKEN.findall(text))


def is_pattern(text: str) -> bool:
    return has_wildcard(text) or len(expand_braces(text)) > 1


def expand_braces(text: str) -> list[str]:
    _check_length(text)
    done, pending, made, task = [], [text], 0, progress.current()
    while pending:
        task.advance()
        text = pending.pop()
        group = _first_group(text) if "{" in text else None
        if group is None:
            done.append(text)
            continue
        start, end, choices = group
        if len(done) + len(pending) + len(choices) > MAX_BRACE_EXPANSIONS:
            raise UsageError(f"the braces make more than {MAX_BRACE_EXPANSIONS:,} paths")
        made += len(choices) * (len(text) - (end - start))
        if made > MAX_TEXT_GROWTH:
            raise UsageError(f"the braces make more than {MAX_TEXT_GROWTH:,} characters of paths")
        pending += [f"{text[:start]}{choice}{text[end:]}" for choice in reversed(choices)]
    return done


def _first_group(text: str) -> tuple[int, int, list[str] | range] | None:
    opened: list[list[int]] = []
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            opened.append([token.start()])
        elif token[0] == "," and opened:
            opened[-1].append(token.start())
        elif token[0] == "}" and opened:
            marks = [*opened.pop(), token.start()]
            choices = [text[left + 1 : right] for left, right in pairwise(marks)]
            if len(choices) > 1:
                ranged = ["{" + c + "}" if _RANGE.fullmatch(c) else c for c in choices]
                return marks[0], token.end(), ranged
            if bounds := _RANGE.fullmatch(choices[0]):
                first, last = int(bounds[1]), int(bounds[2])
                step = 1 if first <= last else -1
                numbers = range(first, last + step, step)
                width = len(bounds[1]) if bounds[1].startswith("0") else 0
                if width > 1 and len(numbers) <= MAX_BRACE_EXPANSIONS:
                    return marks[0], token.end(), [f"{number:0{width}}" for number in numbers]
                return marks[0], token.end(), numbers
    return None


@lru_cache(maxsize=256)
def glob(segment: str) -> re.Pattern[str]:
    """A regular expression for one name. Atomic groups keep many stars from backtracking."""
    first, *rest = (
        ".".join(re.escape(paths.unescape(piece)) for piece in paths.split(between, "?"))
        for between in paths.split(segment, "*")
    )
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else "") + r"\Z", re.DOTALL)


def _step(path: Path, node: Node, segment: str) -> Iterator[Located]:
    """Children that one segment names. A dotted segment may reach several levels down."""
    progress.current().advance()
    pieces = paths.split(segment, ".")
    if len(pieces) > 4 * MAX_KEY_SEGMENTS:
        pieces = [segment]
    for cut in range(len(pieces), 0, -1):
        head, tail = ".".join(pieces[:cut]), ".".join(pieces[cut:])
        if head == "**" and tail:
            found = list(descendants(path, node))
        elif has_wildcard(head):
            names = filter(glob(head).match, tree.listing(node))
            found = [((*path, name), node.children[name]) for name in names]
        else:
            name = paths.unescape(head)
            found = [((*path, name), node.children[name])] if name in node.children else []
        if cut < len(pieces):
            found = list(dict(below for match in found for below in _step(*match, tail)).items())
        yield from found
        if found and not has_wildcard(segment):
            return


def descendants(path: Path, node: Node) -> Iterator[Located]:
    task = progress.current()
    stack = [(path, node)]
    while stack:
        path, node = stack.pop()
        yield path, node
        if node.children:
            task.advance()
            stack += [((*path, name), node.children[name]) for name in tree.listing(node)[::-1]]


def _advance(root: Node, found: list[Located], segment: str) -> list[Located]:
    if segment in ("", "."):
        return found
    if segment == "..":
        matches = [(path[:-1], tree.get(root, path[:-1])) for path, _ in found]
    elif segment == "**":
        matches = [below for match in found for below in descendants(*match)]
    else:
        matches = [child for match in found for child in _step(*match, segment)]
    return list(dict(matches).items()) if len(matches) > 1 else matches


def _match(root: Node, text: str) -> list[Located]:
    found: list[Located] = [((), root)]
    segments = paths.split(text.rstrip("/") if text.endswith("**/") else text)
    for segment in segments:
        above, found = found, _advance(root, found, segment)
    if segments[-1] == "**":  # `a/**` is what lies below a
        starts = {path for path, _ in above}
        found = [match for match in found if match[0] not in starts]
    return found


def _missing(root: Node, text: str) -> NotFoundError:
    if has_wildcard(text):
        return NotFoundError(f"nothing matches {text}; `find --name` searches at any depth")
    import difflib

    found: list[Located] = [((), root)]
    for segment in paths.split(text):
        deeper = _advance(root, found, segment)
        if not deeper:
            path, node = found[0]
            names = list(node.children)[:5000] if len(segment) < _LONGEST_GUESSED else []
            for name in difflib.get_close_matches(paths.unescape(segment), names, 1):
                guess = paths.spell((*path, name))
                return NotFoundError(
                    f"{paths.printable(text)} does not exist; did you mean {guess}?"
                )
            break
        found = deeper
    return NotFoundError(
        f"{paths.printable(text)} does not exist; `ls {paths.spell(found[0][0])}` shows what does"
    )


def split_index(text: str) -> tuple[str, geometry.Index | None]:
    """Separate `PATH[2:4, 0]`."""
    _check_length(text)
    if not text.endswith("]") or paths.split(text, "]")[-1] or len(paths.split(text, "[")) < 2:
        return text, None
    *before, inside = paths.split(text, "[")
    for _ in range(2):  # the index may hold a list; with two, `parse_index` refuses it
        if before[1:] and inside.count("]") > inside.count("[") + 1:
            inside = f"{before.pop()}[{inside}"
    return "[".join(before), geometry.parse_index(inside[:-1])


def select(root: Node, text: str) -> list[Located]:
    """Every node that a path or pattern names, in natural order. No match is an error."""
    if "::" in text and paths.split_file(text)[0] is not None:
        raise UsageError(
            f"{text} is in another checkpoint, which this command does not take; "
            "write \\:\\: if the colons are part of a name"
        )
    found: dict[Path, Node] = {}
    for choice in expand_braces(text):
        matches = _match(root, choice)
        if not matches and not has_wildcard(choice):
            if choice.endswith("]") and _match(root, paths.split(choice, "[")[0]):
                raise UsageError(f"{choice} is part of a tensor, and this command takes whole ones")
            raise _missing(root, choice)
        found.update(matches)
    if not found:
        raise _missing(root, text)
    return list(found.items())


def select_parts(root: Node, text: str) -> list[Located]:
    """Like `select`, and `PATH[2:4, 0]` gives that view of each tensor."""
    if text.endswith("]") and _match(root, text):
        return select(root, text)
    plain, index = split_index(text)
    found = select(root, plain)
    if index is None:
        return found
    views = []
    for path, node in found:
        tensor = stand_in(node.value) if isinstance(node.value, Encoded) else node.value
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{paths.spell(path)} is not a dense tensor, so it takes no index")
        views.append((path, Node(selected(tensor, index))))
    return views


def select_one(root: Node, text: str) -> Located:
    return only(select(root, text), text)


def only(found: list[Found], text: str) -> Found:
    if len(found) > 1:
        raise UsageError(f"{text} matches {len(found):,} nodes, and this needs one")
    return found[0]


def outermost(found: list[Located]) -> list[Located]:
    """Drop repeated matches, and those that lie below another."""
    nodes = dict(found)
    depths = {len(path) for path in nodes}
    return [
        (path, node)
        for path, node in nodes.items()
        if not any(depth < len(path) and path[:depth] in nodes for depth in depths)
    ]


def select_tensors(root: Node, text: str) -> list[tuple[Path, AnyTensor]]:
    """Every tensor at or below what a pattern names."""
    matches = outermost(select_parts(root, text))
    return [found for path, node in matches for found in tree.tensors(node, path)]


def destination(root: Node, text: str) -> Path:
    """The path that a name would have. It need not exist, and new names split at dots."""
    if has_wildcard(text) or len(choices := expand_braces(text)) > 1:
        return select_one(root, text)[0]
    if paths.split_file(text)[0] is not None:
        raise UsageError(f"{text} is in another checkpoint; open that one to change it")
    path: Path = ()
    for segment in paths.split(choices[0]):
        node = tree.find(root, path)
        if segment in ("", ".", ".."):
            path = path[:-1] if segment == ".." else path
        elif node is not None and (matches := list(_step(path, node, segment))):
            path = matches[0][0]
        else:
            path = _extend(root, path, segment)
    if len(path) > MAX_DEPTH // 2:
        raise UsageError(f"the path is more than {MAX_DEPTH // 2:,} levels deep")
    return path


def _extend(root: Node, path: Path, segment: str) -> Path:
    pieces = [paths.unescape(piece) for piece in paths.split(segment, ".")]
    if not all(pieces):
        return (*path, ".".join(pieces))
    while len(pieces) > 1 and tree.find(root, (*path, pieces[0])) is not None:
        path = (*path, pieces.pop(0))
    container = tree.owner(root, (*path, pieces[0]))[1].value
    if isinstance(container, Container) and container.separator == ".":
        return (*path, *pieces)
    return (*path, ".".join(pieces))
