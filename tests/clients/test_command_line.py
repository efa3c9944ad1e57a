import json
import shlex
import subprocess
import sys

import pytest
import torch

from graftd.language import arguments, grammar
from graftd_protocol.table import Table
from support.samples import saved, training_state


@pytest.fixture
def file(daemon):
    return saved(
        {"two words": {"é": 1, "x;y": 2}, "w": torch.arange(6).reshape(2, 3)}, "my résumé.pt"
    )


@pytest.mark.parametrize(
    "line",
    ["cat 'two words/é'", "ls -l 'two w*'", "cat \"two words\"/'x;y'", "cat w[1, 1:]", "ls -la /"],
)
def test_a_line_means_the_same_as_arguments_after_c_and_piped(daemon, file, line):
    as_arguments = daemon.out(file, *shlex.split(line))
    assert as_arguments
    assert daemon.out(file, "-c", line) == daemon.out(file, stdin=line) == as_arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_scripts_as_people_save_them(daemon, file, encoding, ending):
    script = ending.join(["cd two\\ words  # go", "", "\t# a comment", "cat é", "pwd"])
    output = daemon.out(file, stdin=script.encode(encoding), env={"LC_ALL": "C"})
    assert output == b"1\n/two\\ words\n"


def test_json_is_one_strict_line_for_each_command(daemon):
    saved({"loss": float("nan"), "w": torch.ones(1)}, "a.pt")
    lines = daemon.out(
        "--json", "a.pt", "-c", "cat loss; hash; mv w v; where; pwd; help"
    ).splitlines()
    results = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert len(results) == 6
    assert {"path", "dtype", "shape", "sha256"} <= set(results[1]["tensors"][0])


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["sl"], "did you mean `ls`?"),
        (["mvv", "/w", "/v"], "did you mean `mv`?"),
        (["paramters", "-l"], "did you mean `parameters`?"),
        (["mv", "w"], "mv needs DEST; usage: mv SRC... DEST"),
        (["ls", "--lng"], "ls has no flag --lng"),
        (["tree", "-L", "deep"], "takes a whole number"),
        (["pwd", "extra"], "does not expect 'extra'"),
        (["cd", "w"], "not a directory"),
        (["-c", "cat 'w"], "is not closed"),
        (["cat", "two_words"], "did you mean /two\\ words?"),
    ],
)
def test_mistakes_get_advice(daemon, file, words, advice):
    assert advice in daemon.error(file, *words)


def test_a_missing_file_and_a_foreign_one(daemon, tmp_path):
    assert "no such file" in daemon.error("absent.pt", "ls")
    assert "no such file" in daemon.error("absent.pt")
    (tmp_path / "notes.pt").write_text("Some notes about a model.\n")
    assert "not a checkpoint" in daemon.error("notes.pt", "ls")


def test_a_file_name_that_is_not_utf8(daemon):
    name = b"caf\xe9.pt".decode("utf-8", "surrogateescape")
    with open(name, "wb") as file:
        torch.save({"a": 1, "b": 2}, file)
    daemon.run(name, "rm", "a")
    daemon.run(name, "-c", "status; info; save")
    with open(name, "rb") as file:
        assert torch.load(file) == {"b": 2}


def test_a_one_shot_call_imports_nothing_heavy(daemon, file):
    code = "import sys, graftd.cli; graftd.cli.main(); print(*sys.modules)"
    for words in (["cat", "w"], ["rm", "w"], ["tree"], ["lss"]):
        done = subprocess.run(
            [sys.executable, "-c", code, file, *words], capture_output=True, text=True
        )
        heavy = {"torch", "numpy", "pygls", "prompt_toolkit", "rich", "asyncio", "graftd_daemon"}
        assert "graftd.cli" in done.stdout
        assert heavy.isdisjoint(done.stdout.split())


def test_help_needs_no_file_and_every_example_parses(daemon):
    table = Table.load()
    assert "usage: mv SRC... DEST" in daemon.out("help", "mv")
    overview = daemon.out("--help")
    for command in table.commands.values():
        assert f"\n  {command.name} " in overview
        for example in command.examples:
            for statement in grammar.statements(example, table.commands):
                if isinstance(statement, list):
                    arguments.parse(table.commands[statement[0]], statement[1:])
                else:
                    compile(statement[0], "example", "exec")


def test_demo_writes_a_checkpoint_once_and_tours_it(daemon, terminal):
    played = daemon.run("demo")
    assert "/optimizer follows" in played.stderr and "/ema follows" in played.stderr
    assert "1 NaN among 160 values, the first at [3, 5]" in played.stdout
    shell = terminal(daemon, "demo")
    for step, shown in (("tree model", "classifier/"), ("hist model", "Cut out a layer")):
        shell.wait_for(f"> {step}")
        shell.type("\r")
        shell.wait_for(shown)
    shell.enter("exit")
    assert shell.wait_for_exit() == 0
    assert "optimizer/" in daemon.out("demo", stdin="ls")
    saved(training_state(), "graftd-demo.pt")
    assert daemon.out("demo", "cat", "epoch") == "3\n"
