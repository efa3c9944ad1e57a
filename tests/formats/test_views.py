"""Views keep their values and their sharing, and a save leaves out what none of them sees."""

import itertools
import os
import random
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.serialization import config

from support.comparing import assert_same, assert_same_weights
from support.samples import saved


def random_view(base, rng):
    view = base.reshape(rng.choice([(-1,), (6, -1), (4, 5, -1), (2, 3, 4, -1)]))
    for axis, size in enumerate(view.shape):
        start = rng.randrange(size) if rng.random() < 0.6 else 0
        span = slice(start, rng.randint(start, size) + 1, rng.choice([1, 1, 2, 3]))
        view = view[(slice(None),) * axis + (span,)]
    view = view.permute(rng.sample(range(view.dim()), view.dim()))
    return view.expand(2, *view.shape) if rng.random() < 0.2 else view


def positions(tensor):
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    seen = torch.arange(count).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return set(seen.flatten().tolist())


def test_random_views(opened):
    rng, views = random.Random(0), {}
    for group in range(150):
        base = torch.arange(1, 121).to(rng.choice([torch.uint8, torch.int16, torch.float64]))
        views |= {f"{group}.{n}": random_view(base, rng) for n in range(rng.randint(1, 4))}
    checkpoint = opened(saved(views, "a.pt"))
    assert_same_weights(checkpoint.state_dict(), views)
    checkpoint.export("/", "a.safetensors")
    assert_same_weights(load_file("a.safetensors"), views)
    usage, unreachable = checkpoint.du()["total"], 0
    checkpoint.save()
    loaded = torch.load("a.pt")
    assert_same(loaded, views)
    for _, keys in itertools.groupby(views, lambda key: key.partition(".")[0]):
        keys = list(keys)
        first = loaded[keys[0]]
        reached = {value for key in keys for value in views[key].flatten().tolist()}
        stored = torch.empty(0, dtype=first.dtype).set_(first.untyped_storage())
        assert set(stored.tolist()) - {0} == reached
        unreachable += (120 - len(reached)) * first.itemsize
        for one, other in itertools.combinations(keys, 2):
            before, after = (len(positions(d[one]) & positions(d[other])) for d in (views, loaded))
            assert before == after
    assert usage["unreachable"] == unreachable


def test_a_small_slice_does_not_keep_its_parent(opened):
    checkpoint = opened(saved({"slice": torch.randn(100_000)[500:504]}, "a.pt"))
    assert checkpoint.du()["total"]["unreachable"] == 400_000 - 16
    checkpoint.save()
    assert os.path.getsize("a.pt") < 2000


def test_large_strided_tensors_cross_chunk_boundaries(opened):
    base = torch.randn(1500, 1100)
    views = {
        "t": base.t(),
        "columns": base[:, 7:9],
        "cube": base.view(30, 50, 1100).permute(2, 0, 1),
    }
    opened(saved(views, "a.pt")).export("/", "a.safetensors")
    assert_same_weights(load_file("a.safetensors"), views)


def test_only_identical_views_are_ties(opened):
    flat = torch.arange(8.0)
    views = {"a": flat[:4], "b": flat[4:], "tied": flat[:4]}
    checkpoint = opened(saved(views, "a.pt"))
    assert checkpoint.info()["ties"] == [["/a", "/tied"]]
    assert "own copy: a = tied" in checkpoint.export("/", "a.safetensors")["notices"][0]
    assert_same_weights(load_file("a.safetensors"), views)


def assert_offsets_are_where_torch_computes_them(path):
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        starts = []
        for member in archive.infolist():
            file.seek(member.header_offset + 26)
            lengths = int.from_bytes(file.read(2), "little") + int.from_bytes(
                file.read(2), "little"
            )
            starts += [member.header_offset + 30 + lengths] * ("/data/" in member.filename)
    loaded = torch.load(path, map_location="meta")
    assert [tensor.untyped_storage()._checkpoint_offset for tensor in loaded.values()] == starts


def test_offsets_can_be_computed_after_reordering(opened):
    state = {f"t{n}": torch.randn(n * 7 % 23) for n in range(40)}
    checkpoint = opened(saved(state, "a.pt"))
    checkpoint.rm("t0", "t11")
    checkpoint.cp("t3", "copy")
    checkpoint.save()
    assert zipfile.ZipFile("a.pt").testzip() is None
    assert_offsets_are_where_torch_computes_them("a.pt")
    with config.patch("load.calculate_storage_offsets", True):
        assert_same_weights(torch.load("a.pt", mmap=True), torch.load("a.pt"))


def test_a_file_past_4_gib(new_daemon, tmp_path):
    if shutil.disk_usage(tmp_path).free < 6 << 30:
        pytest.skip("needs 6 GiB of free disk")
    daemon, size = new_daemon(), (4 << 30) + 5
    header = (
        f'{{"big":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}},'
        f'"after":{{"dtype":"U8","shape":[2],"data_offsets":[{size},{size + 2}]}},'
        f'"last":{{"dtype":"U8","shape":[1],"data_offsets":[{size + 2},{size + 3}]}}}}'
    ).encode()
    with open("sparse.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(bytes([9, 1, 2, 3]))
    try:
        daemon.run("sparse.safetensors", "save", "big.pt")
        with open(f"/proc/{daemon.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert peak < 250_000
        assert daemon.out("--private", "big.pt", "-c", "cat big[-1]; cat last").count("tensor") == 2
        assert_offsets_are_where_torch_computes_them("big.pt")
        with config.patch("load.calculate_storage_offsets", True):
            loaded = torch.load("big.pt", mmap=True)
        assert [loaded["big"][-1], *loaded["after"], *loaded["last"]] == [9, 1, 2, 3]
    finally:
        (tmp_path / "big.pt").unlink(missing_ok=True)
