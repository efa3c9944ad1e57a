"""Machines that share a home folder, on file systems that behave as network ones do."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from support.daemons import GRAFTD
from support.hosts import cluster
from support.samples import saved
from support.wire import RpcError


@pytest.fixture
def host(tmp_path):
    saved({"x": 1, "y": 2}, "m.pt")
    with cluster(tmp_path / "home") as make:
        yield make


def test_each_machine_has_its_own_daemon_socket_and_log(host):
    a, b = host("a"), host("b")
    pids = a.start(), b.start()
    assert pids[0] != pids[1] and (a.pid, b.pid) == pids
    assert (a.socket, b.socket) == (f"{a.home}/socket", f"{a.home}/hosts/b/socket")
    logs = [log.read_text() for log in Path(a.home).rglob("daemon.log")]
    assert [log.count("is listening") for log in logs] == [1, 1]
    a.run("daemon", "stop")
    assert b.pid == pids[1]


def test_edits_follow_the_user_to_a_machine_that_had_only_looked(host):
    a, b = host("a"), host("b")
    b.run("m.pt", "ls")
    a.run("m.pt", "-c", "mv x from_a; set y 3")
    assert b.waiting == [("m.pt", 2, "a", True)]
    assert f"graftd on a (pid {a.pid}) is editing" in b.error("m.pt", "rm", "y")
    b.run("m.pt", "close", "-f")
    b.run("m.pt", "ls")
    a.end(signal.SIGTERM)
    assert b.waiting == [("m.pt", 2, "a", False)]
    assert "recovered 2 unsaved edits" in b.run("m.pt", "mv", "y", "from_b").stderr
    b.end()
    a.run("m.pt", "save")
    assert torch.load("m.pt") == {"from_a": 1, "from_b": 3}
    assert a.waiting == []


def test_an_attached_client_is_told_of_edits_that_were_left_meanwhile(host):
    a, b = host("a"), host("b")
    client = b.connect("tester")
    session = client.call("graftd/open", {"file": os.path.realpath("m.pt")})["session"]
    a.run("m.pt", "mv", "x", "from_a")
    a.end()
    with pytest.raises(RpcError, match="`recover` brings them back"):
        client.call("graftd/rm", {"session": session, "paths": ["/y"]})
    assert client.call("graftd/recover", {"session": session})["effects"] == ["mv /x /from_a"]
    client.call("graftd/rm", {"session": session, "paths": ["/y"]})
    b.end()
    b.run("m.pt", "save")
    assert torch.load("m.pt") == {"from_a": 1}


def test_a_machine_whose_edits_are_all_undone_holds_nobody_up(host):
    a, b = host("a"), host("b")
    a.run("m.pt", "-c", "rm x; undo")
    b.run("m.pt", "rm", "y")
    assert "graftd on b" in a.error("m.pt", "redo")
    a.end(), b.end()
    assert a.out("m.pt", "ls") == "x\n"


@pytest.mark.parametrize("is_copy", [False, True])
def test_one_path_is_a_different_file_on_each_machine(host, is_copy):
    a, b = host("a"), host("b")
    a.run("m.pt", "mv", "x", "from_a")
    os.rename("m.pt", "disk-a")
    shutil.copy2("disk-a", "m.pt") if is_copy else saved({"x": 10, "y": 20}, "m.pt")
    b.run("m.pt", "mv", "y", "from_b")
    a.end(), b.end()
    assert sorted(b.waiting, key=str) == [("m.pt", 1, "a", False), ("m.pt", 1, None, False)]
    b.run("m.pt", "save")
    assert list(torch.load("m.pt")) == ["x", "from_b"]
    os.rename("disk-a", "m.pt")
    a.run("m.pt", "save")
    assert torch.load("m.pt") == {"from_a": 1, "y": 2}


def test_edits_of_another_file_are_made_here_only_on_request(host):
    a, b = host("a"), host("b")
    a.run("m.pt", "mv", "x", "from_a")
    a.end()
    saved({"x": 10, "y": 20}, "m.pt")
    listing = b.run("m.pt", "ls")
    assert listing.stdout == "x\ny\n" and "`recover a`" in listing.stderr
    assert "no edits from c" in b.error("m.pt", "recover", "c")
    assert b.out("m.pt", "recover", "a") == "mv /x /from_a\n"
    b.end()
    b.run("m.pt", "save")
    assert torch.load("m.pt") == {"from_a": 10, "y": 20}
    assert b.waiting == []


def test_without_flock_a_machine_has_one_daemon_that_recovers(host):
    a = host("a", flock="ENOSYS")
    calls = [subprocess.Popen([*GRAFTD, "m.pt", "set", key, "0"], env=a.env) for key in "pqr"]
    assert [call.wait() for call in calls] == [0] * 3
    assert a.log().count("is listening") == 1
    a.end()
    assert a.json("m.pt", "status")["unsaved"] == 3
    a.run("daemon", "stop", "-f")
    assert a.pid is None


def test_without_flock_edits_pass_on_when_their_daemon_signs_off_or_on_request(host):
    a, b = host("a", flock="ENOLCK"), host("b", flock="EOPNOTSUPP")
    a.run("m.pt", "mv", "x", "from_a")
    assert "`recover a`" in b.error("m.pt", "rm", "y")
    a.end(signal.SIGTERM)
    b.run("m.pt", "mv", "y", "from_b")
    b.end()
    assert "`recover b`" in a.error("m.pt", "rm", "y")
    a.run("m.pt", "-c", "recover b; save")
    assert torch.load("m.pt") == {"from_a": 1, "from_b": 2}


def test_where_locks_do_not_reach_other_machines_the_first_daemon_steps_back(host):
    a, b = host("a", flock="local"), host("b", flock="local")
    a.run("m.pt", "mv", "x", "from_a")
    b.run("m.pt", "mv", "y", "from_b")
    for command in ("rm y", "save"):
        assert "taken over" in a.error("m.pt", "-c", command)
    a.run("m.pt", "save", "copy.pt")
    assert torch.load("copy.pt") == {"from_a": 1, "y": 2}
    a.run("daemon", "stop", "-f")
    b.end()
    b.run("m.pt", "save")
    assert torch.load("m.pt") == {"from_a": 1, "from_b": 2}


def test_a_deleted_journal_is_written_again_whole(host):
    a = host("a")
    a.run("m.pt", "mv", "x", "first")
    shutil.rmtree(f"{a.home}/sessions")
    a.run("m.pt", "mv", "y", "second")
    a.end()
    assert a.out("m.pt", "ls") == "first\nsecond\n"


@pytest.mark.parametrize("calls", ["read", "fstat"])
def test_a_stale_handle_is_a_changed_file(host, calls):
    a = host("a", stale=calls)
    a.run(saved({"w": torch.ones(1000), "x": 1}, "m.pt"), "-c", "mv w v; stats v")
    os.rename(saved({"w": torch.full((1000,), 2.0), "x": 1}, "new.pt"), "m.pt")
    for command in ("cat v", "save copy.pt", "save -f"):
        assert "changed on disk after it was opened; `reload`" in a.error("m.pt", "-c", command)
    a.run("m.pt", "-c", "reload; save")
    assert torch.equal(torch.load("m.pt")["v"], torch.full((1000,), 2.0))


@pytest.mark.parametrize(("calls", "edit"), [("read", "mv w v"), ("fstat", "rm w")])
def test_an_undo_that_needs_a_stale_file_changes_nothing(host, calls, edit):
    a = host("a", stale=calls)
    a.run(saved({"w": torch.ones(4), "u": torch.ones(2)}, "m.pt"), "-c", f"{edit}; save")
    assert "cannot undo past the save" in a.error("m.pt", "undo")
    assert a.json("m.pt", "status")["unsaved"] == 0
    a.run("m.pt", "-c", "rm u; save")
