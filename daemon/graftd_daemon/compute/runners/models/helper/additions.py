"""Add tokens to a tokenizer in memory, and find the settings that make a loader do the same."""

import json
from typing import Any

from graftd_daemon.compute.runners.models.helper.loader import explained
from graftd_daemon.compute.runners.models.helper.tokenizer import read_tokenizer
from graftd_daemon.compute.runners.models.new_tokens import Addition, AddTokens, NewToken
from graftd_daemon.models.hf.tokens import DECODER, OURS
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def _ids(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)
    return ids


def _settings(tokenizer: Any, old: dict[str, Any], added: list[NewToken], special: bool) -> Any:
    new: dict[str, Any] = {
        DECODER: {
            str(number): {field: getattr(token, field) for field in _FIELDS}
            for number, token in sorted(tokenizer.added_tokens_decoder.items())
        },
        OURS: [*old.get(OURS, ()), *(token.id for token in added)],
    }
    extra = [str(token) for token in tokenizer.extra_special_tokens]
    if special:
        extra += [token.content for token in added]
    # A loader that finds the decoder no longer reads special_tokens_map.json.
    if DECODER not in old:
        new |= {k: str(v) for k, v in tokenizer.special_tokens_map.items() if old.get(k) != v}
    if extra and (special or DECODER not in old):
        is_renamed = isinstance(names := old.get("extra_special_tokens"), list) and names
        new["extra_special_tokens" if is_renamed else "additional_special_tokens"] = extra
    return new


def _verify(tokenizer: Any, loaded: Any, added: list[NewToken]) -> None:
    """Refuse unless the tokenizer that loads from the new settings is the one in memory."""
    is_same = loaded.special_tokens_map == tokenizer.special_tokens_map
    if not is_same or loaded.get_vocab() != tokenizer.get_vocab():
        raise UsageError(f"{type(tokenizer).__name__} does not load tokens that are added to it")
    for token in added:
        if token.id not in _ids(loaded, token.content):
            raise UsageError(f"the tokenizer would not find {token.content!r} in a text")


def _echo(tokenizer: Any, text: str) -> str:
    return str(tokenizer.decode(_ids(tokenizer, text))).strip()


def _warnings(loaded: Any, intact: list[str]) -> list[str]:
    """What the new tokens break. `intact` are those whose text used to decode as it was."""
    found = []
    if garbled := [f"{t!r} as {_echo(loaded, t)!r}" for t in intact if _echo(loaded, t) != t]:
        found.append(f"the tokenizer now decodes {listed(garbled, 3)} in any text")
    if hasattr(loaded, "timestamp_ids"):
        found.append(
            f"{type(loaded).__name__} takes its last ids for timestamps, so decoding with "
            "timestamps or offsets will go wrong"
        )
    return found


def add(request: AddTokens) -> Addition:
    old = json.loads(request.tokenizer_config)
    with explained(f"the tokenizer in {request.folder} cannot take new tokens"):
        tokenizer = read_tokenizer(request.folder, request.tokenizer_config, request.config)
        if tokenizer is None:
            raise UsageError(f"{request.folder} has no tokenizer")
        before = tokenizer.get_vocab()
        known = {token: before[token] for token in request.tokens if token in before}
        # GPT-2's unknown token is its end of text, which is a piece like any other.
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
        pieces = {
            token: [number for number in _ids(tokenizer, token) if number not in unknown]
            for token in request.tokens
            if token not in known
        }
        if not pieces:
            return Addition([], known, "{}")
        intact = [token for token in pieces if _echo(tokenizer, token) == token]
        tokenizer.add_tokens(list(pieces), special_tokens=request.special)
        after, first = tokenizer.get_vocab(), max(before.values()) + 1
        added = [NewToken(token, first + n, pieces[token]) for n, token in enumerate(pieces)]
        if odd := next((each for each in added if after.get(each.content) != each.id), None):
            raise UsageError(
                f"the tokenizer does not give {odd.content!r} the next id, {odd.id}: it reads it "
                "as a token that it has, or its ids have gaps"
            )
        new = _settings(tokenizer, old, added, request.special)
        loaded = read_tokenizer(request.folder, json.dumps(old | new), request.config)
        _verify(tokenizer, loaded, added)
        return Addition(added, known, json.dumps(new), _warnings(loaded, intact))
