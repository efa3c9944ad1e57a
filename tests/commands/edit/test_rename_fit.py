import sys
import types

import pytest
import torch
from torch import nn

import graftd
from support.comparing import assert_same_weights
from support.samples import network, saved, training_state


def test_rename_sees_keys_as_torch_spells_them_at_any_depth(opened):
    state = training_state()
    ckpt = opened(saved(state, "a.pt"))
    ckpt.rename(r"^features\.(\d)", r"stem.layer\1")
    ckpt.save()
    result = torch.load("a.pt")["model"]
    assert list(result) == [key.replace("features.", "stem.layer") for key in state["model"]]
    assert result._metadata["stem.layer1"] == {"version": 2}


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "module._orig_mod.module."])
def test_unwrap_drops_stacked_wrappers(opened, prefix):
    weights = network().state_dict()
    wrapped = {prefix + key: value for key, value in weights.items()}
    ckpt = opened(saved({"state_dict": wrapped | {prefix + "submodule.w": torch.ones(1)}}, "a.pt"))
    ckpt.unwrap()
    ckpt.save()
    assert list(torch.load("a.pt")["state_dict"]) == [*weights, "submodule.w"]


def test_unwrap_refuses_a_clash(opened):
    ckpt = opened(saved({"module.fc.w": torch.ones(1), "fc.w": torch.zeros(1)}, "a.pt"))
    with pytest.raises(graftd.Error, match="fc/w"):
        ckpt.unwrap()


def test_renumbering_closes_gaps(opened):
    model = nn.Sequential(*(nn.BatchNorm1d(n + 1) for n in range(12)))
    ckpt = opened(saved(model.state_dict(prefix="layers."), "a.pt"))
    ckpt.rm("/layers/{1,8..9}", renumber=True)
    ckpt.save()
    kept = nn.Sequential(*(layer for n, layer in enumerate(model) if n not in (1, 8, 9)))
    nn.ModuleDict({"layers": kept}).load_state_dict(torch.load("a.pt"), strict=True)
    assert list(torch.load("a.pt")) == list(kept.state_dict(prefix="layers."))


def test_fit_reports_and_applies_only_sure_renames(daemon):
    weights = network().state_dict()
    saved(network(1).state_dict(), "reference.pt")
    ours = {"net." + key.replace("classifier", "fc"): value for key, value in weights.items()}
    saved(ours, "a.pt")
    assert "net.fc.weight" in daemon.out("a.pt", "fit", "reference.pt", status=1)
    daemon.run("a.pt", "-c", "fit reference.pt --apply; save")
    assert_same_weights(torch.load("a.pt"), weights)
    daemon.run("a.pt", "fit", "reference.pt")
    assert "[4, 16]" in daemon.out(
        "--private", "a.pt", "-c", "slice classifier/weight :4; fit reference.pt", status=1
    )

    saved({"left": torch.ones(3), "right": torch.zeros(3)}, "two.pt")
    saved({"up": torch.ones(3), "down": torch.ones(3)}, "other.pt")
    daemon.run("two.pt", "fit", "other.pt", "--apply", status=1)
    assert daemon.json("two.pt", "status")["unsaved"] == 0


def test_reclass_makes_a_moved_class_load(opened, monkeypatch):
    def publish(name):
        module = types.ModuleType(name)
        module.Net = type("Net", (nn.Linear,), {"__module__": name})
        monkeypatch.setitem(sys.modules, name, module)
        return module.Net

    model = publish("old_home")(3, 2)
    ckpt = opened(saved(model, "a.pt"))
    monkeypatch.delitem(sys.modules, "old_home")
    assert "old_home.Net" in str(ckpt.info())
    ckpt.reclass("old_home", "new_home")
    ckpt.save()
    moved = publish("new_home")
    result = torch.load("a.pt", weights_only=False)
    assert type(result) is moved
    assert_same_weights(result.state_dict(), model.state_dict())


def test_the_log_replays_on_another_checkpoint(daemon):
    script = (
        "cd model; mv classifier 'my head'; rename 'features\\.(\\d)' 'f\\1'; rm f1; undo; "
        "cast f0 float16; set /epoch 9; cd f1; py weight = weight * 2"
    )
    for name in ("a.pt", "b.pt", "c.pt"):
        saved(training_state(name != "a.pt"), name)
    daemon.run("a.pt", "-c", script)
    daemon.run("b.pt", stdin=daemon.out("a.pt", "log", "--script") + "save\n")
    daemon.run("c.pt", stdin=script + "\nsave\n")
    replayed, direct = torch.load("b.pt"), torch.load("c.pt")
    assert_same_weights(replayed["model"], direct["model"])
    assert replayed["epoch"] == 9 and "my head.weight" in replayed["model"]


def test_fit_is_not_sure_of_a_layer_that_only_has_the_shape(opened):
    saved({"predict.dense.weight": torch.ones(4, 4), "words": torch.ones(9)}, "other.pt")
    ckpt = opened(saved({"pooler.dense.weight": torch.ones(4, 4), "head": torch.ones(2)}, "a.pt"))
    ckpt.fit("other.pt", apply=True)
    assert "/pooler" in ckpt


def test_fit_offers_the_flag_that_makes_nested_weights_load(daemon):
    names = ["fc", "mid", "out"]
    model, source = (torch.nn.ModuleDict({n: torch.nn.Linear(3, 2) for n in names}) for _ in "ab")
    torch.save(model.state_dict(), "ref.pt")
    torch.save({name: dict(source[name].state_dict()) for name in names}, "a.pt")
    assert "`export / DEST --flat`" in daemon.run("a.pt", "fit", "ref.pt").stderr
    daemon.run("a.pt", "-c", "export / nested.pt; export / flat.pt --flat")
    assert list(torch.load("nested.pt")) == names
    model.load_state_dict(torch.load("flat.pt"))
    assert torch.equal(model.fc.weight, source.fc.weight)
    assert "--flat" not in daemon.run("a.pt", "fit", "nested.pt").stderr
