"""Installed copies run outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from support.samples import network, saved

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy(new_daemon, tmp_path, source):
    daemon = new_daemon()
    env = {name: value for name, value in daemon.env.items() if name != "PYTHONPATH"}
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", "installed", package], check=True)
    # A bare environment, given the dependencies but not the links to the checkout among them.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "installed"), *site.getsitepackages()])
    saved(network().state_dict(), "a.pt")
    script = "rm features; export / b.pt --dtype half; save b.pt -f; ls"
    command = ["bare/bin/python", "installed/bin/graftd", "a.pt", "-c", script]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("classifier/\n"), done.stderr
