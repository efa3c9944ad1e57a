"""Any range of any graph of data equals NumPy's, and shared nodes never multiply the work."""

import pickle
import random
import zlib
from math import prod

import numpy as np
import pytest
from msgspec.structs import astuple

from graftd_daemon.core import progress
from graftd_daemon.core.edits.reshape import Reshape, Resize, Slice, Transpose
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import (
    Data,
    Wrapper,
    checksummed,
    inline,
    stream,
    swapped,
    walk,
)
from graftd_daemon.core.tensor.derived import concatenated, derived, pieces_of
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import dense
from graftd_daemon.core.tensor.tiled import Tile, any_overlap, tiled
from graftd_daemon.storage.sources import Crc32
from graftd_protocol.errors import CancelledError, ChecksumError


class Counted(Wrapper, frozen=True):
    reads: list

    def read_into(self, offset, out, context):
        self.reads.append(len(out))
        self.source.read_into(offset, out, context)


class Summed(Wrapper, frozen=True):
    crc: int

    def checksum(self):
        return Crc32(self.crc)


def summed(content, damaged=False):
    return Summed(len(content), inline(content), zlib.crc32(content) ^ damaged)


def random_cuts(rng, size):
    cuts = sorted(rng.randint(0, size) for _ in range(rng.randint(0, 3)))
    return list(zip([0, *cuts], [*cuts, size], strict=True))


def in_tiles(rng, array, damaged=False):
    """The array as a reader of shards gives it: cut along each axis, in any order."""
    boxes = [()]
    for size in array.shape:
        boxes = [(*box, slice(*cut)) for box in boxes for cut in random_cuts(rng, size)]
    rng.shuffle(boxes)
    tiles = []
    for box in boxes:
        part = array[box]
        source = summed(part.tobytes(), damaged and part.size > 0)
        damaged = damaged and not part.size
        tiles.append(Tile.of(source, tuple(cut.start for cut in box), part.shape))
    assert not any_overlap(tiles)
    return dense(tiled(array.itemsize, array.shape, tiles, True), array.dtype.name, array.shape)


def random_array(rng, dtype):
    shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 4)))
    return np.frombuffer(rng.randbytes(prod(shape) * dtype.itemsize), dtype).reshape(shape)


def byte_swapped(tensor):
    data = swapped(contents(tensor), np.dtype(tensor.dtype).itemsize)
    return derived(tensor, data, tensor.dtype, tensor.shape)


def edited(rng, tensor, array):
    """One random edit, made lazily and in NumPy."""
    axis, at = rng.randrange(array.ndim), ("w",)
    size = array.shape[axis]
    match rng.randrange(7):
        case 0:
            order = list(range(array.ndim))
            rng.shuffle(order)
            order = [1, 0] if array.ndim == 2 else order
            return Transpose((), tuple(order)).shaped(tensor, at), array.transpose(order)
        case 1:
            start, step = rng.randrange(size), rng.randint(1, 3)
            index = ", ".join([":"] * axis + [f"{start}::{step}"])
            kept = array.take(range(start, size, step), axis)
            return Slice((), index).shaped(tensor, at), kept
        case 2:
            return Reshape((), (size, -1)).shaped(tensor, at), array.reshape(size, -1)
        case 3:
            padding = [(0, 2 if other == axis else 0) for other in range(array.ndim)]
            return Resize((), size + 2, "zeros", axis).shaped(tensor, at), np.pad(array, padding)
        case 4:
            return byte_swapped(tensor), array.byteswap()
    cuts = random_cuts(rng, size)
    pieces = pieces_of(tensor, axis, [stop - start for start, stop in cuts])
    pairs = [(p, array.take(range(*cut), axis)) for p, cut in zip(pieces, cuts, strict=True)]
    pairs += [(byte_swapped(p), a.byteswap()) for p, a in rng.sample(pairs, array.size < 500)]
    rng.shuffle(pairs)
    return concatenated([p for p, _ in pairs], axis), np.concatenate([a for _, a in pairs], axis)


def random_graph(seed, damaged=False):
    rng = random.Random(seed)
    array = random_array(rng, np.dtype(rng.choice(["uint8", "int16", "int32", "int64"])))
    tensor = in_tiles(rng, array, damaged)
    for _ in range(rng.randint(0, 8)):
        tensor, array = edited(rng, tensor, array)
    return rng, tensor, array


def whole(data, context=None, chunk=4096):
    buffer = memoryview(bytearray(chunk))
    return b"".join(map(bytes, stream(data, "w", context or ReadContext(), buffer)))


def test_any_range_of_any_graph_equals_numpys():
    for seed in range(300):
        rng, tensor, array = random_graph(seed)
        data, expected, context = contents(tensor), array.tobytes(), ReadContext()
        assert tensor.shape == array.shape, seed
        assert whole(data, chunk=rng.randint(40, 400)) == expected, seed
        for _ in range(4):
            start, count = rng.randrange(len(expected)), rng.randint(0, len(expected))
            assert data.read(start, count, context) == expected[start : start + count], seed


def test_damage_beneath_any_graph_is_found_unless_checksums_are_ignored():
    for seed in range(100):
        _, tensor, array = random_graph(seed, damaged=True)
        with pytest.raises(ChecksumError):
            whole(contents(tensor))
        assert whole(contents(tensor), ReadContext(verify_checksums=False)) == array.tobytes()


def held_by(value):
    if isinstance(value, Data):
        return {value}
    fields = astuple(value) if isinstance(value, Stored) else value
    return set().union(*map(held_by, fields)) if isinstance(fields, tuple) else set()


def test_a_walk_gives_each_node_once_after_all_that_it_holds():
    for seed in range(50):
        seen = set()
        for data in walk(contents(random_graph(seed)[1])):
            assert data not in seen and held_by(astuple(data)) <= seen, seed
            seen.add(data)


def test_a_graph_is_plain_data():
    array = np.arange(24, dtype="int16").reshape(4, 6)
    left, right = pieces_of(dense(inline(array.tobytes()), "int16", (4, 6)), 1, [2, 4])
    data = contents(concatenated([right, left], 1))
    copy, context = pickle.loads(pickle.dumps((data, ReadContext(verify_checksums=False))))
    assert not context.verify_checksums and copy.read() == np.roll(array, 4, 1).tobytes()


def pruned(rounds, between):
    """Two columns at a time are cut out, as attention heads are."""
    array = np.arange(16 * 512, dtype="int32").reshape(16, 512)
    source = Counted(array.nbytes, inline(array.tobytes()), [])
    tensor = dense(source, "int32", array.shape)
    for number in range(rounds):
        left = 7 * number % (array.shape[1] - 3) + 1
        before, _, after = pieces_of(tensor, 1, [left, 2, array.shape[1] - left - 2])
        tensor = concatenated([between(before), after], 1)
        array = np.delete(array, [left, left + 1], 1)
    return contents(tensor), array, source.reads


def test_splits_and_concats_do_not_pile_up():
    data, array, reads = pruned(200, lambda tensor: tensor)
    assert data.read() == array.tobytes() and len(reads) == 1
    assert len(list(walk(data))) == 3


def test_a_source_is_read_once_through_a_chain_that_cannot_be_flattened():
    def opaque(tensor):
        data = contents(tensor)
        return derived(tensor, Wrapper(data.nbytes, data), tensor.dtype, tensor.shape)

    data, array, reads = pruned(40, opaque)
    assert data.read() == array.tobytes() and len(reads) <= 41


def doubled(times):
    data = summed(b"ab")
    for _ in range(times):
        data = tiled(1, (2,), [Tile((0,), (1,), data, 1, (1,)), Tile((1,), (1,), data, 0, (1,))])
    return data


def test_walks_are_linear_in_nodes_however_many_paths_there_are():
    data = doubled(3000)
    assert len(list(walk(data))) == 3002 and len(checksummed(data)) == 1


def test_a_walk_can_be_cancelled():
    task = progress.Task()
    task.cancelled = True
    with task.running(), pytest.raises(CancelledError):
        checksummed(doubled(10))


def test_tiles_overlap_exactly_when_some_element_is_in_two():
    rng = random.Random(0)
    for _ in range(500):
        counts, tiles = np.zeros((8, 8), int), []
        for _ in range(rng.randint(1, 4)):
            corner, shape = ((rng.randint(0, 4), rng.randint(0, 4)) for _ in range(2))
            tiles.append(Tile.of(inline(b""), corner, shape))
            counts[tiles[-1].index] += 1
        assert any_overlap(tiles) == (counts.max() > 1)
