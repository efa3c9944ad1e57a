import os
import resource
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import graftd
from graftd_protocol import colours
from support.daemons import GRAFTD, bytes_read, open_files
from support.runs import drifting, write, write_run

KEY = "layers.1.fc.weight"


def _norm(values):
    return pytest.approx(float(values.norm()), rel=1e-5)


def _layer(weights, number):
    return torch.cat([w.flatten() for key, w in weights.items() if f".{number}." in key])


def test_figures_across_formats_and_past_a_broken_checkpoint(daemon):
    files = write_run(states := drifting(4))
    files[1].unlink()
    write(states[1], 100, extension="safetensors")
    os.truncate(files[2], 300)
    result = graftd.Run("run").timeline()
    assert result["suspect"] is None
    assert [bool(each["problem"]) for each in result["checkpoints"]] == [False, False, True, False]
    rows = {row["path"]: row for row in result["rows"]}
    assert list(rows) == ["/model/embed", "/model/head", *(f"/model/layers/{n}" for n in range(3))]
    a, b, _, d = (_layer(weights, 1) for weights in states)
    row = rows["/model/layers/1"]
    assert row["norms"] == [_norm(a), _norm(b), None, _norm(d)]
    assert row["changes"] == [None, _norm(b - a), None, _norm(d - b)]
    narrow = graftd.Run("run/*0.pt").timeline("model/layers/1")["rows"]
    assert [row["path"] for row in narrow] == [
        f"/model/layers/1/fc/{n}" for n in ("bias", "weight")
    ]
    with pytest.raises(graftd.NotFoundError, match="/nope"):
        graftd.Run("run").timeline("nope")


@pytest.mark.parametrize(
    ("start", "factor", "kind"),
    [(1, 10, "jump"), (2, 3, "jump"), (4, 1.5, "jump"), (4, 0, "jump"), (0, float("inf"), "inf")],
)
def test_the_first_fault_is_named(daemon, start, factor, kind):
    states = drifting(7)
    for weights in states[start:]:
        weights[KEY] = weights[KEY] * factor
    states[-1]["head.weight"][1, 1] = float("nan")
    files = write_run(states)
    result = graftd.Run("run").timeline()
    suspect = result["suspect"]
    assert (suspect["file"], suspect["kind"]) == (str(files[start].resolve()), kind)
    assert suspect["path"] == "/model/layers/1/fc/weight"
    assert result["firstNotFinite"]["step"] == (50 if kind == "inf" else 350)


def test_a_long_gap_and_an_infinite_mask_are_no_fault(daemon):
    states = drifting(5)
    states[4] = {key: weight + 0.1 * torch.randn_like(weight) for key, weight in states[4].items()}
    for step, weights in zip((1, 2, 3, 4, 1000), states, strict=True):
        write(weights | {"attn.mask": torch.full((2, 2), -float("inf"))}, step)
    assert graftd.Run("run").timeline()["ok"]


def test_text_and_picture(daemon):
    states = drifting(100)
    states[70][KEY][0, 0] = float("nan")
    write_run(states)
    lines = daemon.out("run", "timeline", "-o", "t.png", status=1).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines if "!" in line] == ["model/layers/1"]
    assert "first NaN at step 3550 (step-3550.pt)" in lines
    picture = Image.open("t.png")
    upper = picture.crop((0, 0, picture.width, picture.height - 50))  # without the legend
    assert colours.NAN in [colour for _, colour in upper.getcolors(1 << 16)]
    assert "already exists" in daemon.error("run", "timeline", "-o", "t.png")


def test_quantized_weights_count_by_their_decoded_values(daemon):
    codes = torch.randn(16, 16).to(torch.float8_e4m3fn)
    for step, scale in ((1, 0.01), (2, 0.011)):
        write(
            {"fc.weight": codes, "fc.weight_scale": torch.tensor(scale)}, step, "q", "safetensors"
        )
    [row] = graftd.Run("q").timeline()["rows"]
    norm = float(codes.float().norm())
    assert row["norms"] == pytest.approx([0.01 * norm, 0.011 * norm], rel=1e-2)
    assert row["changes"][1] == pytest.approx(0.001 * norm, rel=0.1)


def test_the_cache_outlasts_the_daemon_and_keeps_to_its_size(new_daemon):
    daemon, size = new_daemon(GRAFTD_CACHE_SIZE="200KB"), 1 << 20
    states = [{"w": torch.randn(size // 4)} for _ in range(8)]
    files = [write(weights, n, extension="safetensors") for n, weights in enumerate(states[:7])]
    before = graftd.Run("run").timeline()["rows"][0]["norms"]
    daemon.run("daemon", "stop")
    write_run(drifting(2), "other")
    graftd.Run("other").timeline()  # so that imports are not counted as reads
    files[0].unlink()
    write(states[7], 7, extension="safetensors")
    start = bytes_read(pid := daemon.pid)
    assert graftd.Run("run").timeline()["rows"][0]["norms"][:-1] == before[1:]
    assert 2 * size <= bytes_read(pid) - start < 3 * size
    expected, cache = graftd.Run("run").timeline(), Path(daemon.home, "cache")
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-2])
    assert graftd.Run("run").timeline() == expected
    write_run(drifting(40), "long")
    graftd.Run("long").timeline()
    assert 0 < 4096 * len(list(cache.iterdir())) <= 200_000


def test_a_thousand_checkpoints_under_a_low_limit_of_open_files(new_daemon):
    daemon = new_daemon()
    resource.prlimit(pid := daemon.start(), resource.RLIMIT_NOFILE, (1024, 1024))
    os.mkdir("run")
    for step in range(1100):
        save_file({"w": torch.full((4,), 1 + step / 1000)}, f"run/step-{step}.safetensors")
    norms = graftd.Run("run").timeline()["rows"][0]["norms"]
    assert norms == pytest.approx([2 + step / 500 for step in range(1100)], rel=1e-5)
    assert [row["health"] for row in graftd.Run("run").table()["rows"]] == ["ok"] * 1100
    assert not [name for name in open_files(pid) if "/run/step-" in name]


def test_follow_waits_for_whole_checkpoints_and_holds_no_file(daemon):
    states = drifting(4)
    states[3][KEY][0, 0] = float("nan")
    files = write_run(states[:2])
    whole = write(states[2], 150).read_bytes()
    os.truncate("run/step-150.pt", 700)
    os.utime("run/step-150.pt", (1e9, 1e9))
    words = [*GRAFTD, "run", "timeline", "--follow"]
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, preexec_fn=hear) as follower:
        try:
            assert next(line for line in follower.stdout if "checkpoints" in line).startswith("2 ")
            assert not [name for name in open_files(daemon.pid) if os.getcwd() in name]
            files[0].unlink()
            Path("run/step-150.pt").write_bytes(whole)
            assert next(follower.stdout).startswith("step 150 (step-150.pt): /model/")
            write(states[3], 200)
            assert "NaN or Inf in 1 layer" in next(follower.stdout)
            assert next(follower.stdout) == "first NaN at step 200 (step-200.pt)\n"
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 1
    assert len(next(graftd.Run("run").follow())["checkpoints"]) == 3
