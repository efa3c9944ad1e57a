"""Split a line into statements and words.

Quotes only group, and are removed. Backslashes are kept, since patterns act on them later: that
is what makes a line mean the same when a system shell has already split it into arguments.
"""

from __future__ import annotations

from graftd_protocol import paths
from graftd_protocol.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterator

# Words, or Python source; the flag tells a `py` line from one that may be a mistyped command.
Statement = list[str] | tuple[str, bool]


def scan(line: str, start: int = 0) -> tuple[list[tuple[int, str]], int, str]:
    """The words up to a `;` or a comment with where each starts, the end, and any open quote."""
    words: list[tuple[int, str]] = []
    begin, word, quote, position = -1, "", "", start
    while position < len(line):
        character = line[position]
        if not quote and (character == ";" or (character == "#" and begin < 0)):
            break
        if not quote and character.isspace():
            words += [(begin, word)] * (begin >= 0)
            begin, word = -1, ""
        else:
            begin = position if begin < 0 else begin
            if character == "\\":
                word += line[position : position + 2]
                position += 1
            elif character == quote or (not quote and character in "'\""):
                quote = "" if quote else character
            else:
                word += character
        position += 1
    return words + [(begin, word)] * (begin >= 0), min(position, len(line)), quote


def _is_command(words: list[tuple[int, str]], commands: Container[str]) -> bool:
    """`shape = weight.shape` is Python, although `shape` is a command."""
    is_assignment = len(words) > 2 and words[1][1] in ("=", "+=", "-=", "*=", "/=")
    return bool(words) and words[0][1] in commands and not is_assignment


def statements(line: str, commands: Container[str]) -> Iterator[Statement]:
    position = 0
    while position < len(line):
        words, end, quote = scan(line, position)
        if words and words[0][1] == "py":
            yield line[words[0][0] :].partition("py")[2].strip(), True
            return
        if _is_command(words, commands):
            if quote:
                raise UsageError(f"the quote {quote} is not closed")
            yield [word for _, word in words]
        elif words:
            while line[end : end + 1] == ";" and words[0][1] not in ("y", "n"):
                following, later, _ = scan(line, end + 1)
                if _is_command(following, commands):
                    break
                end = later
            yield line[words[0][0] : end].strip(), False
        if line[end : end + 1] == "#":
            return
        position = end + 1


def from_arguments(arguments: list[str], commands: Container[str]) -> Statement:
    if arguments[0] == "py":
        return " ".join(arguments[1:]), True
    if _is_command(list(enumerate(arguments)), commands):
        return arguments
    return " ".join(arguments), False


def rejoin_brackets(words: list[str]) -> list[str]:
    """`w[2:4, 0]` is one word without quotes."""
    joined: list[str] = []
    pending: list[str] = []
    for word in words:
        pending.append(word)
        text = " ".join(pending)
        if len(paths.split(text, "[")) <= len(paths.split(text, "]")):
            joined.append(text)
            pending = []
    return joined + pending
