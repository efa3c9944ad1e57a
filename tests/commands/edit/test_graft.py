import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support.comparing import assert_same_weights
from support.daemons import wait_until
from support.samples import network, saved, training_state


def test_a_graft_from_another_format_loads_strictly(opened):
    donor = network(1).state_dict()
    save_file(donor, "donor.safetensors", {"note": "stays behind"})
    ckpt = opened(saved(network(0).state_dict(), "a.pt"))
    ckpt.rm("/features")
    ckpt.cp("donor.safetensors::/features", "/features")
    ckpt.cp("donor.safetensors::/classifier", "/", force=True)
    ckpt.save()
    result = torch.load("a.pt")
    network().load_state_dict(result, strict=True)
    assert_same_weights(result, donor)


def test_a_nested_state_dict_joins_a_flat_one_and_stays_nested_elsewhere(opened):
    state = training_state(1)
    saved(state, "donor.pt")
    save_file({"w": torch.ones(2)}, "w.safetensors", {"note": "stays behind"})
    flat = opened(saved(network().state_dict(), "flat.pt"))
    flat.cp("donor.pt::/model", "/backbone")
    flat.cp("w.safetensors::/", "/")
    flat.save()
    result = torch.load("flat.pt")
    assert list(result) == [*state["model"], *(f"backbone.{key}" for key in state["model"]), "w"]
    assert result._metadata["backbone.features.1"] == {"version": 2}

    nested = opened(saved(training_state(), "nested.pt"))
    nested.cp("donor.pt::/model", "/ema")
    nested.cp("w.safetensors::/", "/extra")
    nested.save()
    result = torch.load("nested.pt")
    assert_same_weights(result["ema"], state["model"])
    assert list(result["extra"]) == ["w"] and not hasattr(result["extra"], "__metadata__")


def test_bare_tensors_parts_and_arrays(opened):
    table = torch.arange(12.0).view(4, 3)
    saved(table, "bare.pt")
    with open("array.pkl", "wb") as file:
        pickle.dump(np.arange(3.0), file)
    ckpt = opened(saved({"w": torch.ones(1)}, "a.pt"))
    ckpt.cp("bare.pt::/", "/head.weight")
    ckpt.cp("bare.pt::/[1:3]", "/rows")
    ckpt.cp("array.pkl::/", "/array")
    with pytest.raises(graftd.UsageError, match="without a name"):
        ckpt.cp("bare.pt::/", "/head")
    with pytest.raises(graftd.NotFoundError, match=r"a\.pt, /v does not exist"):
        ckpt.cp("a.pt::/v", "/v")
    ckpt.save()
    expected = {"w": torch.ones(1), "head.weight": table, "rows": table[1:3]}
    assert_same_weights(torch.load("a.pt"), expected | {"array": torch.arange(3.0).double()})


def test_replacing_reports_shapes_and_keeps_ties_and_order(opened):
    shared = torch.zeros(3, 2)
    ckpt = opened(
        saved({"embed.weight": shared, "x": torch.ones(1), "head.weight": shared}, "a.pt")
    )
    saved({"embed.weight": torch.ones(5, 2)}, "b.pt")
    with pytest.raises(graftd.ExistsError, match="/embed already exists"):
        ckpt.cp("b.pt::/embed", "/")
    notices = "\n".join(ckpt.cp("b.pt::/embed", "/", force=True)["notices"])
    assert "/embed/weight was <float32 [3, 2]> and is now <float32 [5, 2]>" in notices
    assert "also changes /head/weight" in notices
    ckpt.save()
    result = torch.load("a.pt")
    assert list(result) == ["embed.weight", "x", "head.weight"]
    assert result["head.weight"].data_ptr() == result["embed.weight"].data_ptr()
    assert torch.equal(result["head.weight"], torch.ones(5, 2))


def _grafted(daemon):
    weight = torch.randn(300, 300)
    save_file({"w": torch.ones(2)}, "a.safetensors")
    saved({"v": weight, "unused": torch.ones(300, 300)}, "b.pt")
    return weight, daemon.run("a.safetensors", "cp", "b.pt::/v", "v")


def test_a_copied_graft_outlives_its_source_and_the_daemon(new_daemon):
    daemon = new_daemon()
    weight, _ = _grafted(daemon)
    wait_until(lambda: not daemon.json("a.safetensors", "status")["dependencies"])
    saved({"v": torch.zeros(1)}, "b.pt")  # in place, as trainers do
    daemon.run("a.safetensors", "export", "/", "before.safetensors")
    daemon.kill()
    save_file({"w": torch.zeros(2)}, "a.safetensors")
    daemon.run("a.safetensors", "-c", "reload; save")
    assert torch.equal(load_file("before.safetensors")["v"], weight)
    assert_same_weights(load_file("a.safetensors"), {"w": torch.zeros(2), "v": weight})


def test_past_the_budget_the_source_is_held_and_named(new_daemon):
    daemon = new_daemon(GRAFTD_SPOOL_BUDGET="100KB")
    weight, done = _grafted(daemon)
    assert "would pass the budget of 100.0 KB" in done.stderr
    assert "needs 360.0 KB of b.pt" in daemon.out("a.safetensors", "status")
    daemon.kill()
    daemon.run("a.safetensors", "status")  # opens b.pt again
    os.unlink("b.pt")
    daemon.run("a.safetensors", "export", "/", "held.safetensors")
    assert torch.equal(load_file("held.safetensors")["v"], weight)

    daemon.run("a.safetensors", "mv", "w", "kept")
    daemon.kill()
    saved({"v": torch.zeros(300, 300), "unused": torch.ones(300, 300)}, "b.pt")
    assert "b.pt, which changed or went away" in daemon.error("a.safetensors", "save")
    assert daemon.json("a.safetensors", "status")["dependencies"][0]["state"] == "lost"
    daemon.run("a.safetensors", "-c", "rm v; save")
    assert list(load_file("a.safetensors")) == ["kept"]
