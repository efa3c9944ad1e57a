import os
import resource
import stat

import pytest
import torch

import graftd
from support.comparing import assert_same
from support.daemons import wait_until
from support.samples import saved, sparse_safetensors, training_state
from support.wire import RpcError


@pytest.fixture
def file(daemon):
    return saved({"a": torch.ones(2), "b": torch.zeros(2)}, "a.pt")


def test_a_script_that_saves_elsewhere_gives_the_same_result_twice(daemon, file):
    for _ in range(2):
        done = daemon.run(file, "-c", "rm a; save out.pt -f; where")
        assert done.stdout.endswith("/out.pt\n")
        assert list(torch.load("out.pt")) == ["b"]
    daemon.run(file, "undo")
    assert daemon.out(file, "ls") == "b\n"


def test_saving_other_authors_edits_says_so_and_leaves_them(daemon, file):
    daemon.run(file, "rm", "a", env={"GRAFTD_AUTHOR": "other"})
    assert "includes edits by other" in daemon.run(file, "save", "out.pt").stderr
    assert daemon.json(file, "status")["unsaved"] == 1


def test_a_file_with_unsaved_edits_in_another_session_is_refused(daemon, file):
    daemon.run(saved({"x": 1}, "other.pt"), "rm", "x")
    for words in (
        [file, "save", "other.pt"],
        [file, "export", "/", "other.pt"],
        ["other.pt", "save"],
    ):
        assert "unsaved edit in another session" in daemon.error("--private", *words, "-f")
    assert torch.load("other.pt") == {"x": 1}


def test_undo_works_past_a_save(opened):
    checkpoint = opened(saved(training_state(), "a.pt"))
    checkpoint.rm("optimizer")
    checkpoint.save()
    checkpoint.undo()
    assert checkpoint.status()["unsaved"] == 1
    checkpoint.save()
    assert_same(torch.load("a.pt"), training_state())


def test_a_save_keeps_the_mode_and_writes_through_a_link(daemon, file):
    os.chmod(file, 0o640)
    os.symlink(file, "link.pt")
    daemon.run("link.pt", "-c", "rm a; save")
    assert os.path.islink("link.pt")
    assert stat.S_IMODE(os.stat(file).st_mode) == 0o640
    assert list(torch.load(file)) == ["b"]


def test_a_full_disk_leaves_the_original_whole(new_daemon, tmp_path):
    daemon = new_daemon()
    saved({"a": torch.ones(1_000_000), "b": 1}, "a.pt")
    original = (tmp_path / "a.pt").read_bytes()
    daemon.run("a.pt", "rm", "b")
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    for destination in ([], ["folder/"]):
        assert "nothing was changed" in daemon.error("a.pt", "save", *destination)
    assert os.listdir() == ["a.pt"]
    assert (tmp_path / "a.pt").read_bytes() == original
    assert daemon.out("a.pt", "ls") == "a\n"


def test_a_long_save_reports_blocks_no_read_and_can_be_cancelled(daemon, tmp_path):
    file = sparse_safetensors(tmp_path / "big.safetensors", 20 << 30)
    before, saver, reader = os.stat(file), daemon.connect(), daemon.connect()
    saver.open(file)
    reader.open(file)
    saving = saver.start("save", workDoneToken=1)
    assert saver.event("$/progress")["value"]["kind"] == "begin"
    assert reader.do("cat", path="/w[0]")["nodes"][0]["text"] == "tensor(0, dtype=torch.uint8)"
    saver.send({"method": "$/cancelRequest", "params": {"id": saving}})
    with pytest.raises(RpcError, match="cancelled"):
        saver.result(saving)
    assert os.listdir() == ["big.safetensors"]
    assert os.stat(file).st_mtime_ns == before.st_mtime_ns


def test_a_client_that_vanishes_cancels_its_save(daemon, tmp_path):
    file = sparse_safetensors(tmp_path / "big.safetensors", 20 << 30)
    saver, other = daemon.connect(), daemon.connect()
    saver.open(file)
    other.open(file)
    saver.start("save", destination=str(tmp_path / "copy.pt"), workDoneToken=1)
    saver.event("$/progress")
    saver.close()
    wait_until(lambda: len(other.do("who")["clients"]) == 1)
    assert os.listdir() == ["big.safetensors"]


def test_a_damaged_tensor_is_not_given_a_fresh_checksum(opened, tmp_path):
    saved({"good": torch.zeros(4), "bad": torch.full((100,), 3.0)[:60]}, "a.pt")
    content = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(content.replace(b"\0\0\x40\x40", b"\0\0\x40\x41", 1))
    checkpoint = opened("a.pt")
    for destination in ("b.pt", "b.safetensors", "b.pkl"):
        with pytest.raises(graftd.ChecksumError, match="CRC mismatch in bad"):
            checkpoint.save(destination)
    assert os.listdir() == ["a.pt"]
    checkpoint.save("b.pt", ignore_checksums=True)
    assert torch.load("b.pt")["bad"][0] == 12


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("save missing/b.pt", "there is no folder"),
        ("save b.pt --shard 1GB", "--shard needs a folder"),
        ("save out/ --shard lots", "is not a size"),
        ("save b.pt --format jpeg", "unknown format"),
        ("export / a.pt -f", "own file"),
        ("save pipe -f", "not a regular file"),
    ],
)
def test_a_bad_destination(daemon, file, words, cause):
    os.mkfifo("pipe")
    assert cause in daemon.error(file, *words.split())
