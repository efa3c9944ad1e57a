"""Text reaches a checkpoint as it was typed, or as its file holds it."""

import random
from pathlib import Path

import pytest
import torch

import graftd
from graftd.language import arguments, grammar
from graftd.shell.candidates import Candidates
from graftd.shell.suggestions import suggest
from graftd_daemon import commands
from graftd_daemon.commands.framework.command_line import command_line
from graftd_daemon.core.edits import literals
from graftd_protocol import wire
from graftd_protocol.table import Table
from support.samples import saved

TABLE = Table.load()
TEMPLATE = r"""{{ '<|user|>\n' + m['content'] + "{\"a\": \d\.\ \[}" }}"""
FILE_TEXT = "{{ '\\n' \\\\ \\x41 \"é▁\" }}\r\n\t; # [\r\0\u2028\n\n"


def _parsed(line):
    (words,) = grammar.statements(line, TABLE.commands)
    return arguments.parse(TABLE.commands["set"], words[1:])


@pytest.fixture
def file():
    return saved({"note": "old", "epoch": 3}, "a.pt")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"a\nb\t\d+\.\*", r"a\nb\t\d+\.\*"),
        (r"C:\users\xy\U1", r"C:\users\xy\U1"),
        ("end\\", "end\\"),
        (r"'{\"a\": \ \; \[1\]}'", r"{\"a\": \ \; \[1\]}"),
        (r"[a\n, b\ c]", r"[a\n, b c]"),
        (r"a\ b\;\'\"\#\[", "a b;'\"#["),
        (r"\-a\-b", r"-a\-b"),
        (r"'it\'s'", "it's"),
        (r"a\\n\\\x0a\u2028\U000e0001\\x41", "a\\n\\\n\u2028\U000e0001\\x41"),
    ],
)
def test_a_backslash_stays_unless_it_escapes_something(typed, meant):
    assert _parsed(f"set -s note {typed}")["value"] == meant


def test_any_logged_text_reads_back():
    pieces = [*"\\\\\\'\" ;#[]-=,nxu\n\r\t\0é\u2028\ufeff\udc80", "x41", "u0041", "--json", "-n"]
    generator, command = random.Random(0), commands.table()["set"]
    for _ in range(3000):
        text = "".join(generator.choices(pieces, k=generator.randrange(7)))
        line = command_line(command, {"path": "/a", "value": wire.encode(text), "string": True})
        assert _parsed(line) == {"path": "/a", "value": text, "string": True}, line


def test_a_template_as_one_argument_and_its_script(daemon, file):
    assert "escape" not in daemon.run(file, "set", "note", TEMPLATE, "-s").stderr
    script = daemon.out(file, "log", "--script")
    daemon.run(file, "save")
    daemon.run(saved({"note": ""}, "b.pt"), stdin=script + "save")
    assert torch.load(file)["note"] == torch.load("b.pt")["note"] == TEMPLATE


def test_an_escape_in_typed_text_is_pointed_out(daemon, file):
    assert r"\x86 was read as an escape" in daemon.run(file, "set", "note", r"bin\x86").stderr


def test_a_literal_keeps_its_own_escapes(daemon, file):
    daemon.run(file, "-c", r"""set stop '["\n", "\t"]'; save""")
    assert torch.load(file)["stop"] == ["\n", "\t"]


@pytest.mark.parametrize("text", [FILE_TEXT, "", "12\n", "None", "-x;"])
@pytest.mark.filterwarnings("ignore:/epoch was an int")
def test_a_file_is_taken_untouched(opened, file, text):
    Path("t.txt").write_bytes(text.encode())
    checkpoint = opened(file)
    assert checkpoint.set("epoch", from_="t.txt", dry_run=True)["effects"]
    assert checkpoint["epoch"] == 3
    checkpoint.set("epoch", from_=Path("t.txt"))
    checkpoint.save("b.pt")
    assert torch.load("b.pt")["epoch"] == text
    checkpoint.undo()
    assert checkpoint["epoch"] == 3


def test_the_text_outlives_its_file_and_the_daemon(new_daemon, file):
    daemon = new_daemon()
    Path("t.txt").write_bytes(FILE_TEXT.encode())
    daemon.run(file, "set", "note", "--from", "t.txt")
    Path("t.txt").unlink()
    daemon.kill()
    script = daemon.out(file, "log", "--script")
    daemon.run(file, "save")
    daemon.run(saved({"note": ""}, "b.pt"), stdin=script + "save")
    assert torch.load(file)["note"] == torch.load("b.pt")["note"] == FILE_TEXT


def test_text_comes_through_a_pipe(daemon, file):
    daemon.run(file, "-c", "set note --from /dev/stdin; save", stdin=FILE_TEXT.encode())
    assert torch.load(file)["note"] == FILE_TEXT


def test_a_file_that_is_not_plain_text_is_named(opened, file):
    checkpoint = opened(file)
    Path("wide.txt").write_text("text", "utf-16")
    Path("latin.txt").write_text("café", "latin-1")
    with open("huge.txt", "wb") as huge:
        huge.truncate(1 << 30)
    for name, cause in {
        "wide.txt": "not UTF-8 .* at byte 0",
        "latin.txt": "not UTF-8 .* at byte 3",
        "huge.txt": "takes at most",
        "missing.txt": "No such file",
        ".": "not a regular file",
    }.items():
        with pytest.raises(graftd.Error, match=cause):
            checkpoint.set("note", from_=name)
    assert checkpoint.revision == 0
    Path("marked.txt").write_text("text", "utf-8-sig")
    with pytest.warns(graftd.CheckpointWarning, match="byte order mark"):
        checkpoint.set("note", from_="marked.txt")
    assert checkpoint["note"] == "\ufefftext"


def test_set_takes_one_source_and_none_is_a_value(opened, file):
    checkpoint = opened(file)
    for given in ({}, {"value": None, "from_": file}):
        with pytest.raises(graftd.UsageError, match="VALUE or --from FILE"):
            checkpoint.set("note", **given)
    with pytest.warns(graftd.CheckpointWarning, match="/note was a str, and is now None"):
        checkpoint.set("note", None)
    assert checkpoint["note"] is None
    assert checkpoint.log(script=True)["script"] == ["set /note None"]


def test_the_flag_and_its_file_are_completed(file):
    for line, word in {"set note --f": "--from", "set note --from a": file}.items():
        assert [found[0] for found in Candidates(None, TABLE).of(suggest(line, TABLE))] == [word]


def test_a_long_literal_is_json_or_is_refused():
    numbers = [1] * 100_000
    assert literals.parse(str(numbers)) == numbers
    assert literals.parse("word " * 100_000) == "word " * 100_000
    for text in (str(tuple(numbers)), str(numbers * 10)):
        with pytest.raises(graftd.UsageError, match="a literal may have 200,000 characters"):
            literals.parse(text)
