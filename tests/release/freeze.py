"""Freeze the graftd that this interpreter imports, into a folder named for its version.

PYTHONPATH=tests RELEASE/.venv/bin/python -m release.freeze
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import graftd
from release import inputs, pin, surface
from release.cases import CASES
from release.recording import record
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


@contextlib.contextmanager
def _whole_or_absent(folder):
    folder.mkdir(parents=True)
    try:
        yield
    except BaseException:
        shutil.rmtree(folder)
        raise


def main():
    release = Path(__file__).resolve().with_name(graftd.__version__)
    if not release.exists():
        with _whole_or_absent(release), tempfile.TemporaryDirectory() as at, contextlib.chdir(at):
            freeze_surface(release)
            pin.write(release / "classes.txt")
    if not (folder := release / "inputs").exists():
        with _whole_or_absent(folder), contextlib.chdir(folder):
            inputs.write()
    daemon = Daemon()
    os.environ.update(daemon.settings)
    try:
        for name, (file, *steps) in CASES.items():
            if not (case := release / "journals" / name).exists():
                with _whole_or_absent(case):
                    record(daemon, case, file, steps)
    finally:
        daemon.stop()


if __name__ == "__main__":
    main()
