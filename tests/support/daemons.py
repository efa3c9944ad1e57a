"""Real daemons, each with a home of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

from support.wire import RawClient

GRAFTD = [sys.executable, "-m", "graftd"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return outcome


def is_running(pid):
    """The main thread turns zombie first. Files and locks go only with the last thread."""
    try:
        with open(f"/proc/{pid}/stat") as status:
            is_zombie = status.read().rpartition(") ")[2].startswith("Z")
        return not is_zombie or len(os.listdir(f"/proc/{pid}/task")) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


def open_files(pid):
    """What each descriptor names, but for those that close while they are listed."""
    names = []
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return names


def bytes_read(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(counters.readline().split()[1])


def status_bytes(pid, field):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024


class Daemon:
    """Started by the first call, as it is for users."""

    def __init__(self, **settings):
        self.home = tempfile.mkdtemp(prefix="graftd-test-")
        self.settings = {"GRAFTD_HOME": self.home, "GRAFTD_AUTHOR": "tester", **settings}

    @property
    def env(self):
        return {**os.environ, **self.settings}

    @property
    def socket(self):
        return os.path.join(self.home, "socket")

    def run(self, *words, stdin="", status=0, env=None):
        """One call of the command line. `status=None` takes any exit status."""
        done = subprocess.run(
            [*GRAFTD, *map(str, words)],
            input=stdin,
            capture_output=True,
            text=isinstance(stdin, str),
            env=self.env | (env or {}),
            timeout=300,
        )
        assert "Traceback" not in str(done.stderr), done.stderr
        assert "graftd has a bug" not in str(done.stderr), self.log()
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def out(self, *words, **options):
        return self.run(*words, **options).stdout

    def error(self, *words, **options):
        return self.run(*words, status=2, **options).stderr

    def json(self, *words, **options):
        return json.loads(self.out("--json", *words, **options).splitlines()[-1])

    def start(self):
        return self.json("daemon", "start")["pid"]

    @property
    def pid(self):
        return self.json("daemon", "status")["pid"]

    def connect(self, name=None, **options):
        if not os.path.exists(self.socket):
            self.start()
        return RawClient(self.socket, name, **options)

    def kill(self, pid=None):
        pid = pid or self.pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.socket)

    def log(self):
        with contextlib.suppress(FileNotFoundError), open(f"{self.home}/daemon.log") as log:
            return log.read()
        return ""

    def stop(self):
        self.run("daemon", "stop", "-f")
        log = self.log()
        shutil.rmtree(self.home, ignore_errors=True)
        assert "Traceback" not in log, log
