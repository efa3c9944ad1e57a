"""Which files the daemon keeps open, and for how long."""

import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import graftd
from graftd_daemon.sessions import cache
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.storage import descriptors
from support.daemons import open_files, wait_until


def write(name, value=1.0):
    save_file({"a": np.full(256, value, "f4"), "b": np.zeros(4, "f4")}, "next")
    os.rename("next", name)


def held(daemon):
    listed = daemon.json("daemon", "status")["held"]
    here = [file for file in listed if os.path.dirname(file["file"]) == os.getcwd()]
    return [(Path(file["file"]).stem, file["why"]) for file in here]


def test_only_an_edit_or_an_undo_keeps_a_deleted_file(daemon, opened):
    for name in ("looked", "attached", "compared", "edited", "saved"):
        write(f"{name}.safetensors")
    size = os.path.getsize("saved.safetensors")
    daemon.run("looked.safetensors", "diff", "compared.safetensors")
    attached, edited = opened("attached.safetensors"), opened("edited.safetensors")
    attached.stats("a")
    edited.rm("b")
    daemon.run("saved.safetensors", "-c", "rm a; save")
    for file in Path().glob("*.safetensors"):
        file.unlink()
    wait_until(lambda: held(daemon) == [("edited", "edits"), ("saved", "undo")])
    pid = daemon.pid
    assert len([name for name in open_files(pid) if name.startswith(os.getcwd())]) == 2
    saved = os.path.abspath("saved.safetensors")
    row = {"file": saved, "bytes": size, "why": "undo", "heldBy": saved}
    assert row in daemon.json("daemon", "status")["held"]
    assert "for undo; `graftd saved.safetensors close` frees it" in daemon.out("daemon", "status")
    with pytest.raises(graftd.Error, match="only while an edit or undo needs it"):
        attached.stats("a")

    assert "no such file" in daemon.error("saved.safetensors", "ls")
    daemon.run("saved.safetensors", "close")
    daemon.run("looked.safetensors", "close")
    assert held(daemon) == [("edited", "edits")]
    edited.save("kept.safetensors")
    assert {k: v.sum() for k, v in load_file("kept.safetensors").items()} == {"a": 256}


def test_a_graft_keeps_its_source_although_the_source_has_an_idle_session(daemon, opened):
    for name, value in ("own", 1), ("other", 2), ("clock", 3):
        write(f"{name}.safetensors", value)
    opened("other.safetensors")
    own = opened("own.safetensors", private=True)  # which makes no copy
    own.cp("other.safetensors::a", "c")
    opened("clock.safetensors")
    os.unlink("other.safetensors")
    os.unlink("clock.safetensors")
    wait_until(lambda: held(daemon) == [("other", "borrowed")])
    own.save()
    assert load_file("own.safetensors")["c"].sum() == 512


def test_versions_that_a_trainer_replaces_do_not_pile_up(daemon, opened):
    write("last.safetensors")
    last, pid = opened("last.safetensors"), daemon.pid
    for step in range(10):
        write("last.safetensors", step)
        last.ls()
        assert f"{last.file} (deleted)" not in open_files(pid)


def test_more_shards_and_sessions_than_descriptors(new_daemon):
    daemon, count = new_daemon(), 150
    resource.prlimit(daemon.start(), resource.RLIMIT_NOFILE, (128, 128))
    save_file({f"w{n}": np.full(4, n, "f4") for n in range(count)}, "one.safetensors")
    daemon.run("one.safetensors", "-c", "save m/ --shard 16B; close")
    for name in "abc":
        shutil.copytree("m", name)
        daemon.run(name, "stats")

    def on_disk():
        shards = list(Path("m").glob("*.safetensors"))
        found = {k: v for shard in shards for k, v in load_file(shard).items()}
        assert {k: v[0] for k, v in found.items()} == {f"w{n}": n for n in range(count)}
        return len(shards), {str(v.dtype) for v in found.values()}

    daemon.run("m", "-c", "cast * float16; save")
    assert on_disk() == (count, {"float16"})
    daemon.run("m", "-c", "undo; save; close")
    assert on_disk() == (count, {"float32"})
    assert not list(Path("m").glob(".graftd-*"))


def test_a_session_without_clients_gives_up_its_undo_only_on_a_crowded_disk(monkeypatch):
    monkeypatch.setenv("GRAFTD_HOME", os.path.abspath("home"))
    write("m.safetensors")
    path, client = os.path.abspath("m.safetensors"), Client(lambda *_: None)
    for free, is_kept in (1 << 30, True), (0, False):
        registry = Registry()
        session = registry.open(None, path)
        session.last_used -= 120
        old = descriptors.Held(session.checkpoint.sources[0].ref, "undo", path, free)
        monkeypatch.setattr(descriptors, "held", lambda old=old: [old])
        registry.evict_idle(client)
        assert (session in registry.sessions) == is_kept


def test_a_version_is_read_once():
    write("m.safetensors")
    path = os.path.abspath("m.safetensors")
    first = cache.checkpoint_at(path)
    assert cache.checkpoint_at(path) is first
    write("m.safetensors", 2)
    assert cache.checkpoint_at(path) is not first


def test_a_folder_is_read_again_when_it_gains_a_file():
    os.mkdir("m")
    write("m/model.safetensors")
    path, made = os.path.abspath("m"), os.stat("m").st_ctime_ns
    assert len(cache.checkpoint_at(path).sources) == 1
    Path("m/config.json").write_text("{}")
    while os.stat("m").st_ctime_ns == made:  # the kernel's clock is coarse
        os.utime("m")
    assert len(cache.checkpoint_at(path).sources) == 2
