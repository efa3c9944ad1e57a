"""How the records of version 1 journals that have changed, or are gone, become today's.

Each function takes the old record's fields, already decoded, under their old names.
"""

from collections.abc import Callable
from typing import Any

from graftd_daemon.compute.expression import operand
from graftd_daemon.compute.map import Map, map_of
from graftd_daemon.compute.merges.linear import Linear
from graftd_daemon.compute.merges.merge import Merge
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.derived import side_by_side
from graftd_daemon.core.tensor.encoding import Encoding
from graftd_daemon.core.tensor.tensor import Encoded, Shape, Tensor
from graftd_daemon.core.tensor.tiled import Tiled
from graftd_daemon.encodings.ggml import GgmlBlocks
from graftd_daemon.encodings.sparse import Sparse
from graftd_daemon.encodings.torch_quantized import TorchQuantized

Extents = tuple[tuple[int, int], ...]  # a start and a length for each axis; -1 is all of it

_DECODERS: dict[str, Encoding] = {
    "gguf": GgmlBlocks(),
    "quantized": TorchQuantized(),
    **{f"sparse_{layout}": Sparse() for layout in ("coo", "csr", "csc", "bsr", "bsc")},
}


def _encoded(**fields: Any) -> Encoded:
    return Encoded(**{"decoder": _DECODERS.get(fields["encoding"]), **fields})


def _converted(nbytes: int, source: Data, source_dtype: str, dtype: str, label: str) -> Data:
    return Map(nbytes, operand(0), (source,), (source_dtype,), dtype, label)


def _averaged(nbytes: int, tensors: tuple[Tensor, ...], weights: tuple[float, ...]) -> Data:
    return map_of(Linear(weights).expression(tensors[0].dtype, ()), tensors, tensors[0].dtype)


def _sliced(
    nbytes: int, item_size: int, shape: Shape, slices: tuple[tuple[Extents, Data], ...]
) -> Data:
    from graftd_daemon.formats.tensorflow.slices import SliceBytes, tile_of

    pieces = (SliceBytes(data.nbytes, data, extents) for extents, data in slices)
    return Tiled(nbytes, item_size, shape, tuple(tile_of(p, shape, "") for p in pieces), True)


MIGRATIONS: dict[str, Callable[..., object]] = {
    "Encoded": _encoded,
    "Converted": _converted,
    "Average": lambda operands, weights: Merge(operands, Linear(weights)),
    "Averaged": _averaged,
    "Interleaved": lambda nbytes, pieces, rows: side_by_side(pieces, 1, rows),
    # Only an empty one, without chunks, could be in a journal.
    "Sharded": lambda nbytes, name, dtype, shape, chunks: Tiled(nbytes, 1, shape, (), True),
    "SlicedVariable": _sliced,
    "VariableSlice": lambda extents, data: (extents, data),
}
