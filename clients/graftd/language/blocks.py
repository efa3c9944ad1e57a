"""The statements of several lines, where Python that is unfinished goes on in the next."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import TypeVar

    Item = TypeVar("Item")

_GOES_ON = r"$|[\s#]|(else|elif|except|finally)\b"


def wants_more(code: str) -> bool:
    """Whether Python's own prompt would ask for another line."""
    import codeop
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return codeop.compile_command(code) is None
        except (SyntaxError, ValueError, OverflowError, MemoryError, RecursionError):
            return False


def statements(
    lines: Iterable[str], split: Callable[[str], Iterable[Item]]
) -> Iterator[tuple[int, Item | tuple[str, bool]]]:
    """Give each statement with the number of its first line. `split` finds those of one line."""
    numbered = enumerate((line.rstrip("\r\n") for line in lines), 1)
    ahead = None
    while current := ahead or next(numbered, None):
        (number, line), ahead = current, None
        for item in split(line):
            match item:
                case tuple((str(code), bool(is_explicit))) if _begins_block(code, line):
                    block = [line[line.rfind(code) :]]
                    for ahead in numbered:
                        if not (
                            re.match(_GOES_ON, ahead[1]) or wants_more("\n".join([*block, ""]))
                        ):
                            break
                        block.append(ahead[1])
                    else:
                        ahead = None
                    yield number, ("\n".join(block).rstrip(), is_explicit)
                case _:
                    yield number, item


def _begins_block(code: str, line: str) -> bool:
    ends_the_line = line.rpartition(code)[2].lstrip()[:1] in ("", "#") if code else False
    return ends_the_line and wants_more(code + "\n")
