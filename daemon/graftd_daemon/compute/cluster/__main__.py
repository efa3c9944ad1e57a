"""The cluster's processes: `scheduler FILE ADDRESS`, and `worker FILE THREADS`.

With `--child` first, a process ends when its input does, so it cannot outlive the daemon. The
first line that a child prints is empty once it is ready, or else says why it could not start.
"""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from graftd_daemon.compute.cluster import settings
from graftd_daemon.compute.cluster.extra import require_dask
from graftd_daemon.core import limits
from graftd_daemon.storage import system
from graftd_protocol import locations
from graftd_protocol.errors import ClusterError, Error

# Dask serves logs over HTTP without a login, so that server gets no pages and is closed at once.
_HTTP = "127.0.0.1:0"
_CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.large-graph-warning-threshold": "1GB",
}
_WAIT_FOR_FILE_SECONDS = 60


def _end_with_input(clean_up: Callable[[], None]) -> None:
    def watch() -> NoReturn:
        sys.stdin.buffer.read()
        clean_up()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


async def _schedule(file: str, listen: str) -> None:
    from distributed import Scheduler

    from graftd_daemon.compute.cluster import scheduler_file

    security, address = scheduler_file.new_keys(file), None
    try:
        scheduler = await Scheduler(
            host=listen if ":" in listen.rpartition("]")[2] else f"{listen}:0",
            protocol="tls",
            security=security,
            dashboard=False,
            dashboard_address=_HTTP,
            worker_ttl=settings.patience(),
        )
        scheduler.http_server.stop()
        scheduler_file.publish(file, address := scheduler.address)
        _end_with_input(lambda: scheduler_file.withdraw(file, address))
        print(flush=True)
        await scheduler.finished()
    except (RuntimeError, OSError, ValueError) as error:
        raise ClusterError(f"cannot listen on {listen}: {error.__cause__ or error}") from None
    finally:
        scheduler_file.withdraw(file, address)


async def _work(file: str, threads: int, is_child: bool) -> None:
    """Serve until the scheduler is gone. A worker that was dropped for silence joins again."""
    from distributed import Worker
    from distributed.comm.addressing import get_address_host
    from distributed.utils import get_ip

    from graftd_daemon.compute.cluster import scheduler_file

    deadline = time.monotonic() + _WAIT_FOR_FILE_SECONDS  # a job may start before its scheduler
    if not os.path.exists(file):
        print(f"graftd: waiting for {file}", file=sys.stderr)
    while not os.path.exists(file) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    address = scheduler_file.address_in(file)
    security, has_served = scheduler_file.security_for(address, file), False
    while not has_served or os.path.exists(file):
        try:
            worker = await Worker(
                address,
                host=get_ip(get_address_host(address)),  # the interface that faces the scheduler
                name=f"{locations.host()}/{os.getpid()}",
                nthreads=threads,
                security=security,
                memory_limit=0,
                dashboard_address=_HTTP,
                death_timeout=settings.patience(),
            )
        except (RuntimeError, OSError) as error:
            if has_served:
                return
            reason = error.__cause__ or error
            raise ClusterError(f"cannot join the scheduler at {address}: {reason}") from None
        worker.http_server.stop()
        if not has_served:
            print("" if is_child else f"working for {address}", flush=True)
        has_served = True
        await worker.finished()


def main(words: list[str]) -> int:
    is_child = words[0] == "--child"
    role, file, option = words[is_child:]
    sys.setrecursionlimit(limits.RECURSION_LIMIT)
    threading.stack_size(limits.STACK_BYTES)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    system.reuse_free_memory()
    try:
        require_dask()
        import dask.config

        dask.config.set(_CONFIG)
        # The daemon reports what goes wrong. Dask would also log a traceback for each lost peer.
        logging.disable(logging.CRITICAL)
        if role == "scheduler":
            asyncio.run(_schedule(file, option))
        else:
            if is_child:
                _end_with_input(lambda: None)
            asyncio.run(_work(file, int(option), is_child))
    except Error as error:
        print(error if is_child else f"error: {error}", file=sys.stdout if is_child else sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    status = 130
    with contextlib.suppress(KeyboardInterrupt):
        status = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # without waiting for a task that nobody wants
