"""Run the commands that a page of the manual shows, and compare their output with the page's.

A `console` block holds commands and their output. `$ COMMAND` runs in bash, and `FILE:/> COMMAND`
is a line of graftd's shell. In output, `...` stands for any text, and /data for the test's folder.
With GRAFTD_UPDATE_DOCS=1, output that differs is written into the page.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

_SETTINGS = {"COLUMNS": "100", "GRAFTD_AUTHOR": "ada", "PYTHONUTF8": "1"}
_BLOCK = re.compile(r"(?<=^```console\n).*?(?=^```$)", re.S | re.M)
_COMMAND = re.compile(r"^((?:\$|\S+:/>) .*\n)", re.M)
_DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?|\de-\d+)")
_REMINDER = re.compile(r"^note: the session keeps \d+ unsaved edit.*\n", re.M)


def _pattern(text):
    parts = _DECIMAL.split(text)[::2]
    return _DECIMAL.pattern.join(re.sub(r"(\\ )+", " +", re.escape(part)) for part in parts)


def matches(shown, printed):
    """Decimals may differ by 5%, since processors round differently. So columns may shift too."""
    pieces = re.split(r"^\.{3}\n|(?<!\.)\.{3}(?!\.)", shown, flags=re.M)
    found = re.fullmatch(".*?".join(map(_pattern, pieces)), printed, re.S)
    return bool(found) and all(
        math.isclose(float(a), float(b), rel_tol=0.05)
        for a, b in zip(_DECIMAL.findall(" ".join(pieces)), found.groups(), strict=True)
    )


def _output(daemon, line):
    prompt, command = line.strip().split(" ", 1)
    if prompt != "$":
        command = f"graftd {prompt.removesuffix(':/>')} -c {shlex.quote(command)}"
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = subprocess.run(
        ["bash", "-c", command],
        env=daemon.env | {"PATH": path} | _SETTINGS,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=300,
    ).stdout.replace(os.getcwd(), "/data")
    return printed if prompt == "$" else _REMINDER.sub("", printed)  # the shell has its toolbar


def replay(daemon, name):
    """Run a page from top to bottom in the current folder, then close its sessions."""
    if not shutil.which("bash"):
        pytest.skip("the manual's examples need bash")
    page, differences = ROOT / name, []

    def rerun(block):
        before, *steps = _COMMAND.split(block[0])
        assert steps and not before, f"a console block starts with a command: {block[0]}"
        for at in range(0, len(steps), 2):
            line, shown = steps[at : at + 2]
            if not matches(shown, printed := _output(daemon, line)):
                differences.append(f"{line}--- shown\n{shown}--- printed\n{printed}")
                steps[at + 1] = printed
        return "".join(steps)

    text, blocks = _BLOCK.subn(rerun, page.read_text("utf-8"))
    assert blocks, f"{name} has no console block"
    for session in daemon.json("daemon", "status")["sessions"]:
        if session["file"].startswith(os.getcwd() + "/"):
            daemon.run(session["file"], "close", "-f")
    if os.environ.get("GRAFTD_UPDATE_DOCS"):
        page.write_text(text, "utf-8")
    else:
        assert not differences, f"{name} is out of date:\n" + "\n".join(differences)
