"""Record a case with the graftd that this interpreter imports."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from release import crashes, observations
from support.daemons import wait_until


class Recording:
    """One case under way, in the current folder."""

    def __init__(self, daemon, release, file):
        self.daemon, self.release = daemon, release
        self.client = daemon.connect("tester", packed=True)
        self.file = os.path.relpath(self.client.open(os.path.abspath(file))["file"])
        self.kept = Path(daemon.home, "kept")
        self.tree = self.script = None

    def keep(self):
        """Hold on to the session's files. As links, they get a save's note and outlive the save."""
        wait_until(lambda: not self.client.do("status")["dependencies"])
        self.script = self.daemon.out(self.file, "log", "--script")
        self.tree = observations.tree(self.client)
        folder = crashes.session_folder(self.daemon.home, self.file)
        shutil.copytree(folder, self.kept, copy_function=os.link)
        (self.kept / "lock").unlink()

    def put_inputs_back(self):
        for file in crashes.files_in(Path()):
            file.unlink()
        crashes.copy_inputs(self.release)


@contextlib.contextmanager
def _folder(path):
    os.mkdir(path)
    try:
        with contextlib.chdir(path):
            yield
    finally:
        shutil.rmtree(path)


def _changed_files(case):
    """Keep each file that is not as in `inputs`. Returns its time, or None if it is gone."""
    changed = {str(f): None for f in crashes.files_in(case.parents[1] / "inputs") if not f.exists()}
    for file in crashes.files_in(Path()):
        if file.stat().st_mtime_ns != crashes.MODIFIED:
            changed[str(file)] = file.stat().st_mtime_ns
            (case / "files" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, case / "files" / file)
    return changed


def _edit(daemon, case, file, steps):
    """Take the steps and keep what a kill would leave. Returns the tree that was acknowledged."""
    release = case.parents[1]
    crashes.copy_inputs(release)
    recording = Recording(daemon, release, file)
    try:
        for step in steps:
            if callable(step):
                step(recording)
            else:
                daemon.run(file, "-c", step)
        if not recording.kept.exists():
            recording.keep()
        shutil.copytree(recording.kept, case / "session")
    finally:
        shutil.rmtree(recording.kept, ignore_errors=True)
        recording.client.do("close", force=True)
        recording.client.close()
    (case / "script").write_text(recording.script)
    facts = {"file": recording.file, "changed": _changed_files(case)}
    (case / "expected.json").write_text(json.dumps(facts))
    return recording.tree


def record(daemon, case, file, steps):
    with _folder(crashes.RECORDED_IN):
        acknowledged = _edit(daemon, case, file, steps)
    facts = crashes.expected(case)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        crashes.restore(case, daemon.home)
        facts["recovered"] = observations.recovered(daemon, facts["file"])
    tree = facts["recovered"]["tree"]
    if tree != acknowledged:
        print(case.name, "came back changed:", observations.difference(acknowledged, tree))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        crashes.copy_inputs(case.parents[1])
        facts["replayed"] = observations.replayed(daemon, facts["file"], crashes.script(case), tree)
    (case / "expected.json").write_text(json.dumps(facts, indent=1) + "\n")
