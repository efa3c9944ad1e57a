"""The linear layers and experts of a built model, with their stored keys."""

from contextlib import suppress
from typing import Any

import torch

from graftd_daemon.models.hf.helper import description
from graftd_daemon.models.hf.linear_layers import LinearLayer


def linears_of(model: Any) -> list[LinearLayer]:
    found = []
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
