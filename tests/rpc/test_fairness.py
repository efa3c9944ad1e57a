"""No request freezes the daemon or starves another client, and the daemon can always be ended."""

import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
import torch

from graftd import CancelledError
from graftd_daemon.core import patterns
from support.daemons import is_running, status_bytes, wait_until
from support.samples import saved
from support.wire import RpcError

KEY = "model.language_model.layers.10.post_attention_layernorm.bias"
BACKTRACKS = r"^(\w+\.?)+\.gamma$"

# `du` is replaced by a request that says when it has started, and then does what a test needs.
FAULTY_DAEMON = """
import ctypes, dataclasses, os, threading, time
from graftd_daemon import commands
from graftd_daemon.core.progress import Task
from graftd_daemon.rpc.startup import main

def mark():
    with open({marks!r}, "a") as file:
        file.write(".")

def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(1000)

def wait_at_gate():
    while not os.path.exists({gate!r}):
        time.sleep(0.05)

def fail_to_start(thread):
    raise RuntimeError("can't start new thread")

def slow_commit(job, begin=Task.uninterruptible):
    begin(job)
    mark()
    wait_at_gate()

def du(call, **arguments):
    mark()
    {fault}

Task.uninterruptible = slow_commit
command = commands.table()["du"]
command.schema
object.__setattr__(command, "handler", du)
main()
"""


class Faulty:
    def __init__(self, daemon, fault):
        self.marks, self.gate = Path("marks").absolute(), Path("gate").absolute()
        self.marks.touch()
        code = FAULTY_DAEMON.format(marks=str(self.marks), gate=str(self.gate), fault=fault)
        self.process = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
        wait_until(lambda: os.path.exists(daemon.socket))
        self.daemon = daemon

    @property
    def started(self):
        return len(self.marks.read_text())


@pytest.fixture
def faulty(new_daemon):
    made = []

    def start(fault="wait_at_gate()"):
        made.append(Faulty(new_daemon(), fault))
        return made[-1]

    yield start
    for each in made:
        each.process.kill()
        each.process.wait()


def _client(daemon, name=None):
    file = Path("a.pt").absolute()
    if not file.exists():
        saved({KEY: torch.ones(2), "step": 1}, file)
    client = daemon.connect(name)
    client.open(file)
    return client


def _cancel(client, identifier):
    client.send({"method": "$/cancelRequest", "params": {"id": identifier}})
    with pytest.raises(RpcError) as refusal:
        client.result(identifier)
    assert refusal.value.code == CancelledError.code


def _matchers(pid):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((folder / "stat").read_text().rpartition(") ")[2].split()[1])
            if parent == pid and b"pattern_process" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


@pytest.mark.parametrize("ending", ["cancel", "hang up"])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("rename", {"regex": BACKTRACKS, "replacement": "x"}),
        ("parameters", {"exclude": BACKTRACKS}),
    ],
)
def test_a_backtracking_pattern_holds_nobody_up(new_daemon, method, params, ending):
    daemon = new_daemon()
    pid, client, other = daemon.start(), _client(daemon), _client(daemon)
    request = client.start(method, **params)
    [matcher] = wait_until(lambda: _matchers(pid))
    assert other.names() == ["model", "step"]
    assert is_running(matcher)
    if ending == "cancel":
        _cancel(client, request)
    else:
        client.close()
    wait_until(lambda: not is_running(matcher))
    assert other.do("rename", regex="bias", replacement="b")["revision"] == 1


def test_a_pattern_has_limits(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_PATTERN_SECONDS", 0.3)
    monkeypatch.setattr(patterns, "_idle", type(patterns._idle)())
    with pytest.raises(patterns.PatternError, match=r"past the limit of 0\.3 seconds"):
        patterns.search(BACKTRACKS, [KEY])
    monkeypatch.setattr(patterns, "MAX_PATTERN_SECONDS", 5)
    with pytest.raises(patterns.PatternError, match="more than 512 MiB"):
        patterns.sub("", "x" * 100_000, ["k" * 100_000])
    patterns._idle.pop().end()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"(?P<n>\d+)", r"<\g<n>\1\n>"), ("a{e}", "-"), ("[[:alpha:]]", "-"), (r"\w*", r"[\g<0>]")],
)
def test_a_pattern_means_what_it_does_in_re(pattern, replacement):
    names = [KEY, "a{e}", "a]", "", "é²\udcff\0"] * 2001
    assert patterns.sub(pattern, replacement, names) == [
        re.sub(pattern, replacement, name) for name in names
    ]


def test_edits_that_wait_for_a_batch_take_no_thread(new_daemon):
    daemon = new_daemon()
    pid, holder = daemon.start(), _client(daemon, "holder")
    resource.prlimit(pid, resource.RLIMIT_AS, (4 << 30, 4 << 30))
    holder.do("begin")
    waiting = []
    for number in range(70):
        client = _client(daemon)
        waiting.append((client, client.start("set", path=f"/k{number}", value=1, workDoneToken=1)))
        client.call("initialize")  # by now the edit has its place in the queue
    assert client.event("$/progress")["value"]["title"] == "waiting for holder"
    assert len(os.listdir(f"/proc/{pid}/task")) < 12
    cancelled = waiting.pop(3)  # kept, or its socket would close too
    _cancel(*cancelled)
    waiting.pop(5)[0].close()
    wait_until(lambda: len(holder.do("who")["clients"]) == 70)
    holder.do("commit")
    assert [client.result(each)["revision"] for client, each in waiting] == list(range(1, 69))


def test_a_cancelled_request_lets_no_read_overtake_an_edit(daemon):
    holder, client = _client(daemon), _client(daemon)
    holder.do("begin")
    client.start("set", path="/step", value=2)
    second, read = client.start("set", path="/step", value=3), client.start("cat", path="/step")
    _cancel(client, second)
    holder.do("rollback")
    assert client.result(read)["nodes"][0]["value"] == 2
    client.do("close", force=True)


def test_a_flood_of_slow_requests_leaves_threads_for_others(faulty):
    rig = faulty()
    resource.prlimit(rig.process.pid, resource.RLIMIT_AS, (8 << 30, 8 << 30))  # 16 threads
    flooders = [_client(rig.daemon) for _ in range(3)]
    sent = [(client, client.start("du")) for client in flooders for _ in range(32)]
    wait_until(lambda: rig.started >= 8)
    assert _client(rig.daemon).do("set", path="/step", value=2)["revision"] == 1
    _cancel(*sent.pop())
    assert rig.started <= 10
    rig.gate.touch()
    assert all(client.result(each) for client, each in sent)


def test_failing_to_start_a_thread_is_no_crash(faulty):
    rig = faulty("threading.Thread.start = fail_to_start")
    client = _client(rig.daemon)
    client.do("du")
    sent = [client.start("stats") for _ in range(30)]
    assert all(client.result(each) for each in sent)


@pytest.mark.parametrize("fault", ["hold_the_gil()", "wait_at_gate()"])
@pytest.mark.parametrize("ending", ["stop", "signal"])
def test_the_daemon_can_always_be_ended(faulty, fault, ending):
    rig = faulty(fault)
    client = _client(rig.daemon)
    client.do("set", path="/step", value=2)
    client.start("du")
    wait_until(lambda: rig.started)
    if ending == "stop":
        assert rig.daemon.out("daemon", "stop", "-f") == "the daemon has stopped\n"
    else:
        rig.process.terminate()
    rig.process.wait(60)
    if ending == "signal":
        assert rig.daemon.out("a.pt", "cat", "step") == "2\n"


def test_a_suspended_daemon_can_be_ended(new_daemon):
    daemon = new_daemon()
    os.kill(pid := daemon.start(), signal.SIGSTOP)
    assert "ended by a signal" in daemon.run("daemon", "stop", "-f").stderr
    wait_until(lambda: not is_running(pid))


def test_a_commit_outlasts_the_signal(faulty):
    rig = faulty()
    client = _client(rig.daemon)
    client.do("set", path="/step", value=2)
    save = client.start("save")
    wait_until(lambda: rig.started)
    rig.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        rig.process.wait(5)  # any other request would have been left by now
    rig.gate.touch()
    assert client.result(save)["file"].endswith("a.pt")
    assert rig.process.wait(60) == 0
    assert torch.load("a.pt")["step"] == 2


def test_a_half_closed_connection_still_gets_its_answers(faulty):
    rig = faulty()
    client = _client(rig.daemon)
    client.start("du")
    client.do("begin")
    other = _client(rig.daemon)
    edit = other.start("set", path="/step", value=2, workDoneToken=1)
    other.socket.shutdown(1)
    other.event("$/progress")
    client.do("rollback")
    assert other.result(edit)["revision"] == 1


def test_a_frame_of_too_many_values_is_refused_before_it_is_decoded(new_daemon):
    daemon = new_daemon()
    pid, client = daemon.start(), _client(daemon)
    lists = msgpack.packb([[]] * 60_000)
    for client.packed, body in (
        (False, b"[" + b"[]," * 20_000_000 + b"0]"),
        (True, b"\xdc\x03\xe8" + lists * 1000),
    ):
        client.send_body(body)
        assert "more than 2,000,000 values" in client.receive()["error"]["message"]
    assert status_bytes(pid, "VmHWM") < 500e6
    client.packed = False
    with pytest.raises(RpcError, match="longer than 1,000,000 characters"):
        client.do("ls", path="," * 3_000_000)
    with pytest.raises(RpcError, match="more than 100,000,000 characters"):
        client.do("ls", path="{1..100000}" + "x" * 100_000)
