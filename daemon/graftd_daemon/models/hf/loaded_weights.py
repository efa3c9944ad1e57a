"""A model's weights as transformers has them once loaded, and where each of them is stored.

The loader renames, fuses, splits and transposes keys, and an adapter speaks of the result.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from graftd_daemon.models.hf import architecture
from graftd_daemon.models.hf.architecture import Shapes
from graftd_daemon.models.hf.helper.process import Request

# "parameter" belongs to any other module, and "unknown" to a model whose code graftd has not seen.
Kind = Literal["linear", "embedding", "convolution", "parameter", "unknown"]


class Span(msgspec.Struct, frozen=True, array_like=True):
    """A range along one axis of a loaded weight, and where that lies in a stored tensor."""

    start: int
    length: int
    axis: int | None  # None where the loader stacks tensors along a new axis
    stored_start: int = 0

    @property
    def loaded(self) -> slice:
        return slice(self.start, self.start + self.length)


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A box of a loaded weight that one stored key holds. With no spans, the two are the same."""

    key: str
    spans: tuple[Span, ...] = ()


class Weight(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    kind: Kind = "unknown"
    is_transposed: bool = False  # its matrices are [inputs, outputs]
    is_tied: bool = False
    obstacle: str = ""  # a step of the loader that graftd cannot follow; then spans are unknown


class LoadedWeights(msgspec.Struct, frozen=True):
    weights: dict[str, Weight]  # in the model's order, without those that are not stored
    renamed: dict[str, str]  # what the loader makes of the other names that were asked about


class ListWeights(Request[LoadedWeights], frozen=True):
    config: str
    shapes: Shapes
    names: list[str]

    def answer(self, descriptors: Sequence[int]) -> LoadedWeights:
        from graftd_daemon.models.hf.helper import meta_model, weight_pieces

        return weight_pieces.trace(meta_model.build(self.config), self.shapes, self.names)


def loaded_weights(
    config: Mapping[str, object], shapes: Shapes, names: Sequence[str] = ()
) -> LoadedWeights:
    """Follow stored keys into a config's model, or raise `UnknownArchitectureError`."""
    return architecture.ask(ListWeights(json.dumps(config), shapes, list(names)))
