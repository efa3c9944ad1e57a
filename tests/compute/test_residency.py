"""Resident tensors. `cpu:0` is held by the worker as a GPU is, so it runs that code everywhere."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import transformers

import graftd
from support.comparing import assert_same, assert_same_weights
from support.daemons import is_running, wait_until
from support.samples import network, pretrained, saved, sparse_safetensors

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", "cpu:0", pytest.param("cuda:0", marks=needs_gpu)]


def weights():
    state = network().state_dict()
    state["big"] = torch.randn(5_000_000)
    state["tied"], state["view"] = state["big"], state["big"][10:500:7]
    return state


def bytes_read(daemon):
    with open(f"/proc/{daemon.pid}/io") as counts:
        return int(counts.readline().split()[1])


def resident(daemon, checkpoint):
    [session] = [
        s for s in daemon.json("daemon", "status")["sessions"] if s["file"] == checkpoint.file
    ]
    return {held["device"]: held["bytes"] for held in session["resident"]}


@pytest.mark.parametrize("device", DEVICES)
def test_resident_tensors_are_served_and_computed_on_without_the_disk(opened, daemon, device):
    state = weights()
    checkpoint = opened(saved(state, "a.pt"))
    checkpoint.export("features", "warm.pt", dtype="half")
    checkpoint.load(to=device)
    assert 20_000_000 < resident(daemon, checkpoint)[device] < 20_100_000
    assert checkpoint.ls("big")["entries"][0]["resident"] == device
    before = bytes_read(daemon)
    fetched = checkpoint.state_dict()
    assert bytes_read(daemon) - before < 1_000_000
    assert_same_weights(fetched, state)
    assert fetched["tied"].data_ptr() == fetched["big"].data_ptr()
    fetched["big"].zero_()
    assert torch.equal(checkpoint["big"], state["big"])
    if device != "cpu":
        before = bytes_read(daemon)
        checkpoint.export("big", "half.pt", dtype="half")
        assert bytes_read(daemon) - before < 1_000_000
        assert torch.equal(torch.load("half.pt"), state["big"].half())
    assert checkpoint.status()["revision"] == 0
    checkpoint.unload("big")
    assert resident(daemon, checkpoint)[device] < 100_000
    checkpoint.unload()
    assert resident(daemon, checkpoint) == {}


def test_on_the_cpu_there_is_no_copy(opened):
    def anonymous_kb():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))

    checkpoint = opened(saved({"big": torch.ones(20_000_000)}, "a.pt"))
    checkpoint.load()
    before, state = anonymous_kb(), checkpoint.state_dict()
    assert state["big"].max() == 1
    assert anonymous_kb() - before < 20_000


def test_residency_outlasts_edits_and_saves_and_copies_stay_apart(opened):
    checkpoint = opened(saved({"a": torch.ones(5000)}, "a.pt"))
    checkpoint.load()
    checkpoint.cp("a", "b")
    state = checkpoint.state_dict()
    state["a"].zero_()
    assert state["b"][0] == 1
    checkpoint.rm("b")
    checkpoint.mv("a", "c")
    checkpoint.save()
    assert checkpoint.ls("c")["entries"][0]["resident"] == "cpu"


def test_a_part_is_unloaded_after_a_save(opened, daemon):
    checkpoint = opened(saved({"a": torch.ones(50_000), "b": torch.ones(5000)}, "a.pt"))
    checkpoint.load()
    checkpoint.mv("a", "c")
    checkpoint.save()
    checkpoint.unload("c")
    assert resident(daemon, checkpoint) == {"cpu": 20_000}
    assert checkpoint.ls("b")["entries"][0]["resident"] == "cpu"


def test_a_part_is_unloaded_without_room_to_move_the_rest(new_daemon):
    daemon = new_daemon(GRAFTD_MEMORY_BUDGET="1MB")
    state = {"a": torch.randn(128_000), "b": torch.randn(64_000), "c": torch.randn(32_000)}
    checkpoint = graftd.open(saved(state, "a.pt"))
    checkpoint.load()
    checkpoint.unload("c")
    assert resident(daemon, checkpoint) == {"cpu": 768_000}
    assert_same_weights(checkpoint.state_dict(), state)
    checkpoint.rm("c")
    os.truncate("a.pt", 10)
    with pytest.warns(graftd.CheckpointWarning) as caught:
        checkpoint.unload("b")
        assert torch.equal(checkpoint["a"], state["a"])
    assert any("nothing was freed" in str(each.message) for each in caught)


def test_the_budget_is_kept_to(new_daemon):
    daemon = new_daemon(GRAFTD_MEMORY_BUDGET="1MB")
    saved(weights(), "a.pt")
    daemon.run("a.pt", "load", "features")
    assert "would pass the budget of 1.0 MB" in daemon.error("a.pt", "load")
    assert "on cpu" in daemon.out("daemon", "status")


def test_an_absent_device_is_a_clear_error(opened):
    checkpoint = opened(saved(network().state_dict(), "a.pt"))
    for use in (
        lambda: checkpoint.load(to="cuda:99"),
        lambda: checkpoint.state_dict(device="cuda:99"),
    ):
        with pytest.raises(graftd.DeviceError, match="cuda:99"):
            use()
    with pytest.raises(graftd.DeviceError, match="not a device"):
        checkpoint.load(to="gpu")
    assert_same_weights(checkpoint.state_dict(), network().state_dict())


def test_a_dead_worker_takes_nothing_with_it(new_daemon, tmp_path):
    daemon, state = new_daemon(), weights()
    checkpoint = graftd.open(saved(state, "a.pt"))
    checkpoint.rm("view")
    checkpoint.load(to="cpu:0")
    worker = daemon.json("daemon", "status")["worker"]
    os.kill(worker, signal.SIGSTOP)
    client = daemon.connect()
    client.open(tmp_path / "a.pt")
    exporting = client.start(
        "export", path="/", destination=f"{tmp_path}/b.pt", dtype="half", workDoneToken=1
    )
    client.event("$/progress")
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(Exception, match="the torch worker died"):
        client.result(exporting)
    assert resident(daemon, checkpoint) == {}
    checkpoint.export("/", "b.pt", dtype="half")
    assert_same(torch.load("b.pt")["big"], state["big"].half())
    worker = daemon.json("daemon", "status")["worker"]
    daemon.kill()
    wait_until(lambda: not is_running(worker))


GENERATE = """
import sys, graftd, transformers
folder, device = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_config(config)
state = graftd.open(folder).state_dict(device=device)
report = model.load_state_dict(state, strict=False, assign=True)
assert report.missing_keys == ["lm_head.weight"], report
model.tie_weights()
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = tokenizer("The capital of France", return_tensors="pt").to(device)
print(tokenizer.decode(model.to(device).eval().generate(**tokens, max_new_tokens=8)[0]))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_distilgpt2_generates_in_a_second_process(opened, daemon, device):
    folder = pretrained("distilbert/distilgpt2")
    opened(folder).load(to=device)
    before = bytes_read(daemon)
    done = subprocess.run(
        [sys.executable, "-c", GENERATE, folder, device], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert bytes_read(daemon) - before < 5_000_000
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("The capital of France", return_tensors="pt").to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    assert done.stdout == tokenizer.decode(model.generate(**tokens, max_new_tokens=8)[0]) + "\n"


@needs_gpu
def test_a_full_gpu_is_a_clear_error(new_daemon, tmp_path):
    new_daemon(GRAFTD_GPU_BUDGET="1PB")
    size = torch.cuda.get_device_properties(0).total_memory + (1 << 30)
    checkpoint = graftd.open(sparse_safetensors(tmp_path / "big.safetensors", size))
    with pytest.raises(graftd.DeviceError, match="out of memory"):
        checkpoint.load(to="cuda:0")
    assert checkpoint["w[5]"] == 0
