"""`.npy` and `.npz`, judged by NumPy."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import graftd
from support import samples
from support.comparing import assert_same, assert_same_weights

DTYPES = ["?", "u1", "<i2", ">i4", "<u8", "<f2", ">f8", "<c8", ">c16", "<U3", "S2", "<M8[s]"]


def any_array(chance):
    shape = [chance.randint(0, 4) for _ in range(chance.randint(0, 3))]
    numbers = np.random.default_rng(chance.randrange(99)).integers(0, 99, shape)
    dtype = chance.choice([*DTYPES, [("a", "<i4"), ("é", ">f4")]])
    return np.array(numbers.astype(dtype), order=chance.choice("CF"))


@pytest.mark.parametrize("seed", range(40))
def test_any_array_is_saved_as_it_was(opened, seed):
    np.save("a.npy", array := any_array(random.Random(seed)))
    checkpoint = opened("a.npy")
    if array.dtype.kind in "biufc":
        assert checkpoint["/"].tolist() == array.tolist()
    checkpoint.save("b.npy")
    assert_same(np.load("b.npy"), np.load("a.npy"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_edited(opened, save):
    chance = random.Random(0)
    arrays = {f"layer{number}/w": any_array(chance) for number in range(20)}
    save("m.npz", **arrays, config=np.array({"depth": 2}), gone=np.ones(2))
    checkpoint = opened("m.npz")
    checkpoint.mv("/layer0", "/first")
    checkpoint.rm("/gone")
    checkpoint.set("/config/depth", 3)
    checkpoint.save()
    found = dict(np.load("m.npz", allow_pickle=True))
    assert found.pop("config").item() == {"depth": 3}
    assert_same(found, {key.replace("layer0", "first"): array for key, array in arrays.items()})


def test_an_emptied_archive_still_loads(daemon):
    np.savez("m.npz", w=np.ones(2))
    daemon.run("m.npz", "-c", "rm w; save")
    assert dict(np.load("m.npz")) == {}


def test_a_tensor_goes_out_and_comes_back(daemon):
    model = samples.network()
    torch.save(model.state_dict(), "m.pt")
    daemon.run("m.pt", "export", "classifier/weight", "x.npy")
    np.save("x.npy", np.load("x.npy") * 2)
    daemon.run("m.pt", "-c", "cp -f x.npy::/ classifier/weight; save")
    wanted = model.state_dict() | {"classifier.weight": model.classifier.weight.detach() * 2}
    assert_same_weights(torch.load("m.pt"), wanted)
    assert list(torch.load("m.pt")) == list(wanted)
    model.load_state_dict(torch.load("m.pt"), strict=True)


def test_bfloat16_is_refused_with_the_way_out(opened):
    weight = torch.randn(3, 2).bfloat16()
    checkpoint = opened(samples.saved({"w": weight}, "m.pt"))
    with pytest.raises(graftd.LossyError, match="--dtype float32"):
        checkpoint.export("/w", "x.npy")
    checkpoint.export("/w[1:, 0]", "x.npy", dtype="float32")
    assert np.load("x.npy").tolist() == weight[1:, 0].tolist()


def test_a_state_dict_becomes_an_archive(opened):
    state = samples.network().state_dict()
    opened(samples.saved(state, "m.pt")).save("m.npz")
    assert_same_weights({k: torch.tensor(v) for k, v in np.load("m.npz").items()}, state)


def test_a_pickled_dict_is_edited_and_runs_nothing(opened):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (os.path.abspath("ran"),)

    np.save("m.npy", {"conv": {"w": np.eye(2)}, "trap": Trap()})
    checkpoint = opened("m.npy")
    checkpoint.rm("/trap")
    checkpoint.mv("/conv", "/first")
    checkpoint.save()
    assert_same(np.load("m.npy", allow_pickle=True).item(), {"first": {"w": np.eye(2)}})
    assert not os.path.exists("ran")


def test_a_flipped_byte_in_an_archive_is_named(opened):
    np.savez("m.npz", w=np.full(8, 7, np.uint8))
    Path("m.npz").write_bytes(Path("m.npz").read_bytes().replace(b"\7" * 8, b"\7" * 7 + b"\6"))
    with pytest.raises(graftd.ChecksumError, match="CRC mismatch in w"):
        opened("m.npz").save("copy.npz")
