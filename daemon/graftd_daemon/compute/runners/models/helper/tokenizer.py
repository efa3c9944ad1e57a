"""A model's tokenizer, with the session's edits to its settings."""

import json
import os
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from graftd_daemon.compute.runners.models.helper.loader import Loaded, explained
from graftd_daemon.compute.runners.models.requests import Model
from graftd_daemon.core import progress
from graftd_protocol.errors import UsageError

_SETTINGS = "tokenizer_config.json"
Stamps = tuple[tuple[str, int, int], ...]


class NoTokenizerError(UsageError):
    pass


def _stamps(folder: str) -> Stamps:
    """Each file's name, time and size, so that a change to any is noticed."""
    with os.scandir(folder) as entries:
        files = [(entry.name, entry.stat()) for entry in entries if entry.is_file()]
    return tuple(sorted((name, stat.st_mtime_ns, stat.st_size) for name, stat in files))


def read_tokenizer(folder: str, settings: str | None, config: str | None) -> Any:
    """A folder's tokenizer, with this JSON in place of its two configs. None if it has none."""
    stamps = _stamps(folder)
    edited = {name: text for name, text in ((_SETTINGS, settings), ("config.json", config)) if text}
    with tempfile.TemporaryDirectory(prefix="graftd-tokenizer-") as view:
        for name, text in edited.items():
            Path(view, name).write_text(text)
        for name, _, _ in stamps:
            if name not in edited:
                os.symlink(os.path.join(folder, name), os.path.join(view, name))
        tokenizer = AutoTokenizer.from_pretrained(view, trust_remote_code=False)
    # Without its files, transformers gives a tokenizer that knows only the special tokens.
    needed = set(tokenizer.vocab_files_names.values()) - {_SETTINGS}
    is_empty = needed and not (needed | {"tokenizer.json"}) & {name for name, _, _ in stamps}
    return None if is_empty else tokenizer


@lru_cache(maxsize=4)
def _read(folder: str, stamps: Stamps, settings: str | None, config: str | None) -> Any:
    return read_tokenizer(folder, settings, config)


def tokenizer_of(spec: Model) -> Any:
    folder, config = spec.tokenizer_folder, None
    if folder == spec.folder:  # only these fields choose a tokenizer, so other edits keep it warm
        fields = json.loads(spec.config)
        config = json.dumps(
            {n: fields[n] for n in ("model_type", "tokenizer_class") if n in fields}
        )
    with explained(f"the tokenizer in {folder} cannot be read"):
        stamps = _stamps(folder)
        is_there = any("token" in name or "vocab" in name or "piece" in name for name, *_ in stamps)
        tokenizer = _read(folder, stamps, spec.tokenizer_config, config) if is_there else None
    if tokenizer is None:
        raise NoTokenizerError(f"{folder} has no tokenizer; give one with --tokenizer FOLDER")
    return tokenizer


def encode(tokenizer: Any, text: str) -> list[int]:
    with explained("the text cannot be tokenized"):
        ids: list[int] = tokenizer(text)["input_ids"]
    if tokenizer.unk_token_id not in (None, tokenizer.bos_token_id, tokenizer.eos_token_id) and (
        unknown := ids.count(tokenizer.unk_token_id)
    ):
        progress.notice(f"the tokenizer does not know {unknown:,} of the {len(ids):,} tokens")
    return ids


def check_range(model: Loaded, tokenizer: Any, ids: list[int], size: int) -> None:
    """Refuse a token that the model's table of `size` rows has no place for."""
    if ids and (token := max(ids)) >= size:
        raise UsageError(
            f"the text has token {token}, {tokenizer.decode([token])!r}, and "
            f"{model.spec.title} has only {size:,} tokens"
        )


def shared_tokenizer(before: Model, after: Model, text: str) -> Any:
    """The tokenizer of two models, which must agree on the text and on what their ids mean."""
    ours = tokenizer_of(after)
    try:
        theirs = tokenizer_of(before)
    except NoTokenizerError:
        progress.warn(f"{before.title} has no tokenizer, and is taken to share {after.title}'s")
        return ours
    if theirs is not ours:
        names = {index: token for token, index in ours.get_vocab().items()}
        is_renumbered = any(names.get(i, token) != token for token, i in theirs.get_vocab().items())
        if is_renumbered or encode(ours, text) != encode(theirs, text):
            raise UsageError(
                f"{before.title} and {after.title} have different tokenizers, so their "
                "predictions cannot be compared; `eval` each of them"
            )
    return ours
