"""The modules that a quantizing loader replaces, which transformers names for itself."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
        import torch

        from graftd_daemon.models.hf.helper import description, meta_model

        model, found = meta_model.build(self.config), []
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        head = model.get_output_embeddings()
        for name, module in model.named_modules():
            is_transposed = type(module).__name__ == "Conv1D"
            if is_transposed or type(module) is torch.nn.Linear or name.endswith(".experts"):
                own = module.named_parameters(name, recurse=False)
                weights, stored = {k: w for k, w in own if not k.endswith("bias")}, []
                with suppress(Exception):  # it is stored fused with another module's
                    stored = list(description.stored_shapes(model, weights))
                if weights:
                    is_head = module is head or "." not in name or not tied.isdisjoint(weights)
                    found.append(LinearLayer(name, stored, is_head, is_transposed))
        return found


def linear_layers(config: Mapping[str, object]) -> list[LinearLayer]:
    """List a config's linear layers and experts, or raise `UnknownArchitectureError`."""
    return _ask(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))


@lru_cache(maxsize=4)
def _ask(config: str) -> list[LinearLayer]:
    return architecture.ask(ListLinearLayers(config))
