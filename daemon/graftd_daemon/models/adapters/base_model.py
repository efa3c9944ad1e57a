"""`BaseModel`: the weights that an adapter may name, and the stored tensors that hold them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graftd_daemon.models.hf.architecture import Shapes, UnknownArchitectureError
from graftd_daemon.models.hf.loaded_weights import Piece, Weight, loaded_weights


class BaseModel(NamedTuple):
    weights: dict[str, Weight]  # by their names once loaded, or as stored if those are unknown
    spellings: dict[str, Weight]  # the same, and by every other name that means one
    unknown: str = ""  # why transformers could not say what it loads


def as_stored(shapes: Shapes) -> dict[str, Weight]:
    return {key: Weight(shape, (Piece(key),)) for key, shape in shapes.items()}


def base_model(
    config: dict[str, Any] | None, shapes: Shapes, names: Sequence[str] = ()
) -> BaseModel:
    """Describe stored tensors as a model. `names` are an adapter's, which may be older ones."""
    stored = as_stored(shapes)
    if not config:
        return BaseModel(stored, stored, "there is no config")
    try:
        loaded = loaded_weights(config, shapes, names)
    except UnknownArchitectureError as error:
        return BaseModel(stored, stored, str(error))
    for weight in loaded.weights.values():
        if weight.obstacle or not weight.pieces[0].spans:
            stored |= {piece.key: weight for piece in weight.pieces}
    older = {
        old: loaded.weights[new] for old, new in loaded.renamed.items() if new in loaded.weights
    }
    return BaseModel(loaded.weights, stored | older | loaded.weights)
