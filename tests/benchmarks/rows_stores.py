"""Saves to a MinIO on loopback."""

import os
import shutil
import tempfile
from unittest import mock

from benchmarks.harness import row
from support.buckets import Minio


@row
def object_store(bench):
    job = "bytes through graftd, each way, for each file of a rename on S3"
    if not shutil.which("minio"):
        return bench.skip(job, "minio is not installed")
    with (
        tempfile.TemporaryDirectory(dir=bench.folder) as home,
        Minio(home) as store,
        mock.patch.dict(os.environ, store.settings),
    ):
        source, url = bench.file("dense.safetensors"), f"{store.url}/dense/"
        bench.restart()
        bench.graftd(source, "ls")
        added, _ = bench.memory(
            lambda: bench.graftd(source, "export", "/", url, "--shard", "600MB")
        )
        bench.limit("memory added by saving dense.safetensors to S3 in shards", added, 150, "MB")
        shards = [key for key in store.keys("dense/") if key.endswith(".safetensors")]
        store.front.sent = store.front.received = 0
        bench.graftd(url, "-c", "mv model/layers model/blocks; save")
        moved = max(store.front.sent, store.front.received)
        bench.limit(job, moved / len(shards) / 1e6, 6, "MB")
        added, _ = bench.memory(lambda: bench.graftd(url, "export", "/", f"{store.url}/dense.pt"))
        bench.limit("memory added by converting it from S3 to S3", added, 150, "MB")
    bench.restart()
