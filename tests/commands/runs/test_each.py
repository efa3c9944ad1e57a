import os

import pytest
import torch
from safetensors.torch import load_file

import graftd
from support.comparing import assert_same_weights
from support.daemons import open_files
from support.runs import drifting, write, write_run


def _outcomes(result):
    return [row["outcome"] for row in result["rows"]]


def _contents(files):
    return [file.read_bytes() for file in files]


def test_each_checkpoint_gets_all_or_nothing_and_the_disk_is_freed(daemon):
    files = write_run(states := drifting(4))
    write(states[1], 100)  # it has no epoch, so the script fails there halfway
    os.truncate(files[2], 100)
    daemon.run(files[0], "-c", "rm epoch")
    daemon.run(files[0], "undo")
    before, script = _contents(files), "rm optimizer; save; epoch += 10; save"
    rehearsal = daemon.json("run", "each", script, "-n", status=1)
    assert _outcomes(rehearsal) == ["would save", "failed", "failed", "would save"]
    assert _contents(files) == before
    result = graftd.Run("run").each(script)
    assert _outcomes(result) == ["saved", "failed", "failed", "saved"]
    held = {name for name in open_files(daemon.pid) if name.startswith(os.getcwd() + "/run/")}
    assert held <= {str(files[0].absolute())}  # the idle session has moved to the new file
    assert _contents(files[1:3]) == before[1:3]
    assert sorted(os.listdir("run")) == sorted(file.name for file in files)
    for n in (0, 3):
        saved = torch.load(files[n])
        assert "optimizer" not in saved and saved["epoch"] == n + 11
        assert_same_weights(saved["model"], states[n])
        assert result["rows"][n]["bytesAfter"] == files[n].stat().st_size < len(before[n])


def test_anothers_unsaved_edits_are_spared(opened):
    files = write_run(drifting(2))
    opened(files[0]).set("epoch", 7)
    result = graftd.Run("run").each("rm optimizer; save")
    assert _outcomes(result) == ["failed", "saved"] and "unsaved" in result["rows"][0]["problem"]
    assert torch.load(files[0])["epoch"] == 1


def test_queries_exports_and_edits_that_are_not_saved(daemon):
    files = write_run(states := drifting(2))
    before, run = _contents(files), graftd.Run("run")
    assert daemon.out("run", "each", "cat epoch").split() == ["step-50.pt", "1", "step-100.pt", "2"]
    assert "end the script with `save`" in daemon.run("run", "each", "rm epoch", status=1).stderr
    with pytest.raises(graftd.UsageError, match=r"every checkpoint would write w\.pt"):
        run.each("export model w.pt -f")
    with pytest.raises(graftd.UsageError, match="no flag"):
        run.each("rm epoch; save; ls --nope")
    script = "export model {name}.safetensors"
    assert run.each(script, dry_run=True)["ok"] and os.listdir() == ["run"]
    assert run.each(script)["ok"]
    assert_same_weights(load_file("step-100.safetensors"), states[1])
    assert _contents(files) == before


def test_a_program_gives_calls(daemon):
    files = write_run(drifting(2))
    write(drifting(1)[0], 50)
    calls = [{"method": "rm", "params": {"paths": ["/epoch"]}}, {"method": "save", "params": {}}]
    run = graftd.Run("run")
    assert _outcomes(run.each(calls=calls, dry_run=True)) == ["failed", "would save"]
    assert "epoch" in torch.load(files[1])
    assert _outcomes(run.each(calls=calls)) == ["failed", "saved"]
    assert "epoch" not in torch.load(files[1])
    with pytest.raises(graftd.UsageError, match="not 'save'"):
        run.each(calls=calls[::-1])
