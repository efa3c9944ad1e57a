"""Journals name classes and fields, so those of a release stay, and a new one is a decision."""

import ast
import inspect
from pathlib import Path

import pytest

import graftd_daemon
from graftd_daemon.sessions.journal import codec
from release import frames, pin
from release.promises import RELEASES

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def _signature(builder):
    """A class's own signature would evaluate annotations that are only there for type checkers."""
    if not isinstance(builder, type):
        return inspect.signature(builder)
    names, defaults = builder.__struct_fields__, builder.__struct_defaults__
    defaults = [inspect.Parameter.empty] * (len(names) - len(defaults)) + [*defaults]
    return inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in zip(names, defaults, strict=True)
    )


def _unreadable(released):
    """The released records that the journal's decoder could not build today."""
    builders, problems = codec.builders(set(released)), []
    for tag, fields in released.items():
        if tag not in builders:
            problems.append(f"{tag} is gone")
            continue
        try:
            _signature(builders[tag]).bind(**dict.fromkeys(fields))
        except TypeError as error:
            problems.append(f"{tag}: {error}")
    return problems


def _unwritten(release):
    """The classes that the release could not write, from its lines of `REASON: CLASS ...`."""
    lines = (release / "unwritten.txt").read_text().splitlines()
    return {name for line in lines for name in line.rpartition(": ")[2].split()}


def test_todays_classes_and_fields_are_pinned():
    advice = "journals would change; if that is meant: PYTHONPATH=tests python -m release.pin"
    assert pin.today() == pin.PIN.read_text().splitlines(), advice


def test_no_two_classes_share_a_tag():
    assert len(set(map(codec.tag_of, pin.classes()))) == len(pin.classes())


@each_release
def test_every_class_and_field_that_a_release_could_write_is_still_read(release):
    released, unwritten = pin.read(release / "classes.txt"), _unwritten(release)
    assert _unreadable({name: released[name] for name in released.keys() - unwritten}) == []


def test_a_lost_class_a_lost_field_and_a_field_without_a_default_are_caught():
    lost, extra, missing = _unreadable({"Absent": [], "Scalar": ["value", "more"], "Part": []})
    assert lost == "Absent is gone" and "'more'" in extra and "'nbytes'" in missing


@each_release
def test_each_released_class_is_in_a_journal_or_has_a_reason_not_to_be(release):
    journals = release.glob("journals/*/session/journal")
    written = {name for journal in journals for name in frames.classes(journal.read_bytes())}
    assert pin.read(release / "classes.txt").keys() - written == _unwritten(release)


def test_every_stored_class_states_its_tag():
    """The journal finds a class that is not imported yet by that word in its module."""
    stored = {kind.__name__ for kind in pin.classes()}
    untagged = [
        node.name
        for file in Path(graftd_daemon.__file__).parent.rglob("*.py")
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef)
        and stored & {ast.unparse(base) for base in node.bases}
        and "frozen" in {keyword.arg for keyword in node.keywords}
        and "tag" not in {keyword.arg for keyword in node.keywords}
    ]
    assert untagged == []
