"""The state folder's disk is full, and the checkpoint's has room."""

import os
from pathlib import Path

import pytest
import torch

from support.hosts import cluster
from support.samples import saved

WEIGHT = torch.arange(4.0).view(2, 2)


@pytest.fixture
def host(tmp_path):
    saved({"w": WEIGHT, "x": 1}, "m.pt")
    with cluster(tmp_path / "home") as make:
        yield lambda **shims: make("a", full=tmp_path / "full", **shims)


def test_an_edit_is_refused_with_the_place_and_what_holds_it(host):
    daemon = host()
    daemon.run("m.pt", "rm", "w")
    Path("full").touch()
    message = daemon.error("m.pt", "rm", "x")
    assert f"The disk of {daemon.home}" in message
    assert f"for the edits of {os.path.realpath('m.pt')}" in message
    os.unlink("full")
    daemon.end()
    assert daemon.out("m.pt", "ls") == "x\n"


@pytest.mark.parametrize("destination", ["m.pt", "other.pt"])
def test_a_save_works_even_after_a_restart(host, destination):
    daemon = host()
    daemon.run("m.pt", "transpose", "w")
    Path("full").touch()
    daemon.end()
    daemon.run("m.pt", "save", destination)
    assert torch.equal(torch.load(destination)["w"], WEIGHT.t())
    daemon.end()
    assert daemon.waiting == []


def test_a_crash_after_the_save_does_not_make_the_edit_twice(host):
    dying = host(die="journal")
    dying.run("m.pt", "transpose", "w")
    Path("full").touch()
    dying.error("m.pt", "save")
    assert list(Path(dying.home).glob("sessions/*/journal"))
    assert host().json("m.pt", "status")["unsaved"] == 0
    assert torch.equal(torch.load("m.pt")["w"], WEIGHT.t())


def test_revert_works_and_can_be_undone_once_there_is_room(host):
    daemon = host()
    daemon.run("m.pt", "-c", "rm w; set x 2")
    Path("full").touch()
    daemon.run("m.pt", "revert")
    os.unlink("full")
    daemon.run("m.pt", "undo")
    daemon.end()
    daemon.run("m.pt", "save")
    assert torch.load("m.pt") == {"x": 2}


def test_undo_past_a_save_keeps_large_tensors_on_the_checkpoints_disk(host):
    daemon, weight = host(), torch.randn(1_000_000)
    os.mkdir("run")
    daemon.run(saved({"w": weight}, "run/m.pt"), "-c", "cast / float16; save; undo")
    assert sum(file.lstat().st_size for file in Path(daemon.home).rglob("*")) < 100_000
    daemon.end()
    daemon.run("run/m.pt", "save")
    assert torch.equal(torch.load("run/m.pt")["w"], weight)
    assert os.listdir("run") == ["m.pt"]
