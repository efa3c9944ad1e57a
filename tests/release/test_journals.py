"""The journals and scripts that each release wrote give today what they gave then."""

import contextlib
import os

import pytest

from release import crashes, observations
from release.promises import RELEASES
from support.daemons import Daemon

CASES = [case for release in RELEASES for case in sorted((release / "journals").iterdir())]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c.parts[-3]}-{c.name}")


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Today's daemon, started on a state folder that holds every case's journal."""
    daemon, folders = Daemon(), {}
    for case in CASES:
        folders[case] = tmp_path_factory.mktemp(case.name)
        with contextlib.chdir(folders[case]):
            crashes.restore(case, daemon.home)
    yield daemon, folders, daemon.json("daemon", "start")["recoverable"]
    daemon.stop()


@each_case
def test_a_journal_comes_back_whole(upgraded, case):
    daemon, folders, waiting = upgraded
    expected = crashes.expected(case)
    os.chdir(folders[case])
    if expected["recovered"]["unsaved"]:
        assert os.path.realpath(expected["file"]) in waiting
    seen = observations.recovered(daemon, expected["file"])
    for aspect, then in expected["recovered"].items():
        assert seen[aspect] == then, aspect


@each_case
def test_a_script_replays_to_the_same_result(upgraded, case):
    expected = crashes.expected(case)
    crashes.copy_inputs(case.parents[1])
    tree = expected["recovered"]["tree"]
    seen = observations.replayed(upgraded[0], expected["file"], crashes.script(case), tree)
    assert seen == expected["replayed"]
