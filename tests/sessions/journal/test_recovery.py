"""kill -9, and every acknowledged edit is back."""

import contextlib
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support.comparing import assert_same
from support.samples import saved, training_state
from support.wire import RpcError

KILLS = int(os.environ.get("GRAFTD_KILLS", "5"))


def journal_of(daemon):
    [journal] = Path(daemon.home).glob("sessions/*/journal")
    return journal


def test_every_kind_of_edit_comes_back_with_its_history(new_daemon):
    daemon = new_daemon()
    checkpoint = graftd.open(saved(training_state(), "a.pt"), author="ada")
    checkpoint.mv("model/features", "model/backbone")
    checkpoint.cp("model", "ema")
    checkpoint.device("ema", "cuda:0")
    checkpoint.set("model/classifier/bias", 0.5)
    checkpoint["large"], checkpoint["small"] = torch.randn(300_000), {"x": torch.ones(2), 1: 2**80}
    with checkpoint.batch():
        checkpoint.rm("optimizer")
        checkpoint.set("epoch", 9)
    checkpoint.rm("ema")
    checkpoint.undo()
    checkpoint.export("/", "before.pt")
    log = checkpoint.log()["entries"]
    daemon.kill()
    assert "recovered 7 unsaved edits" in daemon.run("a.pt", "export", "/", "after.pt").stderr
    assert_same(torch.load("after.pt", "cpu"), torch.load("before.pt", "cpu"))
    assert checkpoint.log()["entries"] == log
    checkpoint.redo()
    assert "ema" not in checkpoint


def test_an_undo_past_a_save_comes_back_with_only_the_missing_bytes_copied(new_daemon):
    daemon = new_daemon()
    state = training_state() | {"kept": torch.randn(1_000_000), "removed": torch.randn(1000)}
    daemon.run(saved(state, "a.pt"), "-c", "rm removed; save; mv kept moved; save; undo; undo")
    assert sum(file.stat().st_size for file in journal_of(daemon).parent.iterdir()) < 100_000
    daemon.kill()
    daemon.run("a.pt", "save")
    assert_same(torch.load("a.pt"), state)


@pytest.mark.parametrize("tail", ["cut", "garbage"])
def test_a_torn_tail_loses_only_itself(new_daemon, tail):
    daemon = new_daemon()
    saved({"a": 1, "b": 2, "c": 3}, "a.pt")
    daemon.run("a.pt", "rm", "a")
    whole = journal_of(daemon).read_bytes()
    daemon.run("a.pt", "rm", "b")
    daemon.kill()
    journal = journal_of(daemon)
    journal.write_bytes(journal.read_bytes()[:-5] if tail == "cut" else whole + bytes(40))
    daemon.run("a.pt", "rm", "c")
    daemon.kill()
    assert daemon.out("a.pt", "ls") == "b\n"


def test_a_damaged_or_newer_journal_is_kept(new_daemon):
    daemon = new_daemon()
    daemon.run(saved({"a": 1}, "a.pt"), "rm", "a")
    daemon.kill()
    journal = journal_of(daemon)
    content = journal.read_bytes()
    journal.write_bytes(content.replace(b"journal\0\2", b"journal\0\3"))
    for _ in range(2):
        assert "newer graftd" in daemon.error("a.pt", "ls")
    journal.write_bytes(content[:30])
    assert "could not be recovered" in daemon.run("a.pt", "ls").stderr
    assert list(Path(daemon.home).glob("sessions/*.unreadable/journal"))


def test_the_file_changed_while_the_daemon_was_dead(new_daemon):
    daemon = new_daemon()
    daemon.run(saved({"a": 1, "b": 2}, "a.pt"), "mv", "a", "x")
    daemon.kill()
    saved({"a": 10, "b": 20}, "a.pt")
    assert daemon.out("a.pt", "cat", "x") == "10\n"
    daemon.kill()
    saved({"b": 200}, "a.pt")
    assert "`mv /a /x` by tester conflicts" in daemon.error("a.pt", "save")
    daemon.kill()
    assert daemon.json("a.pt", "status")["unsaved"] == 1
    assert daemon.out("a.pt", "-c", "revert; cat b").endswith("200\n")


def test_edits_left_by_a_crash_still_protect_their_file(new_daemon):
    daemon = new_daemon()
    daemon.run(saved({"a": 1}, "a.pt"), "rm", "a")
    daemon.kill()
    assert "unsaved edit" in daemon.error(saved({"b": 1}, "b.pt"), "save", "-f", "a.pt")


class SingleFile:
    path, folder = "a.pt", "."

    def create(self, tensors):
        saved(tensors, self.path)

    def load(self):
        return torch.load(self.path)


class ShardedFolder:
    path = folder = "model"

    def create(self, tensors):
        os.mkdir("model")
        names = {key: f"model-0000{n + 1}-of-00004.safetensors" for n, key in enumerate(tensors)}
        for key, name in names.items():
            save_file({key: tensors[key]}, f"model/{name}")
        Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))

    def load(self):
        names = json.loads(Path("model/model.safetensors.index.json").read_text())["weight_map"]
        return {key: load_file(f"model/{name}")[key] for key, name in names.items()}


def generation(tensors):
    """Every edit renames and refills three tensors, so a mix of two states shows."""
    tensors = {key: tensor for key, tensor in tensors.items() if key != "count"}
    [(name, number)] = {(key.partition(".")[0], int(t[-1])) for key, t in tensors.items()}
    assert (name, len(tensors)) == (f"g{number}", 3)
    return number


class Neighbours:
    """A trainer that writes files into the folder, and a daemon that saves a count of its saves."""

    def __init__(self, daemon, layout):
        self._client, self._layout = daemon.connect(), layout
        self._client.open(os.path.abspath(layout.path))
        self.files, self.saves, self._stop = [], 1, threading.Event()
        self._client.do("set", path="/count", value=1)
        self._client.do("save")

    def _train(self):
        while not self._stop.wait(0.02):
            self.files.append(Path(self._layout.folder, f"step-{len(self.files)}.log"))
            self.files[-1].touch()

    def _save(self, pace):
        while not self._stop.wait(random.uniform(0, pace)):
            try:
                self._client.do("set", path="/count", value=self.saves + 1)
                self._client.do("save")
                self.saves += 1
            except RpcError as error:
                assert "has a bug" not in str(error)
                with contextlib.suppress(RpcError):
                    self._client.do("revert")

    @contextlib.contextmanager
    def at_work(self, saving, pace):
        self._stop.clear()
        with ThreadPoolExecutor() as threads:
            jobs = [threads.submit(self._train)]
            if saving:
                jobs.append(threads.submit(self._save, pace))
            try:
                yield
            finally:
                self._stop.set()
        for job in jobs:
            job.result()


def advance(checkpoint, number):
    with checkpoint.batch():
        checkpoint.mv(f"g{number}", f"g{number + 1}")
        checkpoint.set("*/{a,b}", number + 1)
        checkpoint[f"g{number + 1}/c"] = torch.full((80_000,), number + 1.0)
    return number + 1


def recover(layout, acknowledged, had_rival):
    checkpoint = graftd.open(layout.path)
    if had_rival:
        try:
            checkpoint.reload()
        except graftd.ConflictError:
            # The edits do not replay, which is right only if the last save had committed them.
            assert generation(layout.load()) == acknowledged
            checkpoint.revert()
    return checkpoint


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [SingleFile(), ShardedFolder()], ids=["file", "folder"])
def test_kills_at_random_moments(new_daemon, layout):
    tensors = {f"g0.{name}": torch.zeros(20_000) for name in "abc"}
    layout.create(tensors | {"count": torch.zeros(1)})
    neighbours = Neighbours(new_daemon(), layout)
    new_daemon()  # the one that `graftd.open` reaches
    rng = random.Random(0)
    checkpoint, acknowledged, has_rival = graftd.open(layout.path), 0, False
    for _ in range(2):  # kills are spread over the time that a step takes, once imports are done
        began = time.monotonic()
        on_disk = acknowledged = advance(checkpoint, acknowledged)
        checkpoint.save()
        pace = time.monotonic() - began
    checkpoint.exit()
    for number in range(KILLS + 1):
        checkpoint = recover(layout, acknowledged, has_rival)
        recovered, loaded = generation(checkpoint.state_dict()), layout.load()
        assert recovered - acknowledged in (0, 1) and on_disk <= generation(loaded) <= recovered
        assert loaded["count"] == neighbours.saves
        acknowledged, has_rival = recovered, number % 2 == 0
        if number == KILLS:
            break
        on_disk = acknowledged = advance(checkpoint, acknowledged)
        checkpoint.save()
        connection = checkpoint._attachment.connection
        pid = connection.call("graftd/daemonStatus", {})["pid"]
        killer = threading.Timer(rng.uniform(0, 4 * pace), os.kill, (pid, signal.SIGKILL))
        with neighbours.at_work(has_rival, pace), pytest.raises(graftd.DaemonError):
            killer.start()
            while connection.is_open:
                try:
                    acknowledged = advance(checkpoint, acknowledged)
                    if connection.is_open and rng.random() < 0.7:
                        checkpoint.save()
                        on_disk = acknowledged
                except graftd.SourceChangedError:
                    assert has_rival
                    checkpoint.reload()
            raise graftd.DaemonError("killed between two calls")
        killer.join()
        checkpoint.exit()
        with contextlib.suppress(json.JSONDecodeError):  # the index is a placeholder
            assert generation(layout.load()) <= acknowledged + 1
    acknowledged = advance(checkpoint, acknowledged)
    checkpoint.save(), checkpoint.exit()
    assert generation(layout.load()) == acknowledged
    assert neighbours.files and all(path.exists() for path in neighbours.files)
    assert not list(Path().rglob(".graftd*"))


def test_edits_that_wait_for_their_file_are_listed(new_daemon):
    daemon = new_daemon()
    daemon.run(saved({"a": 1}, "a.pt"), "rm", "a")
    daemon.run(saved({"a": 1}, "undone.pt"), "-c", "rm a; undo")
    daemon.kill()
    os.rename("a.pt", "b.pt")
    assert "edits are kept" in daemon.error("a.pt", "ls")
    assert daemon.json("daemon", "status")["recoverable"] == [os.path.realpath("a.pt")]


def test_undo_brings_back_what_a_lossy_save_left_out(new_daemon):
    daemon, state = new_daemon(), {"w": torch.ones(2), "epoch": 3}
    daemon.run(saved(state, "a.pt"), "-c", "save --format safetensors --lossy")
    assert daemon.out("a.pt", "log", "--script") == ""
    daemon.run("a.pt", "undo")
    daemon.kill()
    daemon.run("a.pt", "save", "--format", "torch")
    assert_same(torch.load("a.pt"), state)
