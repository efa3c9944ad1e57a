"""The one cluster that a daemon may be attached to, and the processes that it started for it."""

import contextlib
import ipaddress
import select
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from graftd_daemon.compute.cluster import settings
from graftd_daemon.compute.cluster.extra import require_dask
from graftd_daemon.compute.executor import Threads
from graftd_daemon.core import progress
from graftd_protocol import locations
from graftd_protocol.errors import ClusterError, ConflictError, Error, UsageError

if TYPE_CHECKING:
    from graftd_daemon.compute.cluster.link import Link

_COMMAND = [sys.executable, "-P", "-m", "graftd_daemon.compute.cluster", "--child"]
_START_SECONDS = 120

Process = subprocess.Popen[bytes]


def _spawn(*words: str) -> Process:
    return subprocess.Popen([*_COMMAND, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _await_ready(process: Process) -> None:
    assert process.stdout
    deadline, poll = time.monotonic() + _START_SECONDS, select.poll()
    poll.register(process.stdout, select.POLLIN)
    while not poll.poll(100):
        progress.current().advance()
        if time.monotonic() > deadline:
            raise ClusterError(f"the cluster did not start in {_START_SECONDS} seconds")
    if (line := process.stdout.readline().decode()) != "\n":
        raise ClusterError(line.strip() or f"the cluster did not start; see {locations.log_path()}")


def _end(processes: list[Process]) -> None:
    for process in processes:
        assert process.stdin and process.stdout
        process.stdin.close()
        process.stdout.close()
    deadline = time.monotonic() + 2
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()
        process.wait()


def _require_one_interface(listen: str) -> None:
    """Refuse a wildcard, for which Dask would contact a public address to learn its own."""
    host = (listen.rpartition(":")[0] if ":" in listen.rpartition("]")[2] else listen).strip("[]")
    try:
        found = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        found = []
    if not found or any(address.is_unspecified for address in found):
        raise UsageError(
            f"--listen takes HOST or HOST:PORT, where HOST is the name or address by which workers "
            f"reach this machine, and {listen!r} is not one"
        )


class Attachment:
    def __init__(self) -> None:
        self.link: Link | None = None
        self.file: str | None = None
        self._processes: list[Process] = []
        self._lock = threading.RLock()

    def executor(self) -> Threads:
        if (link := self.link) is None:
            return Threads()
        from graftd_daemon.compute.cluster.executor import Cluster

        return Cluster(link, partial(self._drop, link))

    def _prepare(self) -> None:
        require_dask()
        settings.min_bytes()  # a wrong setting is refused now, and not by every later scan
        if self.link and not self.link.lost:
            raise ConflictError(
                f"the cluster at {self.link.address} is attached; "
                "`graftd daemon cluster stop` lets it go"
            )
        self.stop()

    def start(self, workers: int, listen: str, file: str | None) -> None:
        with self._lock:
            self._prepare()
            _require_one_interface(listen)
            from graftd_daemon.compute.cluster import scheduler_file

            file = file or scheduler_file.default_path()
            try:
                self._processes.append(_spawn("scheduler", file, listen))
                _await_ready(self._processes[0])
                self._processes += [_spawn("worker", file, "1") for _ in range(workers)]
                for process in self._processes[1:]:
                    _await_ready(process)
                self._connect(scheduler_file.address_in(file), file)
            except BaseException:
                self.stop()
                raise

    def attach(self, target: str) -> None:
        """Use a cluster that is running, by its address or the absolute path of its file."""
        with self._lock:
            self._prepare()
            from graftd_daemon.compute.cluster import scheduler_file

            file = target if target.startswith("/") else None
            address = scheduler_file.address_in(target) if file else target
            address = address if "://" in address else f"tls://{address}"
            with contextlib.suppress(Error):
                if not file and scheduler_file.address_in(scheduler_file.default_path()) == address:
                    file = scheduler_file.default_path()
            self._connect(address, file)
            if not address.startswith("tls://"):
                progress.warn(
                    f"{address} has no TLS: whoever can reach it can run code as you, here too"
                )

    def _connect(self, address: str, file: str | None) -> None:
        from graftd_daemon.compute.cluster import link, scheduler_file

        self.link, self.file = link.Link(address, scheduler_file.security_for(address, file)), file

    def _drop(self, link: "Link") -> None:
        with self._lock:
            if self.link is link:
                self.stop()

    def stop(self) -> None:
        """Let the cluster go, and end it if this daemon started it."""
        with self._lock:
            link, processes = self.link, self._processes
            self.link, self.file, self._processes = None, None, []
            if link:
                link.close()
            _end(processes)


CLUSTER = Attachment()
