"""The request that adds tokens to a model's tokenizer, without writing its files."""

from collections.abc import Sequence

from msgspec import Struct

from graftd_daemon.models.hf.helper.process import Request


class NewToken(Struct):
    content: str
    id: int
    pieces: list[int]  # what the tokenizer made of it before, less what it did not know


class Addition(Struct):
    added: list[NewToken]  # with consecutive ids
    known: dict[str, int]  # the tokens that it had already
    settings: str  # the fields that the tokenizer's config must get, as JSON
    warnings: list[str] = []


class AddTokens(Request[Addition], frozen=True):
    """`config` and `tokenizer_config` are JSON, with the session's edits."""

    folder: str
    config: str
    tokenizer_config: str
    tokens: list[str]
    special: bool

    def answer(self, descriptors: Sequence[int]) -> Addition:
        from graftd_daemon.compute.runners.models.helper import additions

        return additions.add(self)
