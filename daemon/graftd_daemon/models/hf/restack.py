"""Ask transformers for the config under which moved layers compute what they did before."""

from collections.abc import Sequence
from typing import Any

import msgspec

from graftd_daemon.models.hf.helper.process import Request


class Moves(msgspec.Struct, frozen=True):
    """What an edit did to one stack of layers."""

    stack: str  # what precedes the layer number in stored keys
    old_count: int
    sources: list[int]  # for each place, the layer that it was before the edit, or the nearest
    strangers: list[int]  # the places whose layers were not in the stack before the edit
    saved: dict[int, int]  # for each place whose layer is in the saved file, its number there


class Outcome(msgspec.Struct, frozen=True):
    settings: list[tuple[tuple[str, ...], Any]]
    differences: list[str]  # how the model of the new config still differs; empty if it does not
    doubts: list[str]  # settings that name layers in a way that no build can confirm
    loads: bool = True


class Restack(Request[Outcome], frozen=True):
    config: str
    saved_config: str
    moves: list[Moves]

    def answer(self, descriptors: Sequence[int]) -> Outcome:
        from graftd_daemon.models.hf.helper import config_search

        return config_search.search(self)
