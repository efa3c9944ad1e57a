"""Salvage of the files of torch before 1.6, whose storages follow their pickle."""

import os

import torch


def test_the_storages_before_the_cut_are_rescued(daemon):
    state = {f"w{number}": torch.full((2000,), float(number)) for number in range(6)}
    torch.save(state | {"step": 3}, "m.pt", _use_new_zipfile_serialization=False)
    os.truncate("m.pt", 30000)
    assert daemon.json("m.pt", "check", status=1)["salvageable"]
    result, rescued = daemon.json("m.pt", "salvage", "o.pt"), torch.load("o.pt")
    assert rescued.pop("step") == 3 and len(rescued) == result["unverified"] == 3
    assert all(torch.equal(tensor, state[key]) for key, tensor in rescued.items())
    assert {loss["path"][1:] for loss in result["lost"]} == state.keys() - rescued.keys()
    os.truncate("m.pt", 300)
    assert "nothing can be rescued" in daemon.error("m.pt", "salvage", "p.pt")
