"""A real scheduler and real workers give the figures and bytes that threads give."""

import contextlib
import gzip
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import graftd
from support.daemons import GRAFTD, Daemon, bytes_read, is_running, open_files, wait_until
from support.servers import WebServer, loopback_only
from support.wire import RpcError

SETTINGS = {"GRAFTD_CLUSTER_MIN_BYTES": "0", "GRAFTD_CLUSTER_TIMEOUT": "6"}
EDITS = "cast a float16; transpose b; avg theirs.pt --path c; resize d 310 --init zeros"


def workers(daemon):
    return {w["pid"]: w["tasks"] for w in daemon.json("daemon", "status")["cluster"]["workers"]}


def tasks(daemon):
    return sum(workers(daemon).values())


@pytest.fixture(scope="module")
def _clustered():
    daemon = Daemon(**SETTINGS, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    daemon.run("daemon", "cluster", "start", "--workers", "1")
    yield daemon
    daemon.stop()


@pytest.fixture
def clustered(_clustered, daemon, monkeypatch):
    """A daemon with a cluster, which `graftd.open` reaches. `daemon` has only threads."""
    monkeypatch.setenv("GRAFTD_HOME", _clustered.home)
    return _clustered


def weights(seed):
    torch.manual_seed(seed)
    return {name: torch.randn(300, 200) for name in "abcd"} | {"tiny": torch.randn(3)}


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def listeners(pid):
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return [c.laddr for p in family for c in p.net_connections("inet") if c.status == "LISTEN"]


def test_scans_of_lazy_edits_give_the_same_figures(clustered, daemon):
    torch.save(weights(0), "ours.pt")
    torch.save(weights(1), "theirs.pt")
    for each in (clustered, daemon):
        each.run("ours.pt", "-c", EDITS)
    for command in (["stats"], ["hash"], ["check"], ["diff", "theirs.pt"], ["hist", "c"]):
        before = tasks(clustered)
        found, expected = (d.json("ours.pt", *command, status=None) for d in (clustered, daemon))
        assert found == expected and tasks(clustered) > before, command
    daemon.run("ours.pt", "close", "-f")
    clustered.run("ours.pt", "close", "-f")
    [worker] = workers(clustered)
    wait_until(lambda: not [name for name in open_files(worker) if os.getcwd() in name])


@pytest.mark.parametrize(
    "how",
    ["--shard 250KB", "--format dcp", "m.pt", "m.gguf", "m.ckpt --format tensorflow", "m.msgpack"],
)
def test_a_save_gives_the_same_bytes_and_warnings(clustered, daemon, how):
    ours, said = weights(0), []
    ours["a"][0, 0] = 1e9
    save_file(ours | {"large": torch.zeros(8 << 20)}, "ours.safetensors")
    torch.save(weights(1), "theirs.pt")
    clustered.run("ours.safetensors", "ls")
    pid = clustered.pid
    read = bytes_read(pid)
    for each, folder in ((clustered, "there"), (daemon, "here")):
        os.mkdir(folder)
        target = f"{folder}/ {how}" if how.startswith("-") else f"{folder}/{how}"
        script = f"{EDITS}; export / {target}"
        said.append(each.run("--private", "ours.safetensors", "-c", script).stderr)
    assert said[0] == said[1] and "/a has values that overflow float16" in said[0]
    there, here = files_in("there"), files_in("here")
    if "dcp" in how:  # whose index has an identifier of its own
        loaded = {"b": torch.empty(200, 300), "large": torch.ones(8 << 20)}
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(loaded, checkpoint_id="there", no_dist=True)
        assert loaded["b"].equal(ours["b"].T) and not loaded["large"].any()
        del there[".metadata"], here[".metadata"]
    assert there == here
    assert bytes_read(pid) - read < 16 << 20


def test_uploads_and_replaced_files_reach_the_result(clustered):
    save_file(weights(0), "m.safetensors")
    with graftd.open("m.safetensors") as model:
        model["a"] = upload = torch.randn(1000, 1000)
        model.transpose("b")
        model.save()
        model.undo()  # back to bytes that no longer have a name
        before = tasks(clustered)
        model.save("out.safetensors")
        assert tasks(clustered) > before
    torch.testing.assert_close(load_file("out.safetensors"), weights(0) | {"a": upload})


@pytest.mark.parametrize("name", ["m.safetensors?signature=secret", "m.safetensors.gz"])
def test_what_only_the_daemon_can_fetch_reaches_the_result(clustered, name):
    save_file(weights(0), "m.safetensors")
    Path("m.safetensors.gz").write_bytes(gzip.compress(Path("m.safetensors").read_bytes(), 1))
    with WebServer(os.getcwd()) as server:
        server.intercept = lambda r: r.path.endswith(".safetensors") and r.reply(403)
        clustered.run("--private", f"{server.url}/{name}", "export", "/", "out.pt")
    torch.testing.assert_close(torch.load("out.pt"), weights(0))


def test_damage_is_found_on_a_worker(clustered):
    torch.save(weights(0), "a.pt")
    with open("a.pt", "r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    assert "CRC mismatch" in clustered.error("a.pt", "export", "/", "out/")
    assert os.listdir() == ["a.pt"]


def test_a_worker_that_sees_another_version_is_named(clustered):
    save_file(weights(0), "m.safetensors")
    save_file(weights(1), "newer.safetensors")
    [worker] = workers(clustered)
    client = clustered.connect()
    client.open(os.path.abspath("m.safetensors"))
    os.kill(worker, signal.SIGSTOP)
    try:
        request = client.start("save", destination=os.path.abspath("out.pt"))
        wait_until(lambda: _unread_bytes(worker) > 1000)
        os.replace("newer.safetensors", "m.safetensors")
    finally:
        os.kill(worker, signal.SIGCONT)
    with pytest.raises(RpcError, match=rf"pid {worker}\) does not see.*m\.safetensors"):
        client.result(request)
    assert os.listdir() == ["m.safetensors"]
    client.close()


def _unread_bytes(pid):
    """What waits in a stopped process's sockets, such as a task."""
    ports = {f":{c.laddr.port:04X}" for c in psutil.Process(pid).net_connections("tcp4")}
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return sum(int(row[4].partition(":")[2], 16) for row in rows if row[1][-5:] in ports)


def test_only_the_holder_of_the_keys_gets_in(clustered, daemon):
    cluster = clustered.json("daemon", "status")["cluster"]
    file, port = cluster["schedulerFile"], int(cluster["address"].rpartition(":")[2])
    assert [os.stat(name).st_mode & 0o777 for name in (file, file + ".pem")] == [0o600] * 2
    found = listeners(clustered.pid)
    assert len(found) == 2 and {address.ip for address in found} == {"127.0.0.1"}
    assert listeners(daemon.start()) == []
    stranger = ssl.create_default_context(cafile=file + ".pem")
    stranger.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with socket.create_connection(("127.0.0.1", port)) as plain, contextlib.suppress(OSError):
        assert stranger.wrap_socket(plain, server_hostname="dask-internal").recv(1) == b""
    stranger.load_cert_chain(file + ".pem")
    with socket.create_connection(("127.0.0.1", port)) as plain:
        assert stranger.wrap_socket(plain, server_hostname="dask-internal").recv(1) != b""
    assert "there are no keys" in daemon.error("daemon", "cluster", "attach", cluster["address"])
    assert "is attached" in clustered.error("daemon", "cluster", "start")


def test_what_cannot_start_is_explained(daemon):
    Path("notes.txt").write_text("mine")
    start = ["daemon", "cluster", "start"]
    assert "reach this machine" in daemon.error(*start, "--listen", "0.0.0.0")
    assert "not a scheduler file" in daemon.error(*start, "--scheduler-file", "notes.txt")
    assert "not a scheduler file" in daemon.error("daemon", "cluster", "attach", "notes.txt")
    assert "--workers" in daemon.error(*start, "--workers", "many")
    assert os.listdir() == ["notes.txt"] and Path("notes.txt").read_text() == "mine"
    assert daemon.json("daemon", "status")["cluster"] is None


def test_a_cluster_from_start_to_loss(new_daemon, tmp_path):
    """A worker joins, a save is cancelled, another version joins, and the scheduler dies."""
    os.mkdir("site")
    save_file({"a": torch.arange(1 << 24, dtype=torch.float32)}, "site/m.safetensors")
    with WebServer(tmp_path / "site") as server:
        daemon = new_daemon(**SETTINGS | loopback_only(server, tmp_path))
        daemon.run("daemon", "cluster", "start", "--workers", "0", "--scheduler-file", "s.json")
        [scheduler] = [
            child.pid
            for child in psutil.Process(daemon.pid).children()
            if "scheduler" in child.cmdline()
        ]
        assert "has no workers" in daemon.run("site/m.safetensors", "hash").stderr
        join = ["daemon", "worker", "--scheduler-file", "s.json"]
        with subprocess.Popen([*GRAFTD, *join], env=daemon.env) as worker:
            try:
                wait_until(lambda: list(workers(daemon)) == [worker.pid], 60)
                _cancel_a_save(daemon, server)
            finally:
                worker.kill()
        wait_until(lambda: not workers(daemon))
        older = (
            "import graftd_protocol, runpy; graftd_protocol.__version__ = '0.0.9';"
            "runpy.run_module('graftd_daemon.compute.cluster', run_name='__main__')"
        )
        with subprocess.Popen([sys.executable, "-c", older, "worker", "s.json", "1"]) as worker:
            try:
                wait_until(lambda: workers(daemon), 60)
                text = daemon.error("site/m.safetensors", "hash")
                assert f"(pid {worker.pid}) runs graftd 0.0.9" in text
                os.kill(worker.pid, signal.SIGSTOP)
                old = Path("site/m.safetensors").read_bytes()
                daemon.run("site/m.safetensors", "mv", "a", "b")
                save = [*GRAFTD, "site/m.safetensors", "save"]
                with subprocess.Popen(save, env=daemon.env, stderr=subprocess.PIPE) as saving:
                    wait_until(lambda: len(os.listdir("site")) > 1)
                    os.kill(scheduler, signal.SIGKILL)
                    assert b"was lost, and nothing was changed" in saving.stderr.read()
            finally:
                worker.kill()
    assert saving.returncode == 2 and files_in("site") == {"m.safetensors": old}
    daemon.run("site/m.safetensors", "save")
    assert list(load_file("site/m.safetensors")) == ["b"]


def _cancel_a_save(daemon, server):
    client = daemon.connect()
    client.open(f"{server.url}/m.safetensors")
    server.intercept = lambda request: time.sleep(1)  # a slow link
    server.sent = 0
    request = client.start("save", destination=os.path.abspath("out.pt"))
    wait_until(lambda: server.sent > 1 << 20)
    client.send({"jsonrpc": "2.0", "method": "$/cancelRequest", "params": {"id": request}})
    with pytest.raises(RpcError, match="cancelled"):
        client.result(request)
    client.close()
    daemon.run("site/m.safetensors", "hash")  # which waits for the worker's one thread
    assert server.sent < 60 << 20
    assert not [name for name in os.listdir() if name.startswith((".graftd", "out"))]


def test_a_cluster_ends_with_its_daemon(new_daemon):
    daemon, other = new_daemon(**SETTINGS), new_daemon(**SETTINGS)
    daemon.run("daemon", "cluster", "start", "--workers", "1", "--scheduler-file", "s.json")
    assert json.loads(Path("s.json").read_text())["address"].startswith("tls://127.0.0.1:")
    other.run("daemon", "cluster", "attach", "s.json")
    save_file(weights(0), "m.safetensors")
    other.run("m.safetensors", "hash")
    assert tasks(other) > 0 and tasks(daemon) == 0
    other.run("daemon", "cluster", "stop")
    assert workers(daemon)
    children = [child.pid for child in psutil.Process(daemon.pid).children()]
    daemon.kill()
    wait_until(lambda: not any(map(is_running, children)))
    assert os.listdir() == ["m.safetensors"]
