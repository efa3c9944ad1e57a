"""Journals name classes and fields, so those of a release stay, and a new one is a decision."""

import pytest

from release import frames, pin
from release.promises import RELEASES

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def _unreadable(released):
    """The released records that the journal's decoder could not build today."""
    classes, problems = {kind.__name__: kind for kind in pin.classes()}, []
    for name, fields in released.items():
        if name not in classes:
            problems.append(f"{name} is gone")
            continue
        known = classes[name].__struct_fields__
        required = known[: len(known) - len(classes[name].__struct_defaults__)]
        problems += [f"{name}.{field} is gone" for field in fields if field not in known]
        problems += [f"{name}.{field} has no default" for field in required if field not in fields]
    return problems


def _unwritten(release):
    """The classes that the release could not write, from its lines of `REASON: CLASS ...`."""
    lines = (release / "unwritten.txt").read_text().splitlines()
    return {name for line in lines for name in line.rpartition(": ")[2].split()}


def test_todays_classes_and_fields_are_pinned():
    advice = "journals would change; if that is meant: PYTHONPATH=tests python -m release.pin"
    assert pin.today() == pin.PIN.read_text().splitlines(), advice


def test_no_two_classes_share_a_name():
    assert len({kind.__name__ for kind in pin.classes()}) == len(pin.classes())


@each_release
def test_every_class_and_field_that_a_release_could_write_is_still_read(release):
    released, unwritten = pin.read(release / "classes.txt"), _unwritten(release)
    assert _unreadable({name: released[name] for name in released.keys() - unwritten}) == []


def test_a_lost_class_a_lost_field_and_a_field_without_a_default_are_caught():
    assert _unreadable({"Absent": [], "Scalar": ["absent"]}) == [
        "Absent is gone",
        "Scalar.absent is gone",
        "Scalar.value has no default",
    ]


@each_release
def test_each_released_class_is_in_a_journal_or_has_a_reason_not_to_be(release):
    journals = release.glob("journals/*/session/journal")
    written = {name for journal in journals for name in frames.classes(journal.read_bytes())}
    assert pin.read(release / "classes.txt").keys() - written == _unwritten(release)
