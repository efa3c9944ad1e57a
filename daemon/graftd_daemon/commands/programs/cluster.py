"""Methods that start, attach and stop a cluster."""

import os
from typing import Annotated

from msgspec import Meta

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Param, Record, Result, service
from graftd_daemon.compute.cluster.attachment import CLUSTER
from graftd_daemon.core.parallel import thread_count
from graftd_protocol.errors import UsageError


class ClusterWorker(Record, kw_only=True):
    """`tasks` counts those that it has done for this daemon."""

    pid: int
    host: str
    tasks: int


class ClusterState(Record, kw_only=True):
    """`lost` says why the cluster cannot be used, if it cannot."""

    address: str
    scheduler_file: str | None
    workers: list[ClusterWorker]
    lost: str | None


class AttachedCluster(Result, kw_only=True):
    cluster: ClusterState | None


def cluster_state() -> ClusterState | None:
    if (link := CLUSTER.link) is None:
        return None
    link.recount()
    workers = [
        ClusterWorker(pid=worker.pid, host=worker.host, tasks=link.tasks[worker.address])
        for worker in (() if link.lost else link.workers)
    ]
    return ClusterState(
        address=link.address, scheduler_file=CLUSTER.file, workers=workers, lost=link.lost
    )


def _require_text(*given: str) -> None:
    for text in given:
        if not text.isprintable() or len(text) > 4096:
            raise UsageError(f"{text[:200]!r} is not an address or the name of a file")


@service("clusterStart", None, ordered=True, since="0.2.0")
def cluster_start(
    call: Call,
    workers: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | None, Param("how many to start here; one a core")
    ] = None,
    listen: Annotated[str, Param("HOST or HOST:PORT, as workers reach this machine")] = "127.0.0.1",
    scheduler_file: Annotated[str | None, Param("where to write its address")] = None,
) -> AttachedCluster:
    """Start a scheduler and workers, and attach to them once they are ready."""
    if scheduler_file and not os.path.isabs(scheduler_file):
        raise UsageError(f"{scheduler_file!r} is not an absolute path on the daemon's disk")
    _require_text(listen, scheduler_file or "")
    CLUSTER.start(thread_count() if workers is None else workers, listen, scheduler_file)
    return AttachedCluster(cluster=cluster_state())


@service("clusterAttach", None, ordered=True, since="0.2.0")
def cluster_attach(
    call: Call, scheduler: Annotated[str, Param("its address, or the absolute path of its file")]
) -> AttachedCluster:
    """Run large scans and saves on a cluster that is already running."""
    _require_text(scheduler)
    CLUSTER.attach(scheduler)
    return AttachedCluster(cluster=cluster_state())


@service("clusterStop", None, ordered=True, since="0.2.0")
def cluster_stop(call: Call) -> AttachedCluster:
    """Let the cluster go, and end it if this daemon started it. Returns it as it was."""
    before = cluster_state()
    CLUSTER.stop()
    return AttachedCluster(cluster=before)
