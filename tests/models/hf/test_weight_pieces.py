"""The pieces of each loaded weight, held against what transformers' loader makes of real values."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from graftd_daemon.models.hf.helper import meta_model, weight_pieces
from support import architectures


def assembled(weight, stored):
    if not weight.pieces[0].spans:
        return stored[weight.pieces[0].key]
    whole = torch.full(weight.shape, torch.nan)
    for piece in weight.pieces:
        part, kept = stored[piece.key], [span for span in piece.spans if span.axis is not None]
        for span in kept:
            part = part.narrow(span.axis, span.stored_start, span.length)
        box = whole[tuple(span.loaded for span in piece.spans)]
        box.copy_(part.permute([span.axis for span in kept]).reshape(box.shape))
    return whole


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", architectures.chosen(per_family=1))
def test_the_pieces_make_up_what_the_loader_does(kind):
    if not architectures.save_tiny(kind, "m"):
        pytest.skip("it has no tiny model")
    stored = load_file("m/model.safetensors")
    shapes = {key: tuple(tensor.shape) for key, tensor in stored.items()}
    found = weight_pieces.trace(meta_model.build(Path("m/config.json").read_text()), shapes, [])
    loaded = architectures.model_class(kind).from_pretrained("m").state_dict()
    assert found.weights
    for name, weight in found.weights.items():
        if not weight.obstacle:
            ours = assembled(weight, stored).to(loaded[name].dtype)
            torch.testing.assert_close(ours, loaded[name], rtol=0, atol=0, equal_nan=True, msg=name)
