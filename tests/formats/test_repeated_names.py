"""A name that a file gives twice is reported, and a save keeps the value that its loader takes."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from flax import serialization
from safetensors import safe_open

from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")


def write_safetensors(*entries):
    header = ("{" + ",".join(entries) + "}").encode()
    content = len(header).to_bytes(8, "little") + header + np.arange(2, dtype="f4").tobytes()
    Path("m.safetensors").write_bytes(content)
    return "m.safetensors"


def entry(name, first, count):
    span = [4 * first, 4 * (first + count)]
    return f'"{name}":{{"dtype":"F32","shape":[{count}],"data_offsets":{span}}}'


def assert_named(daemon, file, name):
    found = daemon.json(file, "check", status=None)["findings"]
    assert any(f"names {name} more than once" in finding["message"] for finding in found)
    assert f"names {name} more than once" in daemon.run(file, "save", "out" + file).stderr


def test_a_safetensors_tensor(daemon):
    assert_named(daemon, write_safetensors(entry("w", 0, 1), entry("w", 1, 1)), "w")
    assert safe_open("outm.safetensors", "np").get_tensor("w").tolist() == [1]


def test_safetensors_metadata(daemon):
    file = write_safetensors('"__metadata__":{"a":"1","a":"2"}', entry("w", 0, 2))
    assert_named(daemon, file, "a")
    assert safe_open("outm.safetensors", "np").metadata() == safe_open(file, "np").metadata()


def test_a_shard_of_a_folder(daemon):
    Path("model").mkdir()
    Path(write_safetensors(entry("w", 0, 1), entry("w", 1, 1))).rename("model/model.safetensors")
    found = daemon.out("model", "check", status=1)
    assert "model.safetensors: the file names w more than once" in found


def test_a_name_that_only_looks_like_a_field_is_no_repeat(daemon):
    file = write_safetensors(entry("data_offsets", 0, 1), entry("w", 1, 1))
    assert daemon.json(file, "check")["findings"] == []


def test_an_npz_member(daemon):
    np.savez("m.npz", w=np.zeros(2))
    np.save(later := io.BytesIO(), np.ones(2))
    with zipfile.ZipFile("m.npz", "a") as archive:
        archive.writestr("w.npy", later.getvalue())
    assert_named(daemon, "m.npz", "w.npy")
    assert np.load("outm.npz")["w"].tolist() == np.load("m.npz")["w"].tolist()


def test_a_torch_record(daemon):
    with zipfile.ZipFile(saved({"w": torch.zeros(1)}, "m.pt"), "a") as archive:
        archive.writestr("m/data/0", np.float32(7).tobytes())
    assert_named(daemon, "m.pt", "m/data/0")
    assert torch.load("outm.pt")["w"].tolist() == [7]


def test_a_flax_key(daemon):
    Path("m.msgpack").write_bytes(b"\x82\xa1w\x01\xa1w\x02")
    assert_named(daemon, "m.msgpack", "w")
    assert serialization.msgpack_restore(Path("outm.msgpack").read_bytes()) == {"w": 2}
