import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import graftd
from support.daemons import GRAFTD, wait_until
from support.samples import saved
from support.wire import RpcError


@pytest.fixture
def file(daemon, tmp_path):
    return saved({"a.w": torch.ones(2), "b.w": torch.zeros(2), "count": 0}, tmp_path / "a.pt")


def joined(daemon, file, name):
    client = daemon.connect(name)
    client.open(file)
    return client


def test_one_session_however_the_path_is_spelled(daemon, file, tmp_path):
    os.symlink(file, "link.pt")
    os.mkdir("sub")
    daemon.run("sub/../a.pt", "rm", "a")
    for spelling in (file, "link.pt", "~/a.pt"):
        assert daemon.out(spelling, "ls", env={"HOME": str(tmp_path)}) == "b/\ncount\n"
    assert daemon.out("--private", file, "ls") == "a/\nb/\ncount\n"


def test_fifty_clients_lose_no_edit_and_hear_of_all_in_order(daemon, file):
    clients = [joined(daemon, file, f"client {n}") for n in range(50)]

    def work(number):
        client = clients[number]
        for step in range(4):
            client.do("set", path=f"/k{number}_{step}", value=number)
            assert client.do("cat", path=f"/k{number}_{step}")["nodes"][0]["value"] == number
        return [client.event() for _ in range(200)]

    with ThreadPoolExecutor(50) as threads:
        heard = list(threads.map(work, range(50)))
    assert all(events == heard[0] for events in heard)
    assert [event["revision"] for event in heard[0]] == list(range(1, 201))
    assert all(event["paths"][0].startswith(f"/k{event['author'][7:]}_") for event in heard[0])
    clients[0].do("save")
    assert len(torch.load(file)) == 203


def test_if_revision_makes_a_read_and_a_write_atomic(daemon, file):
    def increment(number):
        client, made = joined(daemon, file, f"client {number}"), 0
        while made < 5:
            revision = client.do("status")["revision"]
            count = client.do("cat", path="/count")["nodes"][0]["value"]
            try:
                client.do("set", path="/count", value=count + 1, ifRevision=revision)
                made += 1
            except RpcError as error:
                assert error.code == graftd.ConflictError.code

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(increment, range(6)))
    assert daemon.out(file, "cat", "count") == "30\n"


def test_a_batch_is_unseen_until_it_commits_and_others_wait(daemon, file):
    first, second, reader = (joined(daemon, file, name) for name in ("first", "second", "reader"))
    first.do("begin")
    first.do("rm", paths=["/a"])
    waiting = second.start("mv", sources=["/c"], destination="/d", workDoneToken="t")
    assert "waiting for first" in second.event("$/progress")["value"]["title"]
    first.do("mv", sources=["/b"], destination="/c")
    assert (first.names(), reader.names()) == (["c", "count"], ["a", "b", "count"])
    first.do("commit")
    second.result(waiting)
    assert reader.names() == ["count", "d"]
    assert [entry["author"] for entry in reader.do("log")["entries"]] == ["first", "second"]


def test_a_waiting_edit_can_be_cancelled(daemon, file):
    first, second = joined(daemon, file, "first"), joined(daemon, file, "second")
    first.do("begin")
    waiting = second.start("rm", paths=["/a"])
    second.send({"method": "$/cancelRequest", "params": {"id": waiting}})
    with pytest.raises(RpcError) as refusal:
        second.result(waiting)
    assert refusal.value.code == -32800
    assert first.do("commit")["revision"] == 0


def test_a_script_that_is_killed_leaves_nothing_behind(daemon, file):
    script = subprocess.Popen(
        [*GRAFTD, file], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    )
    script.stdin.write(b"rm a\nrm b\nls\n")
    assert script.stdout.readline() == b"count\n"
    script.kill()
    script.wait()
    assert daemon.json(file, "set", "count", "1")["revision"] == 1
    assert daemon.out(file, "ls") == "a/\nb/\ncount\n"


def test_an_error_takes_back_a_scripts_edits_since_its_last_save(daemon, file):
    assert "line 4: /nope" in daemon.error(file, stdin="rm a\nsave\nrm b\nrm nope\nrm count\n")
    assert daemon.out(file, "ls") == "b/\ncount\n"
    assert list(torch.load(file)) == ["b.w", "count"]


def test_undoing_another_authors_edit_needs_force(daemon, file):
    daemon.run(file, "rm", "a", env={"GRAFTD_AUTHOR": "other"})
    daemon.run(file, "rm", "b")
    assert daemon.out(file, "undo") == "undo: rm /b\n"
    for command in ("undo", "revert"):
        assert "other" in daemon.error(file, command)
    daemon.run(file, "undo", "-f")
    assert daemon.json(file, "status")["unsaved"] == 0


def test_a_directory_follows_a_move_and_its_undo(opened, file):
    mover, resident = opened(file), opened(file)
    resident.cd("a")
    changes = resident.watch(timeout=30)
    for step, directory in ((lambda: mover.mv("a", "x/y"), "/x/y"), (mover.undo, "/a")):
        step()
        next(changes)
        assert (resident.pwd()["path"], mover.pwd()["path"]) == (directory, "/")


def test_a_client_that_stops_reading_holds_up_nobody(daemon, tmp_path):
    name = "n" * 200
    file = saved({f"{name}{number}": 0 for number in range(900)}, tmp_path / "wide.pt")
    stalled, editor = joined(daemon, file, "stalled"), joined(daemon, file, "editor")
    for number in range(120):
        editor.do("set", path="/*", value=number)
        editor.events.clear()
    wait_until(lambda: [client["author"] for client in editor.do("who")["clients"]] == ["editor"])
    stalled.close()
    editor.do("close", force=True)
