"""A commit dies or fails at each of its steps, or meets a trainer or another daemon."""

import itertools
import json
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support import shims
from support.daemons import wait_until
from support.layouts import LAYOUTS, contents, debris
from support.wire import RpcError

INDEX = "m/model.safetensors.index.json"


def write_shards(value, count=2, folder="m"):
    os.makedirs(folder, exist_ok=True)
    names = {f"k{n}": f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)}
    for key, name in names.items():
        save_file({key: torch.full((2,), float(value))}, f"{folder}/{name}")
    Path(folder, "config.json").write_text('{"n": 1}')
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def read_shards(folder="m"):
    names = json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]
    return [int(load_file(f"{folder}/{name}")[key][0]) for key, name in names.items()]


@pytest.fixture
def shimmed(new_daemon):
    """Makes a daemon with quirks, which `revive` starts again after a death."""
    processes = []

    def make(*quirks):
        daemon = new_daemon()

        def revive():
            if os.path.exists(daemon.socket):
                daemon.process.wait(30)
                os.unlink(daemon.socket)
            daemon.process = shims.start(daemon, *quirks)
            processes.append(daemon.process)

        daemon.revive = revive
        revive()
        return daemon

    yield make
    for process in processes:
        process.kill(), process.wait()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_death_at_every_step(shimmed, layout, request):
    daemon, seen = shimmed(), []
    os.mkdir("first"), os.chdir("first")
    layout.create(request)
    old = layout.load(request)
    for step in itertools.count():
        os.chdir(shutil.copytree("../first", f"../{step}"))
        daemon.run(layout.path, "-c", layout.edit)
        shims.arm(daemon, step, "die", "rename")
        done = daemon.run(layout.path, *layout.save, status=None)
        if not shims.disarm(daemon):
            break
        seen.append(layout.load(request))
        daemon.revive()
        waiting = daemon.json(layout.path, "status")["unsaved"]
        seen.append(layout.load(request))
        assert seen[-1] is not None and bool(waiting) == (seen[-1] == old)
        daemon.run(layout.path, "save")
        assert layout.load(request) != old and not debris()
    assert done.returncode == 0, done.stderr
    new = layout.load(request)
    assert new not in (old, None) and all(each in (old, new, None) for each in seen)
    assert seen[:2] == [old, old] and seen[-2:] in ([None, new], [new, new])


@pytest.mark.parametrize("quirks", [(), ("no-links",)], ids=["links", "no-links"])
@pytest.mark.parametrize("action", ["fail", "break"])
def test_a_failure_at_any_step_is_reported_as_it_happened(shimmed, action, quirks):
    daemon, outcomes = shimmed(*quirks), set()
    client = daemon.connect()
    for step in itertools.count():
        write_shards(1, folder=(folder := f"m{step}"))
        before = contents(folder)
        client.open(os.path.abspath(folder))
        client.do("mv", sources=["/k0"], destination="/a")
        client.do("set", path="/*", value=2)
        shims.arm(daemon, step, action, "collect rename link mkdir")
        try:
            client.do("save")
            is_saved = True
        except RpcError as error:
            assert "nothing was changed" in str(error)
            is_saved = False
        if not shims.disarm(daemon):
            break
        outcomes.add(is_saved)
        if not is_saved:
            assert contents(folder) == before
            client.do("save")
        graftd.open(folder, private=True).exit()
        assert read_shards(folder) == [2, 2] and not debris(folder)
    assert outcomes == {False, True}


def die_in_a_commit(daemon):
    """Leaves the placeholder, one new shard, and no second one."""
    write_shards(1)
    shims.arm(daemon, 6, "die", "rename")
    daemon.run("m", "-c", "set 'k*' 2; set __config__/n 2; save", status=None)
    assert shims.disarm(daemon) and "graftd" in Path(INDEX).read_text()
    daemon.revive()


@pytest.mark.parametrize("count", [2, 3])
def test_finishing_never_overwrites_a_trainers_checkpoint(shimmed, count):
    die_in_a_commit(daemon := shimmed())
    write_shards(7, count)
    assert "another program has written" in daemon.run("m", "ls", status=None).stderr
    assert read_shards() == [7] * count


def test_finishing_keeps_a_config_that_was_written_since(shimmed):
    die_in_a_commit(daemon := shimmed())
    Path("m/config.json").write_text('{"n": 77}')
    assert "except for config.json" in daemon.run("m", "ls", status=None).stderr
    assert read_shards() == [2, 2] and "77" in Path("m/config.json").read_text()


@pytest.mark.parametrize("trainer_wrote", [False, True])
def test_a_commit_that_an_earlier_release_left(daemon, trainer_wrote):
    write_shards(1), write_shards(2, folder="m/.graftd-commit")
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)] + [os.path.basename(INDEX)]
    Path("m/.graftd-commit/.graftd-manifest").write_text(json.dumps([names, []]))
    os.remove(INDEX), os.rename(f"m/.graftd-commit/{names[0]}", f"m/{names[0]}")
    if trainer_wrote:
        time.sleep(0.02)  # past the granularity of file times
        write_shards(7)
    daemon.run("m", "ls")
    assert read_shards() == ([7, 7] if trainer_wrote else [2, 2])


@pytest.mark.parametrize("name", ["../precious", "link/precious"])
def test_a_record_that_came_with_a_download_reaches_nothing_outside(daemon, name):
    write_shards(1), Path("precious").touch(), os.symlink("..", "m/link")
    os.mkdir("m/" + (staging := ".graftd-00000000-1-00000000"))
    lists = {"files": [], "superseded": [name], "amended": [], "companions": []}
    Path("m/.graftd-pending").write_text(json.dumps({"staging": staging, "versions": {}, **lists}))
    daemon.run("m", "ls")
    assert os.path.exists("precious")
    assert "cannot be finished" in daemon.error("m", "-c", "set 'k*' 2; save")
    daemon.run("m", "revert")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_save_that_does_not_read_back_changes_nothing(shimmed, layout, request):
    layout.create(request)
    before, client = contents(), (daemon := shimmed("torn-writes")).connect()
    daemon.run(layout.path, "-c", layout.edit)
    client.open(os.path.abspath(layout.path))
    with pytest.raises(RpcError, match="did not read back"):
        client.do("save")
    assert contents() == before and daemon.json(layout.path, "status")["unsaved"]


def is_stopped(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].startswith("T")


def edited(daemon, value):
    client = daemon.connect()
    client.open(os.path.abspath("m"))
    client.do("set", path="/k*", value=value)
    return client


def test_a_second_daemon_waits_for_a_commit_and_is_refused(shimmed):
    first, second = shimmed("no-flock", "other-host"), shimmed("no-flock")
    write_shards(1)
    one, two = edited(first, 2), edited(second, 3)
    shims.arm(first, 0, "stop", "rename")  # past its checks, and before its first change
    saves = [one.start("save")]
    wait_until(lambda: is_stopped(first.process))
    saves.append(two.start("save"))
    wait_until(lambda: len(list(Path("m").glob(".graftd-*/new/*.index.json"))) == 2)
    Path("m/log.txt").write_text("a trainer is not held up")
    time.sleep(0.3)  # in which it would commit, if nothing shut it out
    assert read_shards() == [1, 1]
    first.process.send_signal(signal.SIGCONT)
    one.result(saves[0])
    with pytest.raises(RpcError, match="changed"):
        two.result(saves[1])
    assert read_shards() == [2, 2] and os.path.exists("m/log.txt") and not debris()
    second.run("m", "save", "other/")
    assert read_shards("other") == [3, 3]


def test_a_daemon_that_stalls_past_its_lease_does_not_commit(shimmed):
    first, second = shimmed("other-host"), shimmed()
    write_shards(1)
    one, two = edited(first, 2), edited(second, 3)
    shims.arm(first, 0, "stop", "rename")
    save = one.start("save")
    wait_until(lambda: is_stopped(first.process))
    os.utime(next(Path("m").glob("*.lock")), (time.time() - 100,) * 2)
    two.do("save")
    first.process.send_signal(signal.SIGCONT)
    with pytest.raises(RpcError, match="took over"):
        one.result(save)
    assert read_shards() == [3, 3] and not debris()


def test_of_two_racing_saves_of_a_file_one_is_refused(new_daemon):
    clients = [new_daemon().connect() for _ in "ab"]
    for number in range(15):
        save_file({"a": torch.ones(9), "b": torch.ones(9)}, file := os.path.abspath(f"{number}.st"))
        for client, key in zip(clients, "ab", strict=True):
            client.open(file)
            client.do("mv", sources=[f"/{key}"], destination=f"/{key}2")
        saves, winners = [client.start("save") for client in clients], []
        for client, save, key in zip(clients, saves, "ab", strict=True):
            try:
                client.result(save)
                winners.append(f"{key}2")
            except RpcError:
                assert client.do("status")["unsaved"]
        assert len(winners) == 1 and winners[0] in load_file(file)


def test_files_that_another_program_writes_meanwhile_stay(daemon, opened):
    write_shards(1), os.mkdir("m/eval")
    stop, written, checkpoint = threading.Event(), [], opened("m")

    def train():
        while not stop.wait(0.0005):
            written.append(Path(f"m/eval/{len(written)}.json"))
            written[-1].touch()

    (trainer := threading.Thread(target=train)).start()
    try:
        for value in range(15):
            checkpoint.set("k*", value)
            checkpoint.save()
    finally:
        stop.set(), trainer.join()
    assert written and all(path.exists() for path in written) and read_shards() == [14, 14]


def test_a_save_takes_no_descriptor_for_each_file_that_it_writes(new_daemon):
    daemon = new_daemon()
    write_shards(1, count=60)
    daemon.run("m", "set", "k*", "2")
    pid = daemon.pid
    held = len(os.listdir(f"/proc/{pid}/fd"))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (held + 60 + 20,) * 2)  # the new sources
    daemon.run("m", "save")
    assert read_shards() == [2] * 60


@pytest.mark.parametrize(
    "quirks",
    [
        "no-links no-folder-renames no-tmpfile no-chmod no-flock",
        "no-tmpfile nfs-names no-flock",
        "no-links no-fullfsync no-chmod",
    ],
    ids=["gcsfuse", "nfs", "smb"],
)
def test_network_file_systems(shimmed, quirks):
    daemon = shimmed(*quirks.split())
    write_shards(1), os.mkdir("m/tokenizer"), Path("m/tokenizer/vocab.txt").write_text("a")
    Path("m/.nfs000000000123456700000001").touch()
    daemon.run("m", "-c", "set 'k*' 2; save; set 'k*' 3; save copy/; export / a.safetensors")
    assert read_shards() == [2, 2] and read_shards("copy") == [3, 3]
    assert load_file("a.safetensors")["k1"][0] == 3 and os.path.exists("copy/tokenizer/vocab.txt")
    assert not [path for path in contents("copy") if "/." in path]
    assert sorted(os.listdir()) == ["a.safetensors", "copy", "m"]


def test_space_is_checked_first_and_its_holder_named(shimmed):
    daemon = shimmed("small-disk")
    for name in ("gone", "a"):
        save_file({"w": torch.ones(100_000)}, f"{name}.safetensors")
        daemon.run(f"{name}.safetensors", "mv", "w", "v")
    os.remove("gone.safetensors")
    message = daemon.error("a.safetensors", "save")
    assert f"No space left in {os.getcwd()}: this needs" in message
    assert "gone.safetensors" in message and os.listdir() == ["a.safetensors"]
