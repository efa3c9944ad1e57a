"""The modules that a quantizing loader replaces, which transformers names for itself."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from graftd_daemon.models.hf import architecture
from graftd_daemon.models.hf.helper.process import Request


class LinearLayer(msgspec.Struct, frozen=True):
    name: str  # in the loaded model, which is how a quantization config names it
    stored: list[str]  # the keys of its weights: one, or one for each matrix of its experts
    is_head: bool
    is_transposed: bool = False  # GPT-2's Conv1D, whose weight is [inputs, outputs]


class ListLinearLayers(Request[list[LinearLayer]], frozen=True):
    config: str

    def answer(self, descriptors: Sequence[int]) -> list[LinearLayer]:
        from graftd_daemon.models.hf.helper import linears, meta_model

        return linears.linears_of(meta_model.build(self.config))


def linear_layers(config: Mapping[str, object]) -> list[LinearLayer]:
    """List a config's linear layers and experts, or raise `UnknownArchitectureError`."""
    return _ask(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))


@lru_cache(maxsize=4)
def _ask(config: str) -> list[LinearLayer]:
    return architecture.ask(ListLinearLayers(config))
