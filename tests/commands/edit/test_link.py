"""`link`, judged by the moments that the real optimizers load."""

import pytest
import torch

import graftd
from support.networks import Net, assert_same, moments, step, with_layers


def frozen(model):
    return [torch.optim.Adam([*model.layers[1:].parameters(), model.head.weight])]


def by_layer(model):
    parts = [model.embed, *model.layers, model.head]
    return [torch.optim.Adam([{"params": part.parameters()} for part in parts])]


def muon(model):
    others = [model.head.weight, model.embed.weight, *(layer.bias for layer in model.layers)]
    return [torch.optim.Muon([layer.weight for layer in model.layers]), torch.optim.AdamW(others)]


def trained(make):
    optimizers = make(model := Net())
    step(model, *optimizers)
    states = [optimizer.state_dict() for optimizer in optimizers]
    torch.save({"model": model.state_dict(), "optimizers": states}, "a.pt")
    return moments(model, *optimizers)


def resumed(make, layers):
    optimizers, saved = make(model := Net(layers)), torch.load("a.pt")
    model.load_state_dict(saved["model"])
    for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    return moments(model, *optimizers)


FROZEN = "link optimizers/0 'model/{layers/{1,2},head}'"
BY_LAYER = "link optimizers/0 model/embed 'model/layers/{0..2}' model/head"
MUON = "link optimizers/1 'model/{head,embed,layers}' --as-written"
SWAP = "mv model/layers/0 model/layers/9; mv model/layers/2 model/layers/0; "


@pytest.mark.parametrize(
    ("make", "script", "sources"),
    [
        (frozen, f"{FROZEN}; rm --renumber model/layers/1", [0, 2]),
        (frozen, f"{FROZEN} --store; save; rm --renumber model/layers/1", [0, 2]),
        (by_layer, f"{BY_LAYER}; rm --renumber model/layers/1", [0, 2]),
        (by_layer, f"{BY_LAYER}; {SWAP} mv model/layers/9 model/layers/2", [2, 1, 0]),
        (muon, f"{MUON}; rm --renumber model/layers/0", [1, 2]),
        (muon, f"{MUON}; cp model/layers/0 model/layers/3", [0, 1, 2, 0]),
        (
            muon,
            f"{MUON}; rename layers blocks; rm --renumber model/blocks/0; rename blocks layers",
            [1, 2],
        ),
    ],
)
def test_a_linked_optimizer_follows(daemon, make, script, sources):
    old = trained(make)
    assert "left as it is" not in daemon.run("a.pt", "-c", f"{script}; save").stderr
    assert_same(resumed(make, len(sources)), with_layers(old, sources))
    group = torch.load("a.pt")["optimizers"][0]["param_groups"][0]
    assert ("param_names" in group) == ("--store" in script)


def test_without_a_link_the_note_names_the_command(opened):
    trained(frozen)
    assert "`link`" in opened("a.pt").rm(["model/layers/1"], dry_run=True)["warnings"][0]


def test_two_orders_that_both_fit_are_told(opened):
    trained(lambda model: [torch.optim.Adam([model.head.weight, model.embed.weight])])
    [warning] = opened("a.pt").link("optimizers/0", ["model/{head,embed}"])["warnings"]
    assert "--as-written" in warning


@pytest.mark.parametrize(
    ("optimizer", "patterns", "said"),
    [
        ("model", ["model"], "neither a torch optimizer"),
        ("optimizers/0", ["model/head", "model/embed"], "needs 1 pattern"),
        ("optimizers/0", ["model/head"], "group 0 has 5 slots"),
        ("optimizers/0", ["model"], "could still be any of"),
    ],
)
def test_refusals(opened, optimizer, patterns, said):
    trained(frozen)
    with pytest.raises(graftd.UsageError, match=said):
        opened("a.pt").link(optimizer, patterns)


def test_a_link_survives_a_crash(new_daemon):
    old, daemon = trained(frozen), new_daemon()
    daemon.run("a.pt", "-c", FROZEN)
    daemon.kill()
    daemon.run("a.pt", "-c", "rm --renumber model/layers/1; save")
    assert_same(resumed(frozen, 2), with_layers(old, [0, 2]))
