"""Freeze the graftd that this interpreter imports, into a folder named for its version.

PYTHONPATH=tests RELEASE/.venv/bin/python -m release.freeze
"""

import contextlib
import tempfile
from pathlib import Path

import graftd
from release import surface
from support.daemons import Daemon


def freeze_surface(folder):
    daemon = Daemon()
    try:
        files = {
            "command-line.txt": surface.command_line(daemon),
            "protocol.txt": surface.protocol(daemon),
            "python.txt": surface.python(imported=False),
        }
    finally:
        daemon.stop()
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{text}\n" for text in lines))


def main():
    folder = Path(__file__).resolve().with_name(graftd.__version__)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        freeze_surface(folder)


if __name__ == "__main__":
    main()
