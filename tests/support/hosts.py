"""Daemons that share one home, each as if on a machine of its own."""

import contextlib
import os
import signal
from pathlib import Path

from support.daemons import Daemon, is_running, wait_until

SHIMS = Path(__file__).parents[1] / "sessions" / "shims"


class Host(Daemon):
    """`shims` are the settings of sessions/shims/sitecustomize.py, in lower case."""

    def __init__(self, home, name, **shims):
        self.home = str(home)
        path = os.pathsep.join(filter(None, [str(SHIMS), os.environ.get("PYTHONPATH")]))
        self.settings = {"GRAFTD_HOME": self.home, "GRAFTD_AUTHOR": "tester", "PYTHONPATH": path}
        self.settings |= {f"SHIM_{key.upper()}": str(value) for key, value in shims.items()}
        self.settings["SHIM_HOST"] = name

    @property
    def socket(self):
        return self.json("daemon", "start")["socket"]

    @property
    def waiting(self):
        edits = self.json("daemon", "start")["waiting"]
        return [(Path(e["file"]).name, e["unsaved"], e["host"], e["editing"]) for e in edits]

    def end(self, how=signal.SIGKILL):
        if pid := self.pid:
            os.kill(pid, how)
            wait_until(lambda: not is_running(pid))


@contextlib.contextmanager
def cluster(home):
    made = []

    def make(name, **shims):
        made.append(Host(home, name, **shims))
        return made[-1]

    yield make
    for host in made:
        host.end()
    for log in Path(home).rglob("daemon.log"):
        assert "Traceback" not in log.read_text()
