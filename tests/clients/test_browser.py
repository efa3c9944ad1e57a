"""`browse`, in a real terminal of 80 by 24."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file


def weights():
    torch.manual_seed(0)
    layers = {f"layers.{n}.weight": torch.randn(40, 30) for n in range(4)}
    return {"bias": torch.arange(5.0), "embed.weight": torch.randn(400, 30), **layers}


@pytest.fixture
def browser(daemon, terminal):
    def start(tensors, *words):
        save_file(tensors, "m.safetensors")
        screen = terminal(daemon, "m.safetensors", "browse", *words, columns=80, rows=24)
        screen.wait_for("q quit")
        return screen

    yield start
    daemon.run("m.safetensors", "close", "-f")


def names(screen):
    return [line[16:40].strip(" ▸▾") for line in screen.screen.display[1:20] if line[:40].strip()]


def selected(screen):
    rows = [y for y in range(1, 21) if screen.screen.buffer[y][20].reverse]
    return screen.screen.display[rows[0]][16:40].strip(" ▸▾") if rows else None


def test_it_shows_what_takes_the_space_and_the_values(browser):
    screen = browser(weights())
    assert names(screen) == ["embed", "layers", "bias"] and "48.0 KB" in screen.text
    screen.type("l")
    screen.wait_for(f"std  {weights()['embed.weight'].std(correction=0):.4g}")
    screen.wait_for("[histogram]")
    screen.type("\t")
    screen.wait_for("a cell is the rms")
    screen.type("\t")
    screen.wait_for(f"{weights()['embed.weight'][1, 1]:.4g}")
    screen.type("hs")
    screen.wait_until(lambda: names(screen) == ["bias", "embed", "layers"])
    screen.type("?")
    screen.wait_for("undo, redo")
    screen.type("qq")
    assert screen.wait_for_exit() == 0


def test_edits_reach_the_saved_file(browser):
    screen = browser(weights(), "layers")
    screen.type("  d")
    screen.wait_until(lambda: names(screen) == ["2", "3"])
    screen.type("u")
    screen.wait_until(lambda: names(screen) == ["0", "1", "2", "3"] and "| saved" in screen.text)
    screen.type("/bias\r")
    screen.wait_until(lambda: selected(screen) == "bias")
    screen.type("r\x15offset\r")
    screen.wait_until(lambda: selected(screen) == "offset")
    screen.type(":cat offset\r")
    screen.wait_for("3., 4.")
    screen.type("q:offset[0] = 9\r")
    screen.wait_for("2 unsaved edits")
    screen.type("wy\r")
    screen.wait_for("saved m.safetensors")
    expected = weights() | {"offset": torch.tensor([9.0, 1, 2, 3, 4])}
    del expected["bias"]
    torch.testing.assert_close(load_file("m.safetensors"), expected)


def test_another_s_edit_appears_and_unmarks(browser, daemon):
    screen = browser(weights(), "layers")
    screen.type("j ")
    screen.wait_for("1 marked")
    daemon.run("m.safetensors", "rm", "--renumber", "layers/0")
    screen.wait_until(lambda: names(screen) == ["0", "1", "2"])
    assert "[tester] rm" in screen.text and "marked" not in screen.text
    assert selected(screen) == "1"  # which was 2


def test_diff_mode_leads_to_the_largest_change_and_check_to_the_nan(browser):
    save_file(weights(), "base.safetensors")
    tuned = weights()
    tuned["layers.2.weight"] *= 1.5
    tuned["embed.weight"] *= 1.01
    screen = browser(tuned)
    screen.type("=missing\r")
    screen.wait_for("error:")
    screen.type("=ba\t\r")
    screen.wait_for("0.5  2")
    assert names(screen) == ["layers", "embed", "bias"]
    screen.type("n")
    screen.wait_for("1 of 2: /layers/2/weight")
    screen.wait_for("rel 0.5, max")
    screen.type("h=:py here['1'].weight[17, 20] = float('nan')\r")
    screen.wait_for("1 unsaved edit")
    screen.type("c")
    screen.wait_until(lambda: "at [17, 20]" in screen.text and "[values]" in screen.text)
    assert any("17" in line[41:] and "nan" in line[41:] for line in screen.screen.display)


def test_a_large_directory_is_whole_and_odd_names_stay_text(browser):
    tensors = {f"t{n}": torch.zeros(1) for n in range(1000)} | {"z\x1b[2J*": torch.zeros(9)}
    screen = browser(tensors)
    screen.wait_until(lambda: names(screen)[0] == "z\\x1b[2J*")
    screen.type("G")
    screen.wait_until(lambda: selected(screen) == "t999")
    screen.type("gd")
    screen.wait_until(lambda: names(screen)[0] == "t0")
    screen.type(":mv nothing there\r")
    screen.wait_for("error:")


def test_the_shell_comes_back_and_a_pipe_is_refused(daemon, terminal):
    save_file(weights(), "m.safetensors")
    assert "needs a terminal" in daemon.error("m.safetensors", "browse")
    screen = terminal(daemon, "--private", "m.safetensors")
    screen.enter("browse")
    screen.wait_for("q quit")
    screen.type("dq")
    screen.wait_for("m.safetensors:/>")
    screen.enter("status")
    screen.wait_for("rm /embed")


def test_no_number_is_cut_short_and_a_move_says_where_it_went(daemon, terminal):
    torch.save({"w": torch.ones(1), "d": {}, "lr": 1.2345678901234e-05}, "a.pt")
    screen = terminal(daemon, "--private", "a.pt", "browse", columns=80, rows=24)
    screen.wait_for("lr = ~1.23e-05")
    screen.type("r\x15d\r")
    screen.wait_for("moved /w to /d/w")


def test_a_file_of_one_complex_tensor(daemon, terminal):
    torch.save(torch.full((2, 5), 1 / 3 - 2j / 3), "a.pt")
    screen = terminal(daemon, "--private", "a.pt", "browse", columns=80, rows=24)
    screen.wait_for("complex64  [2, 5]")
    screen.type("\t\t")
    screen.wait_for("1  0.3333-0.6667j  0.3333-0.6667j")


def test_a_python_line_cannot_take_the_browser_with_it(browser):
    screen = browser(weights())
    screen.type(":py input()\r")
    screen.wait_for("EOFError")
    screen.type(":while not open('began', 'w').close(): pass\r")
    screen.wait_until(lambda: os.path.exists("began"))
    screen.type("\x03")
    screen.wait_for("error: cancelled")
    screen.type("q")
    assert screen.wait_for_exit() == 0
