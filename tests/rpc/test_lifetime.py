"""Starting, stopping, and staying up."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from support.daemons import GRAFTD, is_running, open_files, wait_until
from support.samples import saved


def test_twenty_racing_first_calls_start_one_daemon(new_daemon):
    daemon = new_daemon()
    saved({"a": 1}, "a.pt")
    calls = [
        subprocess.Popen([*GRAFTD, "a.pt", "set", f"k{n}", "1"], stderr=subprocess.DEVNULL)
        for n in range(20)
    ]
    assert [call.wait() for call in calls] == [0] * 20
    assert daemon.log().count("is listening") == 1
    assert daemon.json("a.pt", "status")["unsaved"] == 20


def test_stop_and_close_refuse_to_drop_unsaved_edits(new_daemon):
    daemon = new_daemon()
    assert daemon.json("daemon", "status") == {"pid": None, "sessions": []}
    saved({"a": 1, "b": 2}, "a.pt")
    for refused in (["daemon", "stop"], ["a.pt", "close"]):
        daemon.run("a.pt", "rm", "a")
        assert "unsaved edit" in daemon.error(*refused)
        assert daemon.out("a.pt", "ls") == "b\n"
        daemon.run(*refused, "-f")
        assert daemon.out("a.pt", "ls") == "a\nb\n"


def test_an_idle_daemon_exits_unless_it_holds_something(new_daemon):
    daemon = new_daemon(GRAFTD_IDLE_SECONDS="0.5")
    saved({"a": torch.ones(1)}, "a.pt")
    for holding, releasing in ((["rm", "a"], "undo"), (["load"], "unload")):
        daemon.run("a.pt", *holding)
        pid, idle = daemon.pid, new_daemon(GRAFTD_IDLE_SECONDS="1")
        clock = idle.start()
        wait_until(lambda clock=clock: not is_running(clock))
        assert is_running(pid)
        daemon.run("a.pt", releasing)
        wait_until(lambda pid=pid: not is_running(pid))


def test_a_deleted_socket_comes_back(new_daemon):
    daemon = new_daemon()
    saved({"a": 1, "b": 2}, "a.pt")
    daemon.run("a.pt", "rm", "a")
    pid = daemon.pid
    os.unlink(daemon.socket)
    assert daemon.out("a.pt", "ls") == "b\n"
    assert daemon.pid == pid


def test_a_home_too_long_for_a_socket_address(new_daemon, tmp_path):
    daemon = new_daemon(GRAFTD_HOME=str(tmp_path / ("long name é" * 15)))
    saved({"a": torch.ones(1)}, "a.pt")
    assert daemon.out("a.pt", "py", "print(a.item())") == "1.0\n"


def test_without_a_home_the_xdg_folders_are_used(new_daemon, tmp_path):
    (tmp_path / "run").mkdir()
    folders = {"XDG_RUNTIME_DIR": str(tmp_path / "run"), "XDG_STATE_HOME": str(tmp_path / "state")}
    daemon = new_daemon(GRAFTD_HOME="", **folders)
    saved({"a": 1}, "a.pt")
    daemon.run("a.pt", "rm", "a")
    assert (tmp_path / "run/graftd/socket").is_socket()
    assert list((tmp_path / "state/graftd").glob("sessions/*/journal"))


def test_run_stays_in_the_foreground_and_keeps_edits_when_terminated(new_daemon):
    daemon = new_daemon()
    process = subprocess.Popen([*GRAFTD, "daemon", "run"], stderr=subprocess.DEVNULL)
    wait_until(lambda: os.path.exists(daemon.socket))
    assert json.loads(daemon.out("--json", "daemon", "status"))["pid"] == process.pid
    assert f"already running, with pid {process.pid}" in daemon.error("daemon", "run")
    daemon.run(saved({"a": 1, "b": 2}, "a.pt"), "rm", "a")
    process.terminate()
    assert process.wait() == 0
    assert daemon.out("a.pt", "ls") == "b\n"


def _as_it_dies(daemon, action):
    """A stopped daemon is like a dying one: it holds its lock and socket, and does not answer."""
    pid = daemon.start()
    os.kill(pid, signal.SIGSTOP)
    command = [*GRAFTD, "--json", "daemon", action]
    call = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # The listener, and the connection that waits in its queue.
    wait_until(lambda: Path("/proc/net/unix").read_text().count(daemon.socket) > 1)
    os.kill(pid, signal.SIGKILL)
    return call


@pytest.mark.parametrize("action", ["status", "stop", "start"])
def test_a_dying_daemon_counts_as_gone(new_daemon, action):
    daemon = new_daemon()
    call = _as_it_dies(daemon, action)
    assert json.loads(call.communicate()[0])["pid"] == daemon.pid
    assert (daemon.pid is not None) == (action == "start")


def test_run_takes_over_from_a_dying_daemon(new_daemon):
    daemon = new_daemon()
    call = _as_it_dies(daemon, "run")
    wait_until(lambda: daemon.pid == call.pid)
    call.terminate()
    assert call.communicate() == (b"", None) and call.returncode == 0


def test_stdio_does_not_attach_to_a_dying_daemon(new_daemon):
    call = _as_it_dies(new_daemon(), "stdio")
    body = b'{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}'
    call.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    call.stdin.flush()
    assert call.stdout.readline().startswith(b"Content-Length")
    call.communicate()


def test_the_daemon_never_imports_torch_and_lets_go_of_closed_files(new_daemon, tmp_path):
    daemon = new_daemon()
    saved({"a": torch.ones(300, 300).t(), "b": torch.ones(1)}, "a.pt")
    daemon.run(
        "a.pt", "-c", "cat; hash; load; export / h.pt --dtype half; rm b; save; undo; close -f"
    )
    pid = daemon.pid
    assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    wait_until(lambda: not any(str(tmp_path) in name for name in open_files(pid)))
