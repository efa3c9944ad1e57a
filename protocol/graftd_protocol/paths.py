"""How a node's path is spelled.

A path is a tuple of names. Its printed form joins them with `/` and puts a backslash before
anything that the command line or a pattern would act on, so it can always be pasted back.
"""

import re

Path = tuple[str, ...]

_SPECIAL = frozenset("\\/*?[]{},'\"; ")
_PLAIN = re.compile(r"\w[\w.-]*\Z", re.ASCII).match
_PLAIN_PATH = re.compile(r"(?:/\w[\w.-]*)+\Z", re.ASCII).match
_ESCAPE = r"(?s)\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)"


def _code(character: str) -> str:
    point = ord(character)
    if point < 0x100:
        return f"\\x{point:02x}"
    return f"\\u{point:04x}" if point < 0x10000 else f"\\U{point:08x}"


def printable(text: str) -> str:
    """Escape the characters that are not printable, so that text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _code(c) for c in text)


def escape(name: str) -> str:
    if _PLAIN(name):
        return name
    text = printable("".join("\\" + c if c in _SPECIAL else c for c in name))
    text = text.replace("::", ":\\:").replace("::", ":\\:")
    return "\\" + text if name in (".", "..") or name.startswith(("-", "#")) else text


def unescape(text: str) -> str:
    if "\\" not in text:
        return text
    return re.sub(_ESCAPE, lambda m: m[1] if len(m[1]) == 1 else chr(int(m[1][1:], 16)), text)


def spell(path: Path) -> str:
    text = "/" + "/".join(path)
    if _PLAIN_PATH(text) and text.count("/") == len(path):
        return text
    return "/" + "/".join(map(escape, path))


def child(parent: str, name: str) -> str:
    """The printed path of a node, given its parent's."""
    return join(parent, escape(name))


def split(text: str, separator: str = "/") -> list[str]:
    """Split where the separator is not escaped. The pieces keep their backslashes."""
    if "\\" not in text:
        return text.split(separator)
    pieces, start, position = [], 0, 0
    while position < len(text):
        if text[position] == "\\":
            position += 2
        elif text.startswith(separator, position):
            pieces.append(text[start:position])
            start = position = position + len(separator)
        else:
            position += 1
    return [*pieces, text[start:]]


def parse(text: str) -> Path:
    """The names in a printed path. Patterns are not expanded."""
    return tuple(unescape(piece) for piece in split(text) if piece)


def join(directory: str, text: str) -> str:
    """Make a path absolute. The daemon resolves `..`, since `a.b/..` depends on the tree."""
    if text.startswith("/"):
        return text
    return ("/" if directory == "/" else directory + "/") + text


def split_file(text: str) -> tuple[str | None, str]:
    """Separate `FILE::PATH`. Colons inside an index, as in `w[::2]`, do not count."""
    file, *rest = split(text, "::")
    if not rest or len(split(file, "[")) > len(split(file, "]")):
        return None, text
    return file, "::".join(rest) or "/"


def follow(path: str, moves: list[list[str]]) -> str:
    """Where a printed path is after nodes moved, all at once, from one printed path to another."""
    for source, destination in sorted(moves, key=lambda move: -len(move[0])):
        if path == source or path.startswith(source + "/"):
            return destination + path[len(source) :]
    return path
