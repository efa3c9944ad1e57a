"""graftr's commands print what they printed there, and its faults are gone."""

import argparse
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support.comparing import assert_same, load_trusted
from support.samples import network, saved, training_state


@pytest.fixture
def small(daemon):
    model = OrderedDict(
        [("enc.0.weight", torch.full((1, 2), 7.0)), ("head.bias", torch.tensor(1.5))]
    )
    return saved({"model": model, "epoch": 3, "name": "run one"}, "small.pt")


def test_browsing_prints_what_graftr_printed(daemon, small):
    script = """
        ls
        cd model/enc; pwd
        cd -; pwd
        cd ../../..; pwd
        ls epoch
        cat model/enc.0.weight
        cat model/head
        cat name
        shape model/enc/0/weight; shape model/head/bias
        parameters
        device model/head
        device model/head/bias cuda:1
    """
    assert daemon.out("--private", small, stdin=script).splitlines() == [
        *("epoch", "model/", "name"),
        *("/model/enc", "/", "/", "/epoch"),
        *("tensor([[7., 7.]])", "{'bias': tensor(1.5000)}", "run one"),
        *("[1, 2]", "[]", "3"),
        *("/model/head/bias : cpu", "/model/head/bias -> cuda:1"),
    ]


def test_new_parents_are_virtual_and_keys_keep_their_place(daemon, small):
    done = daemon.run(small, "-c", "mv model/enc model/backbone/net; cp epoch model; save")
    assert done.stdout.startswith("saved small.pt")
    assert list(torch.load(small)["model"]) == ["backbone.net.0.weight", "head.bias", "epoch"]


def test_lone_y_lines_answer_as_they_did(daemon, small):
    saved({}, "other.pt")
    assert "add -f" in daemon.error(small, stdin="rm epoch\nsave other.pt\n")
    assert torch.load("other.pt") == {}
    daemon.run(small, stdin="y\nrm epoch\nsave other.pt\ny\nrm name\nexit\ny\n")
    assert list(torch.load("other.pt")) == ["model", "name"]
    assert daemon.json("other.pt", "status")["unsaved"] == 0
    assert "1 unsaved edit" in daemon.run(small, stdin="rm name\nexit\n").stderr


def test_an_only_child_moves_up(opened):
    checkpoint = opened(saved({"net.module.fc.weight": torch.ones(1)}, "a.pt"))
    checkpoint.mv("net/module/fc", "net")
    checkpoint.save()
    assert list(torch.load("a.pt")) == ["net.fc.weight"]


def test_a_clash_is_refused_without_force(opened):
    checkpoint = opened(saved({"a": 1, "b": 2, "d.a": 3}, "a.pt"))
    for destination in ("b", "d"):
        with pytest.raises(graftd.ExistsError, match="already exists"):
            checkpoint.mv("a", destination)
    checkpoint.mv("a", "b", force=True)
    assert checkpoint["/"] == {"b": 1, "d.a": 3}


@pytest.mark.parametrize("line", ["mv model model", "mv model model/enc", "rm /", "mv / x"])
def test_what_would_lose_a_subtree_is_refused(daemon, small, line):
    assert daemon.error(small, *line.split()).startswith("error:")
    assert daemon.json(small, "status")["unsaved"] == 0


def test_a_prefix_is_dropped_in_one_step_and_metadata_follows(opened):
    checkpoint = opened(saved(torch.nn.DataParallel(network()).state_dict(), "a.pt"))
    checkpoint.mv("module/*", "/")
    checkpoint.save()
    loaded, expected = torch.load("a.pt"), network().state_dict()
    assert list(loaded) == list(expected)
    assert dict(loaded._metadata) == dict(expected._metadata)


@pytest.mark.parametrize("flat", [True, False])
def test_a_directory_can_be_wrapped_in_itself(opened, flat):
    wrapper = torch.nn.ModuleDict({"model": network()})
    state = wrapper.state_dict() if flat else {"model": network().state_dict()}
    checkpoint = opened(saved(state, "a.pt"))
    checkpoint.mv("model", "model/model")
    checkpoint.save()
    target = torch.nn.ModuleDict({"model": wrapper}) if flat else wrapper
    loaded = torch.load("a.pt") if flat else torch.load("a.pt")["model"]
    target.load_state_dict(loaded, strict=True)
    assert loaded._metadata["model." * (1 + flat) + "features.1"] == {"version": 2}


@pytest.mark.filterwarnings("ignore")
def test_a_renamed_quantized_linear_still_loads(opened):
    def quantized(name):
        model = torch.nn.Sequential(OrderedDict({name: torch.nn.Linear(4, 3)}))
        return torch.ao.quantization.quantize_dynamic(model)

    source, inputs = quantized("old"), torch.randn(2, 4)
    checkpoint = opened(saved(source.state_dict(), "q.pt"))
    checkpoint.mv("old", "new")
    checkpoint.save()
    for state in (torch.load("q.pt"), checkpoint.state_dict()):
        target = quantized("new")
        target.load_state_dict(state, strict=True)
        assert torch.equal(target(inputs), source(inputs))


def test_saving_an_opened_safetensors_file_keeps_it(daemon):
    save_file({"a.w": torch.arange(6.0), "b": torch.ones(2)}, "a.safetensors")
    daemon.run("a.safetensors", "-c", "rm b; save")
    assert_same(load_file("a.safetensors"), {"a.w": torch.arange(6.0)})


@pytest.mark.parametrize(
    "value",
    [argparse.Namespace(a=1), np.float32(2.5), network(), torch.ones(2), {0: "cat", "0": 1}],
    ids=lambda value: type(value).__name__,
)
def test_anything_at_the_top_opens_and_saves(daemon, value):
    saved(value, "a.pt")
    daemon.run("a.pt", "-c", "ls; ls -la; cat; tree; info; du; parameters; find; save b.pt")
    assert_same(load_trusted("b.pt"), load_trusted("a.pt"))


def test_shape_of_something_else_is_an_error(daemon, small):
    assert "/epoch is not a tensor" in daemon.error(small, "shape", "epoch")


def test_the_learning_rate_can_be_changed_for_resuming(daemon):
    saved(training_state(), "a.pt")
    daemon.run("a.pt", "-c", "set optimizer/param_groups/*/lr 1e-5; save")
    optimizer = torch.optim.Adam(network().parameters(), lr=1.0)
    optimizer.load_state_dict(torch.load("a.pt")["optimizer"])
    assert optimizer.param_groups[0]["lr"] == 1e-5
