"""The index of a large job, whose repeated records are taken whole."""

import pickle
import random

import pytest
import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from graftd_daemon.core.tensor.data import inline
from graftd_daemon.formats.torch.dcp import index, records


def gathered(seed, ranks=150, tensors=20):
    """Each rank's records come through a pickle of their own, as they do in a collective."""
    chance = random.Random(seed)
    properties = metadata.TensorProperties(torch.float32)
    described = {
        f"layers.{n}.weight": metadata.TensorStorageMetadata(
            properties, torch.Size((300 * ranks, n + 1)), []
        )
        for n in range(tensors)
    }
    places = {}
    for rank in range(ranks):
        own, file = {}, f"__{rank}_0.distcp"
        for name, whole in described.items():
            corner, sizes = torch.Size((300 * rank, 0)), torch.Size((300, whole.size[1]))
            whole.chunks.append(metadata.ChunkStorageMetadata(corner, sizes))
            start, length = (chance.getrandbits(chance.choice([7, 15, 31, 36])) for _ in range(2))
            own[metadata.MetadataIndex(name, corner, rank)] = _StorageInfo(file, start, length)
        places |= pickle.loads(pickle.dumps(own))
    whole = metadata.Metadata(described, None, places)
    whole.later = [chance.choice(item.chunks).sizes for item in described.values()]
    return whole


@pytest.mark.parametrize("seed", range(2))
def test_a_large_index_reads_as_it_was_written(seed):
    written = gathered(seed)
    data = inline(pickle.dumps(written, 4))
    stored = dict(zip(*[iter(records.load(data).state.items)] * 2, strict=True))["storage_data"]
    taken = sum(type(value) is records.Place for value in stored.items)
    assert taken > 0.8 * len(written.storage_data)
    items, extras = index.read(data)
    assert {(item.name, piece.offsets): piece.place for item in items for piece in item.pieces} == {
        (key.fqn, tuple(key.offset)): (info.relative_path, info.offset, info.length)
        for key, info in written.storage_data.items()
    }
    assert [piece.sizes for piece in items[3].pieces] == [(300, 4)] * 150
    assert [size.args[0] for size in dict(extras.fields)["later"]] == written.later
