"""Whether two checkpoints mean the same token by each row of their tables."""

import json
import os
from contextlib import suppress

from graftd_daemon.core import progress
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tree.keys import NotLiteralError
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import candidate_at
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf import settings, tokens, vocabulary
from graftd_protocol.errors import Error, FormatError, UsageError
from graftd_protocol.paths import Path

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def has_token_rows(path: Path) -> bool:
    return anatomy.is_token_table(path) or "token_embd" in path or vocabulary.looks_like_head(path)


def _content(source: Checkpoint, name: str) -> bytes | None:
    folder = source.model_folder()
    found = candidate_at(source.path).beside(os.path.join(folder, name)) if folder else None
    if not found or not found.is_optional_file:
        return None
    return found.file.extent().read(0, MAX_HEADER_BYTES)


def _ids(source: Checkpoint, root: Node) -> tokens.Ids:
    """A checkpoint's tokens, with those that its unsaved edits add. Empty if it lists none."""
    if pieces := source.gguf_tokens(root):
        return {piece: number for number, piece in enumerate(pieces)}
    ids: tokens.Ids = {}
    try:
        for name in tokens.FILES:
            if (content := _content(source, name)) is None:
                continue
            text = content.decode("utf-8-sig")
            if name.endswith(".txt"):
                ids |= tokens.ids_in(name, text.replace("\r\n", "\n").rstrip("\n").split("\n"))
            else:
                ids |= tokens.ids_in(name, json.loads(text))
            if name == "tokenizer.json":
                break  # the loader then reads none of the others
        name = settings.FILES[settings.TOKENIZER_CONFIG]
        added = (settings.value_of(root, settings.TOKENIZER_CONFIG) or {}).get(tokens.DECODER) or {}
        return ids and ids | {token["content"]: int(number) for number, token in added.items()}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"the tokens in {name} of {source.path} cannot be read: {error}"
        ) from None


def _model_file(source: Checkpoint) -> bytes | None:
    return next(filter(None, (_content(source, name) for name in _SENTENCEPIECE)), None)


def both_tokens(own: Checkpoint, root: Node, other: Checkpoint) -> tuple[tokens.Ids, tokens.Ids]:
    """The tokens of two checkpoints. Both are empty if the files are alike, or one has none."""

    def stored(source: Checkpoint, top: Node) -> list[object]:
        files = (_content(source, name) for name in tokens.FILES)
        return [*files, source.gguf_tokens(top), settings.value_of(top, settings.TOKENIZER_CONFIG)]

    with suppress(Error, NotLiteralError):  # no result needs them
        if stored(own, root) != stored(other, other.root):
            theirs = _ids(other, other.root)
            if theirs and (mine := _ids(own, root)):
                return mine, theirs
    return {}, {}


def warn_of_tokens(own: Checkpoint, root: Node, others: list[Checkpoint]) -> None:
    """Name the first checkpoint whose rows stand for other tokens."""
    for other in others:
        if difference := "; ".join(tokens.changes(*both_tokens(own, root, other))):
            progress.warn(f"{other.path} has another tokenizer than {own.path}: {difference}")
            return


def require_same_tokens(own: Checkpoint, root: Node, others: list[Checkpoint], force: bool) -> None:
    """Refuse checkpoints whose tokenizers differ, or with `force` warn of them."""
    sides = [(own, _ids(own, root)), *((other, _ids(other, other.root)) for other in others)]
    first, ids = next((side for side in sides if side[1]), sides[0])
    for other, theirs in sides:
        if other is first and theirs is ids:
            continue
        files = _model_file(first), _model_file(other)
        difference = "; ".join(tokens.changes(ids, theirs)) if ids and theirs else ""
        if not (ids and theirs):
            if all(files) and files[0] != files[1]:
                difference = "their SentencePiece models differ"
            elif not all(files) and (ids or any(files)):
                progress.notice(f"the tokens of {first.path} and {other.path} cannot be compared")
        if difference:
            text = f"{other.path} has another tokenizer than {first.path}: {difference}"
            if not force:
                raise UsageError(f"{text}. `-f` merges their rows anyway")
            progress.warn(text)
