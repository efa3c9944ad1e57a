"""The tokens in a tokenizer's files, and how two sets of them differ."""

from typing import Any

from graftd_protocol.units import counted, listed

FILES = ("tokenizer.json", "vocab.json", "added_tokens.json", "vocab.txt")
DECODER = "added_tokens_decoder"  # of the tokenizer's config: each added token by its id
# Of the same config: the ids that `add-tokens` gave, which an undo takes out of the other files.
OURS = "tokens_added_by_graftd"

Ids = dict[str, int]


def ids_in(name: str, content: Any) -> Ids:
    """The id of each token in one of `FILES`, given as its JSON or as its lines."""
    if name == "vocab.txt":
        return {token: number for number, token in enumerate(content)}
    if name != "tokenizer.json":
        return dict(content)
    vocabulary = content["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model lists pieces with their scores
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in content.get("added_tokens", ())}
    return {**vocabulary, **added}


def ours(config: dict[str, Any]) -> dict[int, str]:
    """The tokens that `add-tokens` has put in a tokenizer's config, by id."""
    ids, decoder = config.get(OURS), config.get(DECODER)
    if not isinstance(ids, list) or not isinstance(decoder, dict):
        return {}
    found = ((number, decoder.get(str(number))) for number in ids if type(number) is int)
    return {number: str(token.get("content")) for number, token in found if isinstance(token, dict)}


def changes(before: Ids, after: Ids) -> list[str]:
    groups = {
        "added": [token for token in after if token not in before],
        "removed": [token for token in before if token not in after],
        "renumbered": [token for token in after if before.get(token, after[token]) != after[token]],
    }
    return [
        f"{counted(len(tokens), 'token')} {what} ({listed([repr(t)[:40] for t in tokens], 3)})"
        for what, tokens in groups.items()
        if tokens
    ]
