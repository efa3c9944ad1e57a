"""TorchScript archives are browsed and exported, and never written."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import samples
from support.comparing import assert_same_weights
from support.foreign import write_torchscript


@pytest.mark.parametrize("how", ["script", "trace"])
def test_the_export_loads_into_the_original_model(opened, how):
    checkpoint, model = opened(write_torchscript("m.pt", how)), samples.network(1)
    assert [entry["name"] for entry in checkpoint.ls()["entries"]] == ["classifier", "features"]
    checkpoint.export("/", "weights.pt")
    model.load_state_dict(torch.load("weights.pt"), strict=True)
    assert_same_weights(model.state_dict(), samples.network().state_dict())
    assert_same_weights(checkpoint.state_dict(), model.state_dict())
    checkpoint.export("/classifier", "head.safetensors")
    assert_same_weights(load_file("head.safetensors"), model.classifier.state_dict())


def test_the_code_can_be_read(daemon):
    assert "def forward" in daemon.out(write_torchscript("m.pt"), "cat", "__code__/*linear*")


def test_a_frozen_model_shows_its_constants(opened):
    constants = opened(write_torchscript("m.pt", "freeze")).state_dict("/__constants__")
    weight = samples.network().classifier.weight
    assert any(torch.equal(weight, constant) for constant in constants.values())


@pytest.mark.parametrize("line", ["rm classifier", "mv features f", "device / cuda:0", "save"])
def test_an_edit_is_refused_with_the_reason(daemon, line):
    before = Path(write_torchscript("m.pt")).read_bytes()
    assert "its compiled code depends on" in daemon.error("m.pt", "-c", line)
    assert Path("m.pt").read_bytes() == before


def test_its_weights_can_be_grafted(opened):
    checkpoint = opened(samples.saved(samples.network(1).state_dict(), "other.pt"))
    checkpoint.rm("/classifier")
    checkpoint.cp(f"{write_torchscript('m.pt')}::/classifier", "/classifier")
    checkpoint.save()
    model = samples.network(2)
    model.load_state_dict(torch.load("other.pt"), strict=True)
    assert torch.equal(model.classifier.weight, samples.network().classifier.weight)
