"""Storages that an old torch file pickles as views of another, judged by torch."""

import pickle
import struct

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage")


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        if not isinstance(value, range):
            return None
        view = str(value), value.start, len(value)
        return "storage", torch.FloatStorage, "root", "cpu", 6, view


@pytest.fixture
def file():
    with open("m.pt", "wb") as out:
        for part in (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}):
            pickle.dump(part, out, 2)
        Pickler(out, 2).dump({"a": range(1, 4), "b": range(3, 5)})
        pickle.dump(["root"], out, 2)
        out.write(struct.pack("<q6f", 6, *range(6)))
    return "m.pt"


def values(state):
    return {key: storage.tolist() for key, storage in state.items()}


def test_a_save_keeps_the_views_and_what_they_share(daemon, file):
    assert values(torch.load(file)) == {"a": [1, 2, 3], "b": [3, 4]}
    assert "/a[1:4]" in daemon.run(file, "-c", "mv b c; save").stderr
    state = torch.load(file)
    assert values(state) == {"a": [1, 2, 3], "c": [3, 4]}
    state["a"][2] = 9
    assert state["c"][0] == 9


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_other_formats_get_the_elements_of_each_view(daemon, file, format):
    daemon.run(file, "export", "/", "out", "--format", format)
    load = torch.load if format == "torch" else load_file
    assert values(load("out")) == {"a": [1, 2, 3], "b": [3, 4]}
