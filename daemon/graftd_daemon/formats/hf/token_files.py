"""The files that list a tokenizer's added tokens follow those that `add-tokens` put in its config.

They are too large to be in the tree. The config is, so undo reaches them too, even after a save.
"""

from typing import Any

from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.hf.reader import candidate_in, read_json
from graftd_daemon.models.hf import tokens
from graftd_protocol.errors import ConflictError, Error

Config = dict[str, Any]


def _missing(name: str, content: Any, config: Config) -> dict[int, Config]:
    """The added tokens that the config has and a file lacks, by id."""
    stored = {number: token for token, number in tokens.ids_in(name, content).items()}
    added = {int(number): token for number, token in config.get(tokens.DECODER, {}).items()}
    for number, token in tokens.ours(config).items():
        if stored.get(number, token) != token:
            raise ConflictError(
                f"{name} now gives id {number} to {stored[number]!r}; `undo` the new tokens, "
                "and add them again"
            )
    return {number: token for number, token in sorted(added.items()) if number not in stored}


def _updated(name: str, content: Any, config: Config, gone: set[int]) -> Any:
    if name == "tokenizer.json":
        kept = [token for token in content.get("added_tokens", ()) if token["id"] not in gone]
        content["added_tokens"] = kept
        kept += [{"id": n} | token for n, token in _missing(name, content, config).items()]
        return content
    content = {token: number for token, number in content.items() if number not in gone}
    ours, missing = tokens.ours(config), _missing(name, content, config)
    return content | {token["content"]: n for n, token in missing.items() if n in ours}


def updates(source: Checkpoint, before: Config, after: Config) -> dict[str, Any]:
    """The new JSON of each such file that the folder has, if the config's tokens have changed."""
    found, name = {}, "tokenizer_config.json"
    try:
        old, new = tokens.ours(before), tokens.ours(after)
        gone = {number for number, token in old.items() if new.get(number) != token}
        for name in ("tokenizer.json", "added_tokens.json") if old != new else ():
            if (file := candidate_in(source, name)) and file.is_optional_file:
                found[name] = _updated(name, read_json(file.file), after, gone)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"the added tokens in {name} cannot be read: {error!r}") from None
    return found
