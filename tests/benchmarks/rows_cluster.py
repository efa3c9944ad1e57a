"""Scans and saves on a cluster of local workers."""

import os
import shutil
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.harness import row, timed
from graftd_daemon.compute.cluster.attachment import Attachment
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from support.daemons import status_bytes
from support.servers import WebServer, loopback_only

CONNECTION_RATE = 2e6  # bytes a second


def _on(bench, workers, source, *words):
    """Time a command on a new daemon with that many workers, or on its threads."""
    shutil.rmtree(bench.file("out"), ignore_errors=True)
    os.sync()
    bench.restart()
    if workers:
        bench.graftd("daemon", "cluster", "start", "--workers", workers)
    bench.graftd(source, "stats", "warm_up" if "://" in source else "**/0/input_layernorm")
    return timed(lambda: bench.graftd(source, *words))


def _commands(bench, shard):
    save = ["export", "/", bench.file("out") + "/", "--shard", shard]
    return {"`stats`": ["stats"], "A sharded save": save}


@row
@mock.patch.dict(os.environ, GRAFTD_CLUSTER_MIN_BYTES="0")
def two_workers(bench):
    source = bench.file("dense.safetensors")
    bench.warm("dense.safetensors")
    for title, words in _commands(bench, "300MB").items():
        ours, threads = (partial(_on, bench, workers, source, *words) for workers in (2, 0))
        bench.compare(f"{title} on 2 local workers", ours, "threads", threads, 1.5)
    _on(bench, 2, source, "ls")
    pids = [w["pid"] for w in bench.daemon.json("daemon", "status")["cluster"]["workers"]]
    idle = [status_bytes(pid, "VmRSS") for pid in pids]
    for words in _commands(bench, "300MB").values():
        bench.graftd(source, *words)
    added = max(status_bytes(pid, "VmHWM") - rest for pid, rest in zip(pids, idle, strict=True))
    bench.limit("memory that they add to a worker", added / 1e6, 150, "MB")
    shutil.rmtree(bench.file("out"))


def _slowly(request):
    if span := request.headers.get("Range", "").removeprefix("bytes="):
        first, last = map(int, span.split("-"))
        time.sleep((last - first) / CONNECTION_RATE)


@row
def limited_connections(bench):
    values = np.random.default_rng(0).standard_normal(8 << 20, np.float32)
    tensors = {f"w{number}": values for number in range(16)} | {"warm_up": values[:8]}
    save_file(tensors, file := bench.file("slow.safetensors"))
    with WebServer(bench.folder) as server:
        server.intercept, url = _slowly, f"{server.url}/slow.safetensors"
        settings = loopback_only(server, bench.daemon.home) | {"GRAFTD_CLUSTER_MIN_BYTES": "0"}
        with mock.patch.dict(os.environ, settings):
            for title, words in _commands(bench, "68MB").items():
                four, one = (partial(_on, bench, workers, url, *words) for workers in (4, 1))
                job = f"{title} of 537 MB at 2 MB/s a connection, on 4 workers"
                bench.compare(job, four, "1 worker", one, 0.3, runs=1)
    os.unlink(file)
    shutil.rmtree(bench.file("out"))


@row
def terabyte(bench):
    """The tasks of a terabyte, with no reading in them."""
    cluster, task = Attachment(), progress.Task()
    cluster.start(2, "127.0.0.1", str(Path(bench.daemon.home, "scheduler.json")))
    try:
        [scheduler] = [p for p in psutil.Process().children() if "scheduler" in p.cmdline()]
        before = sum(scheduler.cpu_times()[:2])
        with task.running():
            task.begin("", 10**12)
            seconds = timed(lambda: ReadContext(executor=cluster.executor()).run([bool] * 30_000))
        spent = sum(scheduler.cpu_times()[:2]) - before
        count = sum(cluster.link.tasks.values())
    finally:
        cluster.stop()
    bench.figure(f"The {count:,} tasks of a terabyte, left empty", f"{seconds:.0f} s")
    bench.figure("Of that, the scheduler's processor time", f"{spent:.0f} s")
