"""Journals that an earlier release wrote keep opening, and damaged ones lose only their tail."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch

import graftd
from graftd_daemon.sessions.journal import frame_file
from graftd_daemon.sessions.journal.journal import READER_VERSION
from release.crashes import MODIFIED, session_folder
from support.fuzzing import ROUNDS, mutated

VERSION_1 = Path(__file__).with_name("journal_v1")


def _restore(daemon):
    shutil.copyfile(VERSION_1 / "model.pt", "model.pt")
    os.utime("model.pt", ns=(MODIFIED, MODIFIED))
    folder = session_folder(daemon.home, "model.pt")
    folder.parent.mkdir(0o700, exist_ok=True)
    shutil.copytree(VERSION_1 / "session", folder, dirs_exist_ok=True)
    folder.chmod(0o700)
    return folder / "journal"


def test_a_version_1_journal_opens_whole(new_daemon):
    _restore(new_daemon())
    ckpt = graftd.open("model.pt")
    assert ckpt.status()["unsaved"] == 7
    ckpt.save()
    result, weight = torch.load("model.pt"), torch.arange(6.0).view(2, 3)
    assert list(result) == ["head.weight", "epoch", "extra", "copy.weight"]
    assert torch.equal(result["head.weight"], weight.t().half())
    assert torch.equal(result["copy.weight"], weight.t().half())
    assert (result["epoch"], result["extra"].tolist()) == (4, [7, 8])


def test_a_version_1_journal_takes_more_edits_and_a_later_reader_is_refused(new_daemon):
    daemon = new_daemon()
    journal = _restore(daemon)
    daemon.run("model.pt", "rm", "extra")
    daemon.kill()
    header, *frames = frame_file.read(str(journal))[0]
    assert frames[-1]["reader"] == READER_VERSION
    mine = journal.read_bytes()
    frame_file.create(str(journal), header | {"reader": READER_VERSION + 1}, *frames)
    later = journal.read_bytes()
    with pytest.raises(graftd.VersionError, match="a newer graftd reads"):
        graftd.open("model.pt")
    assert journal.read_bytes() == later
    journal.write_bytes(mine)
    daemon.run("model.pt", "save")
    assert list(torch.load("model.pt")) == ["head.weight", "epoch", "copy.weight"]


def test_a_mutated_journal_gives_a_prefix_of_its_edits_or_is_kept(new_daemon):
    daemon, chance = new_daemon(), random.Random(0)
    _restore(daemon)
    with graftd.open("model.pt") as ckpt:
        whole = [entry["command"] for entry in ckpt.log()["entries"]]
        ckpt.close(force=True)
    for _ in range(ROUNDS):
        journal = _restore(daemon)
        journal.write_bytes(mutated(journal.read_bytes(), chance))
        try:
            ckpt = graftd.open("model.pt")
        except graftd.VersionError:
            continue
        commands = [entry["command"] for entry in ckpt.log()["entries"]]
        assert commands == whole[: len(commands)]
        kept = [*journal.parents[1].glob("*.torn"), *journal.parents[1].glob("*.unreadable")]
        assert kept or commands == whole or not commands
        ckpt.close(force=True)
        ckpt.exit()
