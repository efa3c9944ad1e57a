"""Moving tensors to a device and sharing them there. `cpu:0` takes a GPU's path everywhere."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import graftd
from graftd.api.tensors import collected
from graftd_daemon.compute.memory.blocks import lay_out
from graftd_daemon.compute.memory.feed import Feed
from graftd_daemon.compute.worker.kernels import __main__ as worker
from graftd_daemon.compute.worker.kernels import devices
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import inline
from graftd_protocol import gpus
from graftd_protocol.device_memory import Conveyor
from support.comparing import assert_same_weights
from support.daemons import open_files, status_bytes, wait_until
from support.samples import saved, sparse_safetensors

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu:0", pytest.param("cuda:0", marks=needs_gpu)]
)


def on_cpu(state):
    return {key: value.cpu() for key, value in state.items()}


def in_use(daemon):
    return sum(budget["used"] for budget in daemon.json("daemon", "status")["budgets"])


@on_each_device
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz"])
def test_tensors_of_every_size_pass_through_the_window(opened, device, name):
    sizes = [0, 1, 17, 5000, 1 << 20, (1 << 20) + 1, 3, 5_000_000, 700_000, 700_000, 2]
    state = {f"t{n}": torch.arange(size, dtype=torch.int32) + n for n, size in enumerate(sizes)}
    if name == "a.npz":  # deflated, so it can only be read in order
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
            for key, value in state.items():
                with archive.open(f"{key}.npy", "w") as file:
                    np.save(file, value.numpy())
    else:
        (torch.save if name == "a.pt" else save_file)(state, name)
    checkpoint = opened(name)
    checkpoint.cp("t3", "copy")
    state["copy"] = state["t3"]
    for prepare in (dict, lambda: checkpoint.load("t{3,7}"), lambda: checkpoint.load(to=device)):
        prepare()
        found = {k: torch.as_tensor(v) for k, v in checkpoint.state_dict(device=device).items()}
        assert found["t1"].device.type == torch.device(device).type
        assert found["copy"].data_ptr() != found["t3"].data_ptr()
        assert_same_weights(on_cpu(found), state)


@on_each_device
@pytest.mark.parametrize("count", [1000, 3_000_000])
def test_damage_does_not_reach_a_device(opened, daemon, device, count):
    saved({"w": torch.ones(count)}, "a.pt")
    with open("a.pt", "r+b") as file:
        file.seek(2 * count)
        file.write(b"\xff")
    checkpoint, before = opened("a.pt"), in_use(daemon)
    with pytest.raises(graftd.ChecksumError, match="mismatch in w"):
        checkpoint.state_dict(device=device)
    with pytest.raises(graftd.ChecksumError, match="mismatch in w"):
        checkpoint.load(to=device)
    assert in_use(daemon) == before


@on_each_device
def test_the_host_holds_only_a_window(new_daemon, tmp_path, device):
    pid = new_daemon().start()
    checkpoint = graftd.open(sparse_safetensors(tmp_path / "big.safetensors", 200 << 20))
    attachment = checkpoint._attachment
    fetched = attachment.ask("fetch", {"windowed": True})
    with collected(fetched) as [window]:
        assert os.fstat(window).st_size <= 64 << 20
    attachment.call("graftd/download", {"download": fetched["blocks"][0]["download"], "stop": True})
    before = status_bytes(pid, "VmHWM")
    assert checkpoint.state_dict(device=device)["w"].nbytes == 200 << 20
    assert status_bytes(pid, "VmHWM") - before < 80 << 20
    wait_until(lambda: not any("memfd" in name for name in open_files(pid)))


def test_a_half_of_the_window_is_left_alone_while_the_other_fills():
    content = os.urandom(1 << 20) * 37 + b"end"
    placed, size = lay_out({inline(content): "w"})
    feed, block, pending = Feed(placed, size, ReadContext()), bytearray(size), []
    window = memoryview(bytearray(feed.window_bytes))
    while pending or not feed.is_done:
        late, pending = pending, feed.fill(window)
        for at, start, nbytes in late:
            block[start : start + nbytes] = window[at : at + nbytes]
    assert block == content


@on_each_device
def test_an_alias_has_its_own_storage_and_outlasts_an_unload(opened, daemon, device):
    checkpoint = opened(saved({"big": torch.ones(1 << 20), "small": torch.ones(16)}, "a.pt"))
    before = in_use(daemon)
    checkpoint.load(to=device)
    checkpoint.state_dict(device=device)["small"].zero_()
    assert checkpoint["small"][0] == 1
    small = checkpoint.state_dict(device=device, alias=True)["small"][:8]
    assert small.fill_(2).sum() == 16 and checkpoint["small"][0] == 2
    assert os.path.getsize(saved(small, "small.pt")) < 5000
    assert "a program uses 4.2 MB" in checkpoint.unload()["notices"][0]
    assert in_use(daemon) > before and small.sum() == 16
    del small
    gc.collect()  # torch 2.6 leaves what it has saved in a cycle
    wait_until(lambda: in_use(daemon) == before)


@on_each_device
def test_a_handle_that_is_not_opened_or_whose_holder_is_killed_pins_nothing(opened, daemon, device):
    checkpoint, before = opened(saved({"w": torch.ones(1000)}, "a.pt")), in_use(daemon)
    checkpoint.load(to=device)
    params = {"cuda": True, "windowed": True}
    with graftd.open("a.pt") as other:
        assert other._attachment.ask("fetch", params)["blocks"][0]["cuda"]
    with collected(checkpoint._attachment.ask("fetch", params)) as descriptors:
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=descriptors)
    with holder:
        checkpoint.unload()
        assert in_use(daemon) > before
        holder.kill()
    wait_until(lambda: in_use(daemon) == before)


@on_each_device
def test_a_fallback_through_the_host_says_why(opened, daemon, device, monkeypatch):
    checkpoint, before = opened(saved({"w": torch.ones(1000)}, "a.pt")), in_use(daemon)
    checkpoint.load(to=device)
    monkeypatch.setattr(torch, "__version__", "1.0.0")
    with pytest.warns(graftd.CheckpointWarning, match="no aliases.*has torch .*, not 1.0.0"):
        found = checkpoint.state_dict(device=device, alias=True)["w"]
    assert found.sum() == 1000
    released = checkpoint._attachment.ask("fetch", {"cuda": True})
    assert released["blocks"][0]["cuda"] is None and "through the host" in released["warnings"][0]
    assert not checkpoint.unload()["notices"]
    assert in_use(daemon) == before


@on_each_device
def test_saved_bytes_do_not_depend_on_residency(opened, device):
    odd = torch.tensor([0x7FC00001, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    checkpoint = opened(saved({"w": torch.cat([torch.randn(5000), odd])}, "a.pt"))
    checkpoint.export("/", "before.safetensors", dtype="bfloat16")
    checkpoint.load(to=device)
    checkpoint.export("/", "after.safetensors", dtype="bfloat16")
    with open("before.safetensors", "rb") as before, open("after.safetensors", "rb") as after:
        assert before.read() == after.read()


@needs_gpu
def test_the_gpu_gets_its_memory_back_whatever_allocator_the_trainer_has(new_daemon, tmp_path):
    new_daemon(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    checkpoint = graftd.open(sparse_safetensors(tmp_path / "big.safetensors", 1 << 30))
    checkpoint.load(to="cuda:0")
    for _ in range(3):
        assert not checkpoint.state_dict(device="cuda:0", alias=True)["w"][:100].any()
    free = torch.cuda.mem_get_info(0)[0]
    checkpoint.unload()
    assert torch.cuda.mem_get_info(0)[0] - free > 1 << 29


@needs_gpu
def test_a_window_is_pinned_and_a_refusal_is_harmless():
    window, device = torch.ones(1 << 20, dtype=torch.uint8), torch.device("cuda:0")
    first, second = Conveyor(window, device), Conveyor(window, device)
    assert first.is_pinned and window.is_pinned() and not second.is_pinned
    second.send([(0, target := torch.zeros(100, dtype=torch.uint8, device=device))])
    assert target.sum() == 100
    second.close()
    first.close()
    assert not window.is_pinned()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_gpu_is_the_one_that_the_caller_numbers_so(opened, daemon):
    checkpoint = opened(saved({"w": torch.ones(10)}, "a.pt"))
    second = {"CUDA_VISIBLE_DEVICES": f"GPU-{gpus.visible()[1]}"}
    daemon.run("a.pt", "load", "--to", "cuda:0", env=second)
    assert checkpoint.ls("w")["entries"][0]["resident"] == "cuda:1"


# The rest run against stand-ins for the driver and the runtime, written from their documentation.

DRIVER = """
#include <stdlib.h>
#include <string.h>
static const char *seen(void) { return getenv("CUDA_VISIBLE_DEVICES"); }
int cuInit(unsigned flags) { return *seen() ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = (strlen(seen()) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, seen()[2 * device], 16); return 0; }
"""


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc") or torch.cuda.is_available(),
    reason="needs a C compiler on Linux, and no real GPU",
)
def test_the_caller_names_its_gpu_by_uuid(daemon, tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    saved({"w": torch.ones(10)}, "a.pt")
    daemon.start()

    def refusal(visible, name):
        env = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": visible}
        return daemon.error("a.pt", "load", "--to", name, env=env)

    assert "your cuda:1 is GPU-33333333-3333-3333-3333-333333333333" in refusal("5,3", "cuda:1")
    assert "sees 1 GPU, with CUDA_VISIBLE_DEVICES=5" in refusal("5", "cuda:1")
    assert "there is no cuda: this process sees 0 GPUs" in refusal("", "cuda")


def test_the_worker_finds_a_gpu_by_uuid(monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda: ["a", "b"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    sizes = [SimpleNamespace(total_memory=size) for size in (10, 20)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: sizes[device.index])
    assert devices.describe(None, "cuda:0", "b") == ["cuda:1", 20]


@pytest.mark.parametrize("status", [0, 712])
def test_pinning_is_done_on_a_spare_thread_and_undone(monkeypatch, status):
    calls, own = [], threading.local()

    def record(name):
        return lambda *_: calls.append((name, own.device.index)) or status

    runtime = SimpleNamespace(cudaHostRegister=record("pin"), cudaHostUnregister=record("unpin"))
    stream = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(own, "device", device))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    conveyor = Conveyor(torch.arange(8, dtype=torch.uint8), torch.device("cuda:3"))
    conveyor.send([(4, target := torch.zeros(2, dtype=torch.uint8))])
    conveyor.close()
    assert calls == [("pin", 3), "wait", "wait"] + [("unpin", 3)] * (status == 0)
    assert target.tolist() == [4, 5] and not hasattr(own, "device")


@pytest.mark.parametrize(
    ("cause", "is_sticky"),
    [("CUDA-capable device(s) is/are busy or unavailable", False), ("an illegal access", True)],
)
def test_only_a_lost_context_ends_the_worker(monkeypatch, cause, is_sticky):
    def fail(*_):
        raise RuntimeError(f"CUDA error: {cause}\nFor debugging consider...")

    monkeypatch.setitem(worker._KERNELS, "devices.allocate", fail)
    monkeypatch.setattr(devices, "_used", {torch.device("cuda:1")})
    monkeypatch.setattr(torch.cuda, "synchronize", fail if is_sticky else lambda device: None)
    code, message, is_fatal = worker._run("devices.allocate", None, {})
    assert (code, is_fatal) == (graftd.DeviceError.code, is_sticky) and cause in message
