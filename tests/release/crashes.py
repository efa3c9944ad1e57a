"""What a release's daemon left when it was killed, and how to lay that out again.

VERSION/inputs/                     the checkpoints that every case starts from
VERSION/journals/CASE/session/      the session's folder
VERSION/journals/CASE/files/        the checkpoints that were no longer as in `inputs`
VERSION/journals/CASE/script        what `log --script` printed
VERSION/journals/CASE/expected.json what that release made of all this
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

from release import frames

RECORDED_IN = "/tmp/graftd-release"
MODIFIED = 1_700_000_000 * 10**9


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def copy_inputs(release):
    """Into the current folder. Journals know files by size and time, and git keeps no time."""
    shutil.copytree(release / "inputs", ".", dirs_exist_ok=True)
    for file in files_in(release / "inputs"):
        os.utime(file, ns=(MODIFIED, MODIFIED))


def session_folder(home, file):
    name = hashlib.sha256(os.fsencode(os.path.realpath(file))).hexdigest()[:16]
    return Path(home, "sessions", name)


def expected(case):
    return json.loads((case / "expected.json").read_text())


def script(case):
    return (case / "script").read_text().replace(RECORDED_IN, os.getcwd())


def restore(case, home):
    """Put the checkpoints in the current folder, and the journal in `home`. Returns the journal."""
    facts = expected(case)
    copy_inputs(case.parents[1])
    for file, modified in facts["changed"].items():
        if modified is None:
            os.remove(file)
        else:
            shutil.copyfile(case / "files" / file, file)
            os.utime(file, ns=(modified, modified))
    folder = session_folder(home, facts["file"])
    folder.parent.mkdir(0o700, exist_ok=True)
    shutil.copytree(case / "session", folder, dirs_exist_ok=True)
    folder.chmod(0o700)
    (folder / "lock").touch(0o600)
    journal = folder / "journal"
    journal.write_bytes(frames.relocated(journal.read_bytes(), RECORDED_IN, os.getcwd()))
    return journal
