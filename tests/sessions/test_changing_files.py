"""A trainer rewrites the file that a session has open."""

import os

import pytest
import torch

import graftd
from support.samples import saved


def state(step, **changes):
    return {"w": torch.full((500,), float(step)), "frozen": torch.ones(3), "step": step, **changes}


def overwrite(value):
    saved(value, "a.pt")


def replace(value):
    os.replace(saved(value, "new.pt"), "a.pt")


@pytest.fixture
def checkpoint(opened):
    return opened(saved(state(1), "a.pt"))


@pytest.mark.parametrize("write", [overwrite, replace])
def test_a_clean_session_follows_and_tells_its_clients(checkpoint, write):
    checkpoint.load()
    changes = checkpoint.watch(timeout=30)
    write(state(2))
    assert next(changes)["action"] == "reload"
    assert checkpoint["w"][0] == 2


def test_it_waits_until_the_new_file_is_whole(checkpoint, daemon, tmp_path):
    content = (tmp_path / saved(state(2), "new.pt")).read_bytes()
    with open("a.pt", "wb", buffering=0) as file:
        file.write(content[:1500])
        assert "cannot be read now" in checkpoint.ls()["notices"][0]
        with pytest.raises(graftd.SourceChangedError):
            checkpoint["w"]
        assert "truncated" in daemon.error("a.pt", "ls")
        file.write(content[1500:])
    assert checkpoint["step"] == 2


def test_edits_are_kept_never_mixed_and_replayed(checkpoint):
    checkpoint.mv("w", "weight")
    overwrite(state(2))
    for use in (checkpoint.save, lambda: checkpoint.save("b.pt"), checkpoint.hash, checkpoint.cat):
        with pytest.raises(graftd.SourceChangedError, match="reload"):
            use()
    assert os.listdir() == ["a.pt"]
    assert checkpoint.status()["stale"]
    checkpoint.reload()
    checkpoint.save()
    assert torch.load("a.pt")["weight"][0] == 2


def test_a_replaced_file_is_not_overwritten_unawares(checkpoint):
    checkpoint.rm("frozen")
    replace(state(2))
    assert checkpoint["w"][0] == 1
    with pytest.raises(graftd.SourceChangedError, match="save -f"):
        checkpoint.save()
    checkpoint.save("b.pt")
    assert (torch.load("a.pt")["step"], torch.load("b.pt")["step"]) == (2, 1)


def test_a_deleted_file_can_be_saved_again(checkpoint):
    checkpoint.rm("frozen")
    os.unlink("a.pt")
    checkpoint.save()
    assert torch.load("a.pt")["w"][0] == 1


def test_a_conflict_is_named_and_changes_nothing(checkpoint):
    checkpoint.mv("w", "weight")
    checkpoint.rm("frozen")
    overwrite(state(2, weight=1))
    with pytest.raises(graftd.ConflictError, match=r"`mv /w /weight` by tester.*already exists"):
        checkpoint.reload()
    assert checkpoint.status()["unsaved"] == 2
    checkpoint.reload(force=True)
    assert list(checkpoint["/"]) == ["w", "step", "weight"]


@pytest.mark.parametrize(("source", "conflicts"), [("w", True), ("frozen", False), (None, False)])
@pytest.mark.parametrize("through", ["api", "py"])
def test_an_upload_conflicts_if_what_it_came_from_changed(checkpoint, source, conflicts, through):
    if through == "api":
        checkpoint["doubled"] = checkpoint[source] * 2 if source else torch.full((3,), 2.0)
    else:
        checkpoint.set("doubled", 0)
        checkpoint.py(f"kept = {source or 'torch.ones(3)'}")
        checkpoint.py("doubled = kept * 2")
    overwrite(state(2))
    if conflicts:
        with pytest.raises(graftd.ConflictError, match="computed from /w, which has changed"):
            checkpoint.reload()
    else:
        checkpoint.reload()
        assert checkpoint["doubled"].tolist() == [2, 2, 2]


def test_users_files_are_neither_mapped_nor_locked(checkpoint, daemon, tmp_path):
    checkpoint.hash()
    with open(f"/proc/{daemon.pid}/maps") as maps, open("/proc/locks") as locks:
        assert str(tmp_path) not in maps.read()
        assert f":{os.stat('a.pt').st_ino} " not in locks.read()
