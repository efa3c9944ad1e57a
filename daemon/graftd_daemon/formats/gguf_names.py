"""The names of a split GGUF model's files. `m-*-of-00003.gguf` stands for all three of them."""

import os
import re

from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import Candidate

_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)\Z")
_WHOLE = re.compile(r"(.*)-\*(-of-(\d{5})\.gguf)", re.DOTALL)


def whole(path: str) -> str | None:
    """The path that names the model of which this file is a part."""
    return _PART.sub(r"-*\1", path) if _PART.search(path) else None


def parts_of(path: str) -> list[str]:
    """The files that the path of a whole model names. Any other path has none."""
    if os.path.lexists(path) or not (match := _WHOLE.fullmatch(path)):
        return []
    return [f"{match[1]}-{number + 1:05}{match[2]}" for number in range(int(match[3]))]


def claims(candidate: Candidate) -> bool:
    if parts := parts_of(candidate.path):
        return any(candidate.beside(part).exists for part in parts)
    return signatures.gguf(candidate)
