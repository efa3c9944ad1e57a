"""GGUF's lists of tokens follow a resize of the token table, and other new shapes are reported."""

from collections.abc import Callable

from graftd_daemon.core import progress
from graftd_daemon.core.edits.change import Change, Put
from graftd_daemon.core.edits.conventions import Conventions
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.cursor import Cursor
from graftd_daemon.formats.gguf import metadata
from graftd_daemon.models import gguf, typed_values
from graftd_protocol import paths
from graftd_protocol.units import listed

_TABLE = ("token_embd", "weight")
_TOKENS = "tokenizer.ggml.tokens"
_UNUSED = 5  # a type of token that llama.cpp never makes from text
_FILLERS: dict[str, Callable[[int], str | float]] = {
    _TOKENS: lambda number: f"[PAD{number}]",
    "tokenizer.ggml.scores": lambda _: -1000.0,
    "tokenizer.ggml.token_type": lambda _: _UNUSED,
}


def tokens_of(root: Node) -> list[str]:
    node = metadata.entries_of(root).get(_TOKENS)
    if node and isinstance(array := node.value, metadata.GgufArray) and array.kind == "string":
        cursor = Cursor(array.data)
        return [metadata.text(cursor) for _ in range(array.length)]
    return list(map(str, short)) if isinstance(short := gguf.setting(root, _TOKENS), list) else []


def _follow_tokens(root: Node, rows: int, apply: Callable[[Change], Node]) -> None:
    entries = metadata.entries_of(root)
    new = {
        name: metadata.resized(entries[name], rows, filler)
        for name, filler in _FILLERS.items()
        if name in entries and metadata.is_array(entries[name])
    }
    if (size := f"{gguf.setting(root, 'general.architecture')}.vocab_size") in entries:
        new[size] = typed_values.like(entries[size], rows)
    for name, node in new.items():
        apply(Put((((metadata.NAME, name), node),), f"{rows:,} tokens"))
    if new:
        progress.notice(f"the metadata follows: {rows:,} tokens in {listed(list(new), 4)}")
    for name in entries:
        if name.endswith("_token_id") and (metadata.integer(entries, name) or 0) >= rows:
            progress.warn(f"{paths.printable(name)} is no longer a token; `set` it")


class GgufRules(Conventions, frozen=True, tag="GgufRules"):
    def follow_command(self, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
        if gguf.setting(root, "general.architecture") is None:
            return
        reshaped = {path: (old.shape, new.shape) for path, old, new in trail.reshaped(root)}
        if _TABLE in reshaped and all(isinstance(change, Resize) for change in trail.changes):
            _follow_tokens(root, reshaped[_TABLE][1][0], apply)
        elif reshaped:
            path, (old, new) = next(iter(reshaped.items()))
            progress.warn(
                f"the metadata is left as it is, though {paths.spell(path)} was {list(old)} and is "
                f"now {list(new)}; llama.cpp refuses a shape that its metadata does not give"
            )
