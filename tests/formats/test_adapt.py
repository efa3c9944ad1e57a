import itertools
import json
import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import graftd
from support.comparing import assert_same, assert_same_weights
from support.samples import network, saved, training_state


def _load_pickle(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def _load_folder(folder, index, load):
    with open(f"{folder}/{index}.index.json") as file:
        shards = set(json.load(file)["weight_map"].values())
    return {key: tensor for name in shards for key, tensor in load(f"{folder}/{name}").items()}


TARGETS = {
    "zip": ("{}.pt", {"format": "torch"}, torch.load),
    "legacy": ("{}.pth", {"format": "torch-legacy"}, torch.load),
    "pickle": ("{}.pkl", {}, _load_pickle),
    "safetensors": ("{}.safetensors", {}, load_file),
    "folder": (
        "{}/",
        {"shard": 300, "format": "safetensors"},
        lambda f: _load_folder(f, "model.safetensors", load_file),
    ),
    "bin": (
        "{}/",
        {"shard": 300, "format": "torch"},
        lambda f: _load_folder(f, "pytorch_model.bin", torch.load),
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("first", "second"), [*itertools.permutations(TARGETS, 2)])
def test_every_format_converts_to_every_other(opened, first, second):
    checkpoint = opened(saved(network().state_dict(), "source.pt"))
    for step in (first, second):
        name, options, load = TARGETS[step]
        checkpoint.save(name.format(step), **options)
        assert_same_weights(load(name.format(step)), network().state_dict())


def test_values_that_a_format_cannot_hold_are_listed(opened, tmp_path):
    checkpoint = opened(saved(training_state(), "a.pt"))
    with pytest.raises(graftd.LossyError, match=r"/epoch \(int\)"):
        checkpoint.save("a.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]
    notices = checkpoint.export("/", "a.safetensors", lossy=True)["notices"]
    assert "nesting, _metadata" in notices[0]
    assert "optimizer.state.0.exp_avg" in load_file("a.safetensors")


def test_flattening_never_drops_a_tensor_silently(opened):
    checkpoint = opened(saved({"n.x": torch.ones(1), "n": {"x": torch.zeros(1)}}, "a.pt"))
    with pytest.raises(graftd.Error, match="both be stored"):
        checkpoint.export("/", "a.safetensors", lossy=True)


def test_safetensors_metadata_is_kept_and_can_be_edited(opened):
    save_file({"w": torch.ones(1)}, "a.safetensors", {"format": "pt", "old": "x", "keep": "größe"})
    checkpoint = opened("a.safetensors")
    checkpoint.mv("*", "model/")
    checkpoint.rm("__metadata__/old")
    checkpoint.set("__metadata__/epoch", "3")
    checkpoint.set("__metadata__/ss.config", '{"a": 1}')
    checkpoint.save()
    expected = {"format": "pt", "keep": "größe", "epoch": "3", "ss.config": '{"a": 1}'}
    with safe_open("a.safetensors", "pt") as file:
        assert (file.metadata(), file.keys()) == (expected, ["model.w"])


def test_four_bit_floats_survive(opened):
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed}, "a.safetensors")
    checkpoint = opened("a.safetensors")
    checkpoint.save("b.pt")
    checkpoint.save("c.safetensors")
    for loaded in (torch.load("b.pt"), load_file("c.safetensors")):
        assert loaded["w"].dtype == packed.dtype
        assert torch.equal(loaded["w"].view(torch.uint8), packed.view(torch.uint8))


def test_a_subtree_exports_with_relative_keys_and_its_metadata(opened):
    checkpoint = opened(saved(training_state(), "a.pt"))
    checkpoint.export("model/features", "features.pt")
    loaded = torch.load("features.pt")
    network().features.load_state_dict(loaded, strict=True)
    assert dict(loaded._metadata) == dict(network().features.state_dict()._metadata)
    checkpoint.export("model/classifier/bias", "bias.safetensors")
    assert list(load_file("bias.safetensors")) == ["bias"]
    assert checkpoint.status()["revision"] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "float8_e4m3fn"])
def test_export_converts_floats_as_torch_does(opened, dtype):
    weight = torch.randn(700, 1000)
    state = {"a": weight, "tied": weight, "view": weight.t()[3:], "steps": torch.tensor(70_000)}
    opened(saved(state, "a.pt")).export("/", "b.pt", dtype=dtype)
    converted = weight.to(getattr(torch, dtype))
    view = converted.t()[3:].contiguous()
    assert_same(torch.load("b.pt"), state | {"a": converted, "tied": converted, "view": view})


def test_overflow_is_reported(opened):
    checkpoint = opened(saved({"big": torch.tensor([1e6]), "inf": torch.tensor([1e99])}, "a.pt"))
    notices = checkpoint.export("/", "b.pt", dtype="half")["notices"]
    assert notices == ["/big has values that overflow float16"]
