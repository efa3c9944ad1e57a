"""Source files and the table of their descriptors, without a daemon."""

import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from graftd_daemon.storage import descriptors
from graftd_daemon.storage.descriptors import Pin
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import Error, SourceChangedError


def source(name, content=b"old"):
    Path(name).write_bytes(content)
    return SourceFile(os.path.abspath(name))


def replace(name, content=b"new"):
    """By a file of the same size and time."""
    before = os.stat(name)
    Path("next").write_bytes(content)
    os.utime("next", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.rename("next", name)


def let_idle():
    for _ in range(10):
        descriptors.close_idle()


def read_elsewhere(sent):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).read())"
    run = subprocess.run([sys.executable, "-c", program], input=sent, capture_output=True)
    return (run.stdout or run.stderr).decode().splitlines()[-1]


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_another_process_reads_the_same_version_or_says_why_not():
    data = source("a", b"0123456789").extent(2, 3)
    sent, path = pickle.dumps(data), os.path.abspath("a")
    assert read_elsewhere(sent) == "b'234'"
    replace("a", b"abcdefghij")
    assert f"SourceChangedError: {path} changed on disk" in read_elsewhere(sent)
    os.unlink("a")
    assert f"SourceChangedError: {path} was deleted" in read_elsewhere(sent)
    assert data.read() == b"234"


def test_an_unnamed_file_stays_open_and_in_its_process():
    with open("a", "w+b", buffering=0) as file:
        os.unlink("a")
        file.write(b"old")
        data = SourceFile("an upload", file.fileno()).extent()
    let_idle()
    assert data.read() == b"old"
    with pytest.raises(Error, match="an upload cannot be sent"):
        pickle.dumps(data)


def test_idle_files_close_unless_pinned():
    looked, needed, untouched = source("looked"), source("needed"), source("untouched")
    pin = Pin([needed.ref], "edits", "owner")
    replace("looked")
    replace("needed")
    let_idle()
    assert [h[:3] for h in descriptors.held() if h.ref in (looked.ref, needed.ref)] == [
        (needed.ref, "edits", "owner")
    ]
    assert needed.extent().read() == untouched.extent().read() == b"old"
    with pytest.raises(SourceChangedError, match="only while an edit or undo needs it"):
        looked.extent().read()
    del pin
    let_idle()
    assert not needed.is_intact


def test_a_closed_file_is_not_taken_for_a_new_one_with_its_inode_size_and_time():
    file = source("a")
    let_idle()
    before = os.stat("a")
    while os.stat("a").st_ctime_ns == before.st_ctime_ns:
        Path("a").write_bytes(b"new")
        os.utime("a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert SourceFile(file.path).extent().read() == b"new"
    assert not file.is_current
    with pytest.raises(SourceChangedError):
        file.extent().read()


def test_a_staged_file_is_found_before_and_after_its_commit():
    Path("staged").write_bytes(b"new")
    Path("a").write_bytes(b"old")
    file = SourceFile(os.path.abspath("a"), staged_at=os.path.abspath("staged"))
    let_idle()
    assert file.extent().read() == b"new"
    let_idle()
    os.rename("staged", "a")
    assert file.is_current
    assert file.extent().read() == b"new"


def test_more_files_than_descriptors(few_descriptors):
    small = source("small")
    pins = [Pin([small.ref], "edits")]
    files = [source(f"f{n}", b"%d" % n) for n in range(300)]
    pins.append(Pin([file.ref for file in files], "edits").open())
    assert [int(file.extent().read()) for file in files] == list(range(300))
    for file in (small, *files):
        os.unlink(file.path)
    assert small.extent().read() == b"old"
    lost = [file for file in files if not file.is_intact]
    assert 200 <= len(lost) < 300
    with pytest.raises(SourceChangedError, match=r"was deleted .* limit of 200 open files"):
        lost[0].extent().read()


def test_replaced_files_past_the_limit_are_kept_by_links(few_descriptors):
    names = [f"f{n}" for n in range(300)]
    files = [source(name) for name in names]
    pin = Pin([file.ref for file in files], "undo")
    with descriptors.replacing(os.getcwd(), names):
        for name in names:
            replace(name)
    let_idle()
    assert {file.extent().read() for file in files} == {b"old"}
    assert pin.refs <= {held.ref for held in descriptors.held()}
    del pin
    let_idle()
    assert sorted(os.listdir()) == sorted(names)
