"""Reference checkpoints of DCP, GGUF, NumPy, Flax and TorchScript."""

import io
import pickle

import gguf
import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import graftd
from support import corpus
from support.comparing import assert_same, assert_same_weights

WRITTEN = corpus.healthy("dcp", "gguf", "npy", "npz", "flax_msgpack")


@pytest.mark.parametrize("name", WRITTEN + corpus.healthy("torchscript"))
def test_hashes_match_the_reference_loader(opened, name):
    assert corpus.digests(opened(corpus.path(name)).hash()) == corpus.expected_digests(name)


def _load_dcp(path):
    dcp_to_torch_save(path, "whole.pt")
    return torch.load("whole.pt")


def _load_gguf(path):
    reader = gguf.GGUFReader(path)
    fields = [(key, field.types, field.contents()) for key, field in reader.fields.items()]
    tensors = [
        (t.name, int(t.tensor_type), t.shape.tolist(), t.data.tobytes()) for t in reader.tensors
    ]
    return repr((fields, tensors))


def _load_flax(path):
    from flax import serialization

    return serialization.msgpack_restore(path.read_bytes())


def _load_npy(path):
    if np.lib.format.read_array_header_1_0(_past_magic(path))[2].hasobject:
        return _load_objects(path)
    return np.load(path)


def _past_magic(path):
    return io.BytesIO(path.read_bytes()[8:])


def _load_objects(path):
    """Some of these files come from elsewhere, so they may name nothing but NumPy's own."""

    class ArraysOnly(pickle.Unpickler):
        def find_class(self, module, name):
            assert name in ("_reconstruct", "ndarray", "dtype", "encode", "OrderedDict"), name
            assert module.split(".")[0] in ("numpy", "_codecs", "collections"), module
            return super().find_class(module, name)

    np.lib.format.read_array_header_1_0(file := _past_magic(path))
    return ArraysOnly(file, encoding="latin1").load().item()


LOADERS = {
    "dcp": _load_dcp,
    "gguf": _load_gguf,
    "npy": _load_npy,
    "npz": lambda path: dict(np.load(path)),
    "flax_msgpack": _load_flax,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITTEN)
def test_a_saved_copy_loads_the_same_in_its_own_library(opened, tmp_path, name):
    source = corpus.path(name)
    checkpoint, copy = opened(source), tmp_path / source.name
    checkpoint.save(copy)
    load = LOADERS[corpus.ENTRIES[name]["format"]]
    assert_same(load(copy), load(source))
    assert corpus.digests(checkpoint.hash()) == corpus.expected_digests(name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", corpus.healthy("torchscript"))
def test_torchscript_exports_its_state_dict(opened, name):
    opened(corpus.path(name)).export("/", "weights.pt")
    assert_same_weights(torch.load("weights.pt"), torch.jit.load(corpus.path(name)).state_dict())


@pytest.mark.parametrize("name", ["truncated.gguf", "truncated.npy"])
def test_a_broken_file_has_its_cause_named(opened, name):
    with pytest.raises(graftd.TruncatedError, match="the file is truncated"):
        opened(corpus.path(f"generated/broken/{name}"))
