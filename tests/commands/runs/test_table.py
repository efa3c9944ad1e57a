import csv
import io
import os
import shutil
from pathlib import Path

import pytest
import torch

import graftd
from support.runs import drifting, write, write_run


def _names(result):
    return [row["name"] for row in result["rows"]]


def test_rows_of_a_mixed_run_with_broken_checkpoints(daemon):
    states = drifting(5)
    states[4]["head.weight"][0, 0] = float("nan")
    for step, weights, loss in zip((5, 10, 20, 100, 200), states, (3, 2, 9, 0, 0), strict=True):
        write(weights, step, val_loss=torch.tensor(float(loss)))
    os.truncate("run/step-100.pt", 500)
    os.rename("run/step-20.pt", "run/a-best.pt")
    write(states[0], 15, extension="safetensors")
    os.symlink("step-10.pt", "run/latest.pt")
    for junk in ("log.txt", "training_args.bin", "step-300.pt.tmp", ".hidden.pt"):
        Path("run", junk).write_text("x")
    result = daemon.json("run", "table")
    assert [(r["step"], r["health"], r["values"]["/val_loss"]) for r in result["rows"]] == [
        (5, "ok", 3),
        (10, "ok", 2),
        (15, "ok", None),
        (20, "ok", 9),
        (100, "unreadable", None),
        (200, "damaged", 0),
    ]
    assert all(row["bytes"] == os.path.getsize(row["file"]) for row in result["rows"])
    assert result["best"]["file"].endswith("step-10.pt")
    assert graftd.Run("run/*").table() == result
    text = daemon.out("run", "table")
    assert "step-100.pt: the file is truncated" in text and "head/weight: 1 NaN" in text
    assert graftd.Run("run").table(quick=True)["rows"][-1]["health"] == "unchecked"


def test_given_values_and_csv(daemon):
    texts = ["=1+1", "-2", 'a,"b"\nc', "\t@x"]
    for step, text in enumerate(texts):
        write(drifting(1)[0], step, note=text, score=-0.5)
    output = daemon.out("run", "table", "note", "score", "optimizer/param_groups/*/lr", "--csv")
    header, *rows = csv.reader(io.StringIO(output), quoting=csv.QUOTE_NONNUMERIC)
    assert header[4:7] == ["/note", "/score", "/optimizer/param_groups/0/lr"]
    assert [row[4] for row in rows] == ["'=1+1", "'-2", texts[2], "\\x09@x"]
    assert rows[0][5:7] == [-0.5, 0.1]
    with pytest.raises(graftd.NotFoundError, match="has /nope"):
        graftd.Run("run").table("nope")


def test_a_rewrite_that_keeps_size_and_time_is_seen(daemon):
    [weights] = drifting(1)
    for epoch in (1, 2):
        write(weights, 1, epoch=epoch)
        assert graftd.Run("run").table("epoch")["rows"][0]["values"] == {"/epoch": epoch}


def test_ways_to_name_a_run(daemon):
    files = write_run(drifting(3), "odd[1]")
    expected = ["step-50.pt", "step-100.pt", "step-150.pt"]
    assert _names(daemon.json(*files[::-1], "table")) == expected
    assert _names(graftd.Run("odd[1]/step-*.pt").table()) == expected
    shutil.copytree("odd[1]", "version_0/checkpoints")
    assert _names(graftd.Run("version_0").table()) == expected
    for step in (9, 10):
        write(drifting(1)[0], step, "loose", "safetensors")
    assert [row["step"] for row in graftd.Run("loose").table()["rows"]] == [9, 10]
    assert "no checkpoint matches" in daemon.error("nothing*.pt", "table")
    with pytest.raises(graftd.UsageError, match="not valid Unicode"):
        graftd.Run("\ud800").table()
    assert "gone.pt: no such file" in daemon.error(files[0], "gone.pt", "table")


def test_a_command_for_one_checkpoint_points_to_those_for_a_run(daemon):
    files = write_run(drifting(3))
    for run in (files, ["run/*.pt"], ["run"]):
        message = daemon.error(*run, "cat", "epoch")
        assert "3 checkpoints" in message and "table epoch" in message
    assert "each 'rm epoch; save'" in daemon.error(*files, "-c", "rm epoch; save")
    assert torch.load(files[0])["epoch"] == 1


def test_completion(daemon):
    write_run(drifting(2))
    for line, expected in (
        ("run/step-50.pt run/step-100.pt timel", "timeline"),
        ("run table epo", "epoch"),
    ):
        assert daemon.out("completion", "--plain", f"graftd {line}").split() == [expected]


def test_avg_takes_a_glob_in_step_order_and_counts_itself_once(opened):
    files = write_run(states := drifting(3))
    checkpoint = opened(files[2])
    checkpoint.avg("run/*.pt", weights=[1, 2, 5])
    first, second, own = (weights["head.weight"] for weights in states)
    torch.testing.assert_close(checkpoint["model/head.weight"], (own + 2 * first + 5 * second) / 8)


@pytest.mark.parametrize("command", ["table", "timeline"])
def test_one_ranks_file_is_named_as_that_each_time(daemon, command):
    weights, shapes = {"w": torch.empty(0), "b": torch.ones(2)}, [{"w": torch.Size((2, 4))}]
    torch.save({"module": weights, "param_shapes": shapes}, "rank.pt")
    for _ in range(2):  # the second time, its figures are cached
        assert "one rank's file" in daemon.run("rank.pt", command).stderr
