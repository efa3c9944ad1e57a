"""Work is plain data: a pool of fresh processes gives the same figures and bytes as threads."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from graftd_daemon.compute.cast import Cast
from graftd_daemon.compute.executor import Pool, Threads
from graftd_daemon.compute.merges.linear import Linear
from graftd_daemon.compute.merges.merge import Merge
from graftd_daemon.compute.scans import byte_survey, statistics, tensor_diff
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.reshape import Resize, Transpose
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats.api import Options
from graftd_daemon.formats.open import open_checkpoint
from graftd_daemon.formats.write import write_tree
from graftd_protocol.errors import ChecksumError, SourceChangedError


class CountingPool(ProcessPoolExecutor):
    sent = 0

    def submit(self, *arguments):
        self.sent += 1
        return super().submit(*arguments)


@pytest.fixture(scope="module")
def pool():
    with CountingPool(1, multiprocessing.get_context("spawn")) as processes:
        yield processes
    WORKER.stop()


def weights(seed):
    torch.manual_seed(seed)
    return {name: torch.randn(300, 200) for name in "abcd"}


@pytest.fixture
def edited():
    """Lazy edits over a distributed checkpoint and a torch file, and what they should give."""
    ours, theirs = weights(0), weights(1)
    ours["a"][0, 0] = 1e9
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(ours, checkpoint_id="ours", no_dist=True)
    torch.save(theirs, "theirs.pt")
    root, other = (open_checkpoint(os.path.abspath(name)).root for name in ("ours", "theirs.pt"))
    for change in (
        Cast((("a",),), "float16"),
        Transpose((("b",),), ()),
        Merge(((("c",), (other.children["c"].value,)),), Linear((1, 1))),
        Resize((("d",),), 210, "zeros", 1),
    ):
        root = change.apply(root)
    return root, {
        "a": ours["a"].half(),
        "b": ours["b"].t(),
        "c": ((ours["c"].double() + theirs["c"]) / 2).float(),
        "d": torch.nn.functional.pad(ours["d"], (0, 10)),
    }


def scanned(root, executor):
    context, tensors = ReadContext(executor=executor), [t for _, t in tree.tensors(root)]
    pairs = [(tensors[0], tensors[2])]
    return (
        statistics.computed(tensors, "", context),
        statistics.histogram(tensors, [-1, 0, 1], context),
        tensor_diff.distances(pairs, 0, 0, context),
        list(byte_survey.survey({t.storage.data: t.dtype for t in tensors}, context).values()),
    )


def saved(root, folder, executor):
    options = Options(shard_bytes=250_000, context=ReadContext(executor=executor))
    write_tree(root, os.path.abspath(folder) + "/", options)
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_a_scan_gives_the_same_figures(pool, edited):
    (root, expected), before = edited, pool.sent
    found = scanned(root, Pool(pool))
    assert found == scanned(root, Threads()) and pool.sent - before == 13
    assert found[0][2].std == pytest.approx(expected["c"].std(correction=0).item())


def test_a_sharded_save_gives_the_same_bytes_and_warnings(pool, edited):
    (root, expected), before, task = edited, pool.sent, progress.Task()
    with task.running():
        files = saved(root, "pooled", Pool(pool))
    assert files == saved(root, "threaded", Threads()) and pool.sent - before == 4
    assert task.warnings == ["/a has values that overflow float16"] and task.done >= task.total > 0
    loaded = {k: v for f in Path("pooled").glob("*.safetensors") for k, v in load_file(f).items()}
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, check_stride=False)


def test_another_process_refuses_another_version_of_a_source(pool, edited):
    torch.save(weights(2), "newer.pt")
    os.replace("newer.pt", "theirs.pt")
    with pytest.raises(SourceChangedError, match=r"theirs\.pt"):
        saved(edited[0], "out", Pool(pool))
    assert sorted(os.listdir()) == ["ours", "theirs.pt"]


def test_another_process_verifies_checksums(pool):
    torch.save(weights(0), "a.pt")
    with open("a.pt", "r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    with pytest.raises(ChecksumError):
        saved(open_checkpoint(os.path.abspath("a.pt")).root, "out", Pool(pool))
