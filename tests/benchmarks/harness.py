"""Time graftd and a peer in turn, and watch the daemon's memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from support.daemons import Daemon, status_bytes

GRAFTD = str(Path(sys.executable).with_name("graftd"))
ROWS = []


def row(function):
    """Register a measurement. It is given the `Bench`, and reports through it."""
    ROWS.append(function)
    return function


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.2 else f"{seconds * 1000:.3g} ms"


class Bench:
    def __init__(self, folder, runs):
        self.folder = folder
        self.runs = runs
        self.daemon = Daemon()
        self.missed = []
        os.environ.update(self.daemon.settings)

    def file(self, name):
        return str(self.folder / name)

    def graftd(self, *words, status=0):
        done = subprocess.run([GRAFTD, *map(str, words)], capture_output=True, text=True)
        assert done.returncode == status, done.stderr

    def script(self, code, *arguments):
        """A peer, as a process of its own."""
        command = [sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stderr

    def warm(self, *names):
        for name in names:
            with open(self.file(name), "rb", buffering=0) as file:
                while file.read(8 << 20):
                    pass

    def restart(self, worker=False):
        """A new idle daemon, with its torch worker running if asked."""
        self.graftd("daemon", "stop", "-f")
        self.graftd("daemon", "start")
        if worker:
            tiny = Path(self.daemon.home) / "tiny.safetensors"
            header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
            tiny.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
            self.graftd(tiny, "export", "/", tiny.with_suffix(".pt"), "--dtype", "float16", "-f")

    def copy(self, source, target):
        subprocess.run(["cp", self.file(source), self.file(target)], check=True)
        subprocess.run(["sync", self.file(target)], check=True)

    def remove(self, *names):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.file(name))
        os.sync()

    def _print(self, job, ours, peer, figure, target, is_met):
        self.missed += [] if is_met else [job]
        print(
            f"| {job} | {ours} | {peer} | {figure} | {target} | {'met' if is_met else 'MISSED'} |",
            flush=True,
        )

    def compare(self, job, ours, peer_name, peer, target, before=None, runs=None):
        """Medians. An action that returns a float has timed itself."""
        seconds = [[], []]
        for _ in range(runs or self.runs):
            for samples, action in zip(seconds, (ours, peer), strict=True):
                if before:
                    before()
                start = time.perf_counter()
                own = action()
                samples.append(own if isinstance(own, float) else time.perf_counter() - start)
        mine, theirs = map(statistics.median, seconds)
        ratio = mine / theirs
        figures = job, _duration(mine), f"{peer_name}: {_duration(theirs)}", f"{ratio:.2g}x"
        if target is None:  # a floor, for comparison
            print(f"| {' | '.join(figures)} | | |", flush=True)
        else:
            self._print(*figures, f"{target}x", ratio <= target)

    def limit(self, job, value, most, unit):
        self._print(
            job,
            f"{value:,.0f} {unit}" if value >= 10 else f"{value:.2g} {unit}",
            "",
            "",
            f"{most} {unit}",
            value <= most,
        )

    def figure(self, job, text):
        """A measurement that has no target."""
        print(f"| {job} | {text} | | | | |", flush=True)

    def skip(self, job, reason):
        print(f"| {job} | not run: {reason} | | | | |", flush=True)

    def memory(self, action):
        """In MB: what the action added to the daemon and its worker, and the daemon's own peak."""
        state = self.daemon.json("daemon", "status")
        pids = [pid for pid in (state["pid"], state["worker"]) if pid]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the peak so far
        idle = sum(status_bytes(pid, "VmRSS") / 1e6 for pid in pids)
        action()
        peaks = [status_bytes(pid, "VmHWM") / 1e6 for pid in pids]
        return sum(peaks) - idle, peaks[0]
