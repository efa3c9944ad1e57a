"""The shell, on a real pseudo-terminal."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.comparing import assert_same_weights
from support.samples import pretrained, saved, sparse_safetensors, training_state


@pytest.fixture
def shell(daemon, terminal):
    shell = terminal(daemon, saved(training_state(), "a.pt"))
    shell.wait_for_prompt()
    return shell


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("param", "Count the elements"),
        ("ls model/classifier/", "float32 [5, 16]"),
        ("cat model/features.0.w", "float32 [4, 3, 3, 3]"),
        ("cp a.pt::/model/classifier/", "float32 [5, 16]"),
        ("diff ::model/features.0.w", "float32 [4, 3, 3, 3]"),
        ("save --sh", "split a folder's weights"),
        ("export / x --dtype bf", "bfloat16"),
        ("pwd; save old", "older\\ run.pt"),
    ],
)
def test_completion(shell, typed, offered):
    saved({}, "older run.pt")
    shell.type(typed)
    if typed.endswith("old"):
        shell.wait_for("older run.pt")
        shell.type("\t")
    shell.wait_for(offered)


def test_completion_in_another_file_lets_go_of_it(daemon, shell):
    other = os.path.realpath(saved({"encoder.weight": torch.ones(2)}, "b.pt"))

    def is_open():
        return other in [session["file"] for session in daemon.json("daemon", "status")["sessions"]]

    shell.type("cp b.pt::enc")
    shell.wait_for("encoder/")
    assert is_open()
    shell.type(" mod")
    shell.wait_until(lambda: not is_open())


def test_history_is_saved_and_can_be_searched(daemon, terminal, shell):
    shell.enter("cat model/classifier/bias")
    shell.enter("exit")
    assert shell.wait_for_exit() == 0
    later = terminal(daemon, "a.pt")
    later.wait_for_prompt()
    later.type("\x12ifier/b")
    later.wait_for("cat model/classifier/bias")


def test_two_terminals_and_a_script_see_each_others_edits(daemon, terminal, opened, shell):
    other, script = terminal(daemon, "a.pt"), opened("a.pt", author="trainer")
    changes = script.watch(timeout=60)
    shell.wait_for("saved | 3 clients")
    other.enter("cd model/features")
    other.wait_for("a.pt:/model/features>")
    other.type("pw")
    shell.enter("mv model/features model/backbone")
    author = next(changes).author
    assert re.fullmatch(r"pts/\d+", author)
    other.wait_for(f"[{author}] mv /model/features /model/backbone\na.pt:/model/backbone> pw")
    script.rm("epoch")
    for each in (shell, other):
        each.wait_for("[trainer] rm /epoch")
        each.wait_for("2 unsaved edits")
    shell.enter("undo")
    shell.wait_for("was made by trainer")
    shell.wait_for_prompt()
    shell.type("\x04")
    assert shell.wait_for_exit() == 0
    assert "the session keeps 2 unsaved edits" in shell.text


def test_clear_clears_the_screen(shell):
    shell.enter("ls")
    shell.wait_for("optimizer/")
    shell.enter("clear; !true")
    shell.wait_until(lambda: shell.text.startswith("a.pt:/>") and "optimizer" not in shell.text)


def unwrapped(shell):
    """The screen as one line, since where a message wraps depends on the length of its path."""
    return "".join(shell.screen.display)


def test_overwriting_asks(shell):
    saved({}, "b.pt")
    shell.enter("save b.pt")
    shell.wait_until(lambda: "Overwrite? [y/N]" in unwrapped(shell))
    shell.type("n\r")
    shell.wait_until(lambda: "add -f" in unwrapped(shell))
    assert torch.load("b.pt") == {}
    shell.enter("save b.pt")
    shell.wait_until(lambda: unwrapped(shell).count("Overwrite? [y/N]") == 2)
    shell.type("y\r")
    shell.wait_for("b.pt:/>")
    assert "epoch" in torch.load("b.pt")


@pytest.mark.parametrize("one_shot", [False, True])
def test_long_work_shows_a_bar_and_ctrl_c_cancels_it(daemon, terminal, tmp_path, one_shot):
    sparse_safetensors(tmp_path / "big.safetensors", 200 << 30)
    shell = terminal(daemon, "big.safetensors", *["hash"] * one_shot)
    if not one_shot:
        shell.enter("hash")
    shell.wait_until(lambda: re.search(r"hashing .*\d+%", shell.text))
    shell.type("\x03")
    shell.wait_for("cancelled; nothing was changed")
    if one_shot:
        assert shell.wait_for_exit() == 2
    else:
        shell.enter("shape w")
        shell.wait_for(f"[{200 << 30}]")


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_colour(daemon, terminal, no_colour):
    call = terminal(daemon, saved(training_state(), "a.pt"), "ls", env={"NO_COLOR": no_colour})
    assert call.wait_for_exit() == 0
    assert (b"\x1b[" in call.raw) != bool(no_colour)


def test_the_shell_outlives_its_daemon(new_daemon, terminal):
    daemon = new_daemon()
    shell = terminal(daemon, saved(training_state(), "a.pt"))
    shell.enter("rm optimizer")
    shell.wait_for("1 unsaved edit")
    daemon.kill()
    shell.wait_for("the daemon stopped")
    shell.enter("undo")
    shell.wait_for("undo: rm /optimizer")


def test_the_showcase_on_a_real_resnet(daemon, terminal):
    source = os.path.join(pretrained("timm/resnet18.a1_in1k"), "model.safetensors")
    shell = terminal(daemon, source)
    for line in ("rm fc", "mv * backbone/", "save backbone.pt"):
        shell.enter(line)
    shell.wait_for("backbone.pt:/>")
    expected = {f"backbone.{k}": v for k, v in load_file(source).items() if not k.startswith("fc.")}
    assert_same_weights(torch.load("backbone.pt", weights_only=True), expected)


def typed(shell):
    return shell.screen.display[shell.screen.cursor.y].partition("> ")[2].rstrip()


def test_tab_walks_down_the_tree(shell):
    for keys, line in (
        ("sha\tmo\t", "shape model/"),
        ("\t", "shape model/classifier/"),
        ("\t", "shape model/features/"),
        ("\t", "shape model/classifier/"),  # round again, and never back to nothing
        ("/w\t\t\t", "shape model/classifier/weight"),
    ):
        shell.type(keys)
        shell.wait_until(lambda line=line: typed(shell) == line)
    shell.type("\r")
    shell.wait_for("\n[5, 16]")


def test_long_output_is_paged(daemon, terminal):
    file = saved({f"key{n}": n for n in range(40)}, "long.pt")
    shell = terminal(daemon, file, columns=80, rows=24, env={"PAGER": "tee paged | wc -l"})
    shell.enter("ls key1*")
    shell.wait_for("key19")
    assert not os.path.exists("paged")
    shell.enter("ls")
    shell.wait_for("\n40\n")
    assert Path("paged").read_text().split() == [f"key{n}" for n in range(40)]
    shell.enter("import os; os.environ.update(PAGER='no-such-pager')")
    shell.enter("ls")
    shell.wait_for("key39")
    if shutil.which("less"):
        shell.enter("del os.environ['PAGER']")
        shell.enter("help")
        shell.wait_for("q leaves")
        shell.type("G")
        shell.wait_for("COMMAND | SHELL")
        shell.type("q")
        shell.enter("quit")
        assert shell.wait_for_exit() == 0


def test_pipes_files_and_system_commands(daemon, shell):
    before = Path("a.pt").read_bytes()
    for line, shown in (
        ("cd model; ls | tr a-z A-Z; echo done$?", "FEATURES/\ndone0"),
        ("cd /; ls -l > 'my list'; cat epoch >>my\\ list; !exit 3", "exit status 3"),
        ("ls | wc -l; rm a.pt", "/a.pt does not exist"),
        ("ls nothing > new", "nothing"),
        ("rm epoch > a.pt", "a.pt is not text"),
        ("rm epoch > gone/x", "cannot write gone/x"),
        ("rm epoch > a b", "takes one file"),
        ("pwd > 'my list'", "Overwrite? [y/N]"),
    ):
        shell.enter(line)
        shell.wait_for(shown)
    shell.type("n\r")
    shell.wait_for("the command was not run")
    assert Path("my list").read_text() == daemon.out("a.pt", "-c", "ls -l; cat epoch")
    assert sorted(os.listdir()) == ["a.pt", "my list"] and Path("a.pt").read_bytes() == before
    for line in ("ls > x", "open a.pt", "quit", "!true"):
        assert daemon.error("a.pt", "-c", line)


def test_python_keeps_the_shell_s_words_and_signs(daemon, terminal):
    shell = terminal(daemon, saved({"lr": 0.5, "floor": 0.1, "quit": 41}, "names.pt"))
    for line, shown in (
        ("lr > floor", "True"),
        ("quit", "41"),
        ("quit | 2", "43"),
        ("set -s note '>'; cat note", ">"),
    ):
        shell.enter(line)
        shell.wait_for(f"\n{shown}\n")
    assert os.listdir() == ["names.pt"]


def test_open_goes_to_another_checkpoint(daemon, shell):
    saved({"encoder.weight": torch.ones(2)}, "b.pt")
    shell.enter("rm epoch; cd model; open missing.pt")
    shell.wait_for("error:")
    shell.wait_for_prompt()
    shell.type("open b.\t\r")
    shell.wait_for("the session of a.pt keeps 1 unsaved edit")
    shell.wait_for("b.pt:/>")
    shell.type("ls e\t")
    shell.wait_until(lambda: typed(shell) == "ls encoder/")
    daemon.run("b.pt", "mv", "encoder", "decoder")
    shell.wait_for("[tester] mv /encoder /decoder")
    shell.type("\x15open a.pt; undo\r")
    shell.wait_for("undo: rm /epoch")


def test_open_asks_before_it_drops_a_private_session(daemon, terminal):
    shell = terminal(daemon, "--private", saved({"a": 1, "b": 2}, "p.pt"))
    shell.enter("rm a; open p.pt")
    shell.wait_for("[y/N]")
    shell.type("n\r")
    shell.enter("undo")
    shell.wait_for("undo: rm /a")


def test_a_block_of_python_is_one_edit_and_replays(daemon, terminal):
    shell = terminal(daemon, saved({"a": 1, "b": 2}, "block.pt"))
    shell.enter("for name in ('a',")
    for line, shown in (("'b'):", "... 'b'):"), ("here[name] *= 10", "...     here[name] *= 10")):
        shell.wait_until(lambda: shell.screen.display[shell.screen.cursor.y].strip() == "...")
        shell.type(line)
        shell.wait_for(shown)
        shell.type("\r")
    shell.type("\r")
    shell.wait_for("1 unsaved edit")
    shell.wait_for_prompt()
    shell.type("\x1b[200~if a > 5:\n    b += 1\n\nelse:\n    b = 0\ncat b\x1b[201~\r")
    shell.wait_for("\n21\n")
    script = daemon.out("block.pt", "log", "--script")
    assert daemon.out("--private", "block.pt", stdin=script + "cat /") == "{'a': 10, 'b': 21}\n"


def test_help_fills_its_lines_and_breaks_no_word(daemon, terminal):
    screen = terminal(daemon, "help", "diff", columns=60, rows=60)
    assert screen.wait_for_exit() == 0
    paragraph = screen.text.partition("Renames")[2].partition("\n\n")[0].split("\n")
    assert all(len(line) > 45 for line in paragraph[1:-1])
    assert " ".join(screen.text.split()) == " ".join(daemon.out("help", "diff").split())
