"""Split a line into statements and words.

Quotes only group, and are removed. Backslashes are kept, since patterns act on them later: that
is what makes a path mean the same when a system shell has already split the line into arguments.
A word that turns out to be free text is read by `text`.
"""

from __future__ import annotations

import re

from graftd_protocol import paths
from graftd_protocol.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterator

# Words, or Python source; the flag tells a `py` line from one that may be a mistyped command.
Statement = list[str] | tuple[str, bool]

# The escapes that the log writes into text: a doubled backslash, and a character's code.
TEXT_ESCAPE = r"\\(?:\\|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"


class Word(str):
    """A word of a line. `bare` lacks the backslashes that only guided the splitting."""

    bare: str

    def __new__(cls, typed: str, bare: str) -> Word:
        word = super().__new__(cls, typed)
        word.bare = bare
        return word


def _bare(word: str) -> str:
    return word.bare if isinstance(word, Word) else word


def text(word: str) -> str:
    """Read a word as free text: decode its escapes, and keep any other backslash."""
    if "\\" not in word:
        return str(word)
    return re.sub(TEXT_ESCAPE, lambda found: paths.unescape(found[0]), _bare(word))


def _is_syntax(character: str, quote: str, is_first: bool) -> bool:
    """Whether the line would act on this character, if no backslash came before it."""
    if quote:
        return character == quote
    return character.isspace() or character in set("'\";#[]") or (is_first and character == "-")


def scan(line: str, start: int = 0) -> tuple[list[tuple[int, str]], int, str]:
    """Read up to a `;` or a comment. Return (start, word) pairs, the end, and any open quote."""
    words: list[tuple[int, str]] = []
    begin, word, bare, quote, position = -1, "", "", "", start
    while position < len(line):
        character = line[position]
        if not quote and (character == ";" or (character == "#" and begin < 0)):
            break
        if not quote and character.isspace():
            if begin >= 0:
                words.append((begin, Word(word, bare)))
            begin, word, bare = -1, "", ""
        else:
            begin = position if begin < 0 else begin
            if character == "\\":
                pair = line[position : position + 2]
                bare += pair[1] if _is_syntax(pair[1:], quote, not word) else pair
                word += pair
                position += 1
            elif character == quote or (not quote and character in "'\""):
                quote = "" if quote else character
            else:
                word += character
                bare += character
        position += 1
    if begin >= 0:
        words.append((begin, Word(word, bare)))
    return words, min(position, len(line)), quote


def is_command(words: list[tuple[int, str]], commands: Container[str]) -> bool:
    """Whether the words are a command. `shape = weight.shape` is Python, and so is not."""
    is_assignment = len(words) > 2 and words[1][1] in ("=", "+=", "-=", "*=", "/=")
    return bool(words) and words[0][1] in commands and not is_assignment


def end_before_command(line: str, end: int, commands: Container[str]) -> int:
    """Move a statement's end past each `;` that no command follows."""
    while line[end : end + 1] == ";":
        following, later, _ = scan(line, end + 1)
        if is_command(following, commands):
            break
        end = later
    return end


def statements(line: str, commands: Container[str]) -> Iterator[Statement]:
    position = 0
    while position < len(line):
        words, end, quote = scan(line, position)
        if words and words[0][1] == "py":
            yield line[words[0][0] :].partition("py")[2].strip(), True
            return
        if is_command(words, commands):
            if quote:
                raise UsageError(f"the quote {quote} is not closed")
            yield [word for _, word in words]
        elif words:
            if words[0][1] not in ("y", "n"):
                end = end_before_command(line, end, commands)
            yield line[words[0][0] : end].strip(), False
        if line[end : end + 1] == "#":
            return
        position = end + 1


def from_arguments(arguments: list[str], commands: Container[str]) -> Statement:
    if arguments[0] == "py":
        return " ".join(arguments[1:]), True
    if is_command(list(enumerate(arguments)), commands):
        return arguments
    return " ".join(arguments), False


def operator_at(line: str, words: list[tuple[int, str]]) -> int | None:
    """Where the first argument that starts with an unquoted `|` or `>` is."""
    return next((start for start, _ in words[1:] if line[start] in "|>"), None)


def rejoin_brackets(words: list[str]) -> list[str]:
    """Join the words that a space inside brackets parted, as in `w[2:4, 0]`."""
    joined: list[str] = []
    pending: list[str] = []
    for word in words:
        pending.append(word)
        whole = " ".join(pending)
        if len(paths.split(whole, "[")) <= len(paths.split(whole, "]")):
            joined.append(Word(whole, " ".join(map(_bare, pending))))
            pending = []
    return joined + pending
