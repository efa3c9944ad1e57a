"""A Trainer's checkpoint as one session."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from support import trainers


@pytest.fixture(scope="module")
def _original(tmp_path_factory):
    trainers.train(trainers.model_of(), folder := tmp_path_factory.mktemp("run"))
    return folder / "checkpoint-2"


@pytest.fixture
def run(_original):
    return shutil.copytree(_original, Path("run"))


def files(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def changed(old, new):
    return sorted(name for name in old | new if old.get(name) != new.get(name))


def test_the_state_is_hidden_until_it_is_named(opened, run):
    checkpoint = opened(run)
    assert checkpoint["__trainer_state__/global_step"] == 2
    assert checkpoint["__scheduler__/last_epoch"] == 2
    stored = torch.load(run / "optimizer.pt")["state"][3]["exp_avg"]
    assert torch.equal(checkpoint["__optimizer__/state/3/exp_avg"], stored)
    assert all(key.startswith(("model.", "lm_head.")) for key in checkpoint.state_dict())
    assert not any("__" in tensor["path"] for tensor in checkpoint.hash()["tensors"])


@pytest.mark.parametrize("destination", ["run", "other"])
def test_a_new_rate_lasts_and_other_files_stay(daemon, run, destination):
    old = files(run)
    daemon.run(run, "-c", f"lr 4e-4; save {destination}/")
    assert changed(old, files(destination)) == ["optimizer.pt", "scheduler.pt"]
    assert trainers.resume(destination).rates == pytest.approx([4e-4, 3.5e-4])


def test_the_trainer_s_state_is_edited(daemon, run):
    old = files(run)
    daemon.run(run, "-c", "set __trainer_state__/save_steps 7; save")
    assert changed(old, files(run)) == ["trainer_state.json"]
    wanted = json.loads(old["trainer_state.json"]) | {"save_steps": 7}
    assert json.loads((run / "trainer_state.json").read_text()) == wanted


def test_removing_the_optimizer_deletes_its_file_and_undoes(opened, run):
    old, checkpoint = torch.load(run / "optimizer.pt"), opened(run)
    checkpoint.rm(["__optimizer__"])
    checkpoint.save()
    assert not (run / "optimizer.pt").exists()
    checkpoint.undo()
    checkpoint.save()
    new = torch.load(run / "optimizer.pt")
    torch.testing.assert_close(new["state"], old["state"], rtol=0, atol=0)
    assert new["param_groups"] == old["param_groups"]


def test_an_export_of_weights_leaves_the_state_out(daemon, run):
    daemon.run(run, "export", "/", "out/", "--weights-only")
    assert sorted(files("out")) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("kind", ["flax", "dcp", "torch"])
def test_another_format_gets_the_weights_and_says_so(opened, run, kind):
    assert "__optimizer__" in " ".join(opened(run).export("/", "out", format=kind)["warnings"])


def test_a_skipped_step_in_the_log_is_healthy(opened, run):
    checkpoint = opened(run)
    checkpoint.set("__trainer_state__/log_history", [{"grad_norm": float("nan")}])
    assert checkpoint.check()["findings"] == []


def test_a_diff_of_two_folders_names_the_files(daemon, run):
    daemon.run(run, "-c", "lr 4e-4; save other/")
    said = daemon.out("other", "diff", run, status=1)
    assert "optimizer.pt" in said
    assert "__optimizer__" not in said


def test_a_broken_optimizer_is_damage_and_the_weights_still_open(daemon, run):
    os.truncate(run / "optimizer.pt", 2000)
    assert "optimizer.pt will not load" in daemon.out(run, "check", status=1)
    daemon.run(run, "-c", "set model/norm/weight 2; save other/")
    assert files("other")["optimizer.pt"] == files(run)["optimizer.pt"]


def test_check_finds_a_nan_in_a_moment(daemon, run):
    state = torch.load(run / "optimizer.pt")
    state["state"][3]["exp_avg"][0, 0] = torch.nan
    torch.save(state, run / "optimizer.pt")
    assert "/__optimizer__/state/3/exp_avg" in daemon.out(run, "check", status=1)
