"""The disk and the trainer misbehave in the middle of a save."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from support.daemons import GRAFTD, bytes_read, wait_until
from support.samples import saved, sparse_safetensors
from support.wire import RpcError

SIZE = 1 << 30


def _during_a_save(daemon, action):
    """The save is held at its first bytes by stopping the daemon, so the action cannot be late."""
    pid, client = daemon.start(), daemon.connect()
    client.open(sparse_safetensors(Path("a.safetensors").absolute(), SIZE))
    client.do("mv", sources=["/w"], destination="/v")

    before = bytes_read(pid)
    saving = client.start("save", destination=os.path.abspath("b.safetensors"))
    wait_until(lambda: bytes_read(pid) > before + (16 << 20))
    os.kill(pid, signal.SIGSTOP)
    try:
        assert not os.path.exists("b.safetensors")
        action()
    finally:
        os.kill(pid, signal.SIGCONT)
    return client.result(saving)


def _replace():
    Path("new").write_bytes(b"something else")
    os.replace("new", "a.safetensors")


@pytest.mark.parametrize("action", [lambda: os.remove("a.safetensors"), _replace])
def test_a_source_that_is_deleted_or_replaced_is_still_saved_whole(new_daemon, action):
    _during_a_save(new_daemon(), action)
    with safe_open("b.safetensors", "pt") as file:
        assert file.get_slice("v").get_shape() == [SIZE] and file.get_slice("v")[-1:] == 0
    os.remove("b.safetensors")


@pytest.mark.parametrize("mode", ["r+b", "wb"])
def test_a_source_that_is_overwritten_stops_the_save(new_daemon, mode):
    def overwrite():
        with open("a.safetensors", mode) as file:
            file.seek(SIZE // 2)
            file.write(b"new")

    with pytest.raises(RpcError, match="changed"):
        _during_a_save(new_daemon(), overwrite)
    assert os.listdir() == ["a.safetensors"]


def test_a_read_only_folder(new_daemon):
    daemon, start = new_daemon(), [*GRAFTD, "daemon", "start"]
    if os.getuid() == 0:  # root may write anywhere, unless it gives that up
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv, or a user other than root")
        start = ["setpriv", "--bounding-set=-dac_override", *start]
    subprocess.run(start, check=True, capture_output=True)
    os.mkdir("kept")
    saved({"a": torch.ones(2), "b": 1}, "kept/a.pt")
    os.chmod("kept", 0o555)
    daemon.run("kept/a.pt", "rm", "b")
    assert "Permission denied" in daemon.error("kept/a.pt", "save")
    daemon.run("kept/a.pt", "save", "b.pt")
    assert os.listdir("kept") == ["a.pt"] and list(torch.load("b.pt")) == ["a"]
