"""The shell, on a real pseudo-terminal."""

import os
import re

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
    shell.enter("clear")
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
