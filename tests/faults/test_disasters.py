"""The disk and the trainer misbehave in the middle of a save."""

import os
import shutil
import signal
import subprocess
import sys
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


DYING = """
import os, runpy, sys
left = int(sys.argv.pop())
def dying(call):
    def counted(*arguments, **options):
        global left
        if os.path.exists(os.environ["GRAFTD_HOME"] + "/armed") and (left := left - 1) < 0:
            os._exit(9)
        return call(*arguments, **options)
    return counted
for name in ("rename", "replace", "link", "unlink", "fsync"):
    setattr(os, name, dying(getattr(os, name)))
runpy.run_module("graftd_daemon", run_name="__main__")
"""


def read_prefix(tf):
    try:
        reader = tf.train.load_checkpoint("./m.ckpt")
        return {
            name: reader.get_tensor(name).tolist() for name in reader.get_variable_to_shape_map()
        }
    except (tf.errors.OpError, ValueError):
        return None


def test_death_at_every_step_of_committing_a_tensorflow_checkpoint(new_daemon, tensorflow):
    daemon = new_daemon()
    old, new = {"a": [1.0], "b": [2.0]}, {"b": [5.0], "c": [1.0]}
    saved({key: torch.tensor(value) for key, value in old.items()}, "source.pt")
    seen = []
    for step in range(100):
        daemon.run("source.pt", "export", "/", "m.ckpt", "--format", "tensorflow", "-f")
        daemon.run("m.ckpt", "-c", "mv a c; set b 5")
        daemon.kill()
        process = subprocess.Popen([sys.executable, "-c", DYING, str(step)])
        wait_until(lambda: os.path.exists(daemon.socket))
        daemon.run("m.ckpt", "ls")
        Path(daemon.home, "armed").touch()
        is_saved = daemon.run("m.ckpt", "save", status=None).returncode == 0
        process.kill(), process.wait(), os.remove(f"{daemon.home}/armed")
        seen.append(tensorflow(read_prefix))
        assert seen[-1] in (old, new, None)
        assert daemon.out("m.ckpt", "ls") == "b\nc\n"
        assert tensorflow(read_prefix) in (old, new)
        daemon.run("m.ckpt", "-c", "save; close")
        assert tensorflow(read_prefix) == new
        assert not [name for name in os.listdir() if name.startswith(".")]
        if is_saved:
            break
    assert seen[0] == old and seen[-1] == new and is_saved
