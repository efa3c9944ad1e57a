"""Opening, listing and small edits."""

import asyncio
import contextlib
import statistics
import subprocess
import sys

from benchmarks.harness import row, timed
from support.daemons import wait_until
from support.wire import RawClient

LIST_KEYS = """
import sys, safetensors
print(*safetensors.safe_open(sys.argv[1], "numpy").keys(), sep="\\n")
"""
LIST_SHAPES = """
import sys, safetensors
file = safetensors.safe_open(sys.argv[1], "numpy")
print(*(f"{key} {file.get_slice(key).get_shape()}" for key in file.keys()), sep="\\n")
"""
LOAD = "import sys, torch; torch.load(sys.argv[1], mmap=len(sys.argv) > 2)"


def _close_all(bench):
    client = bench.daemon.connect()
    for session in client.call("graftd/daemonStatus")["sessions"]:
        client.call("graftd/close", {"session": session["session"], "force": True})
    client.close()


@row
def first_listing(bench):
    dense = bench.file("dense.pt")
    bench.compare(
        "`ls` as a process, daemon up, dense.pt not yet open",
        lambda: bench.graftd(dense, "ls"),
        "safetensors listing keys",
        lambda: bench.script(LIST_KEYS, bench.file("dense.safetensors")),
        0.5,
        before=lambda: _close_all(bench),
        runs=15,
    )
    bench.compare(
        "the same, no daemon yet",
        lambda: bench.graftd(dense, "ls"),
        "`torch.load(mmap=True)`",
        lambda: bench.script(LOAD, dense, "mmap"),
        0.4,
        before=lambda: bench.graftd("daemon", "stop", "-f"),
    )


@row
def many_tensors(bench):
    bench.warm("many.pt", "many.safetensors")
    _, peak = bench.memory(lambda: bench.graftd(bench.file("many.pt"), "ls"))
    bench.limit("the daemon's peak with many.pt open", peak, 400, "MB")
    for name, peer, code, target in (
        ("many.pt", "`torch.load`", LOAD, 0.1),
        ("many.safetensors", "safetensors listing shapes", LIST_SHAPES, 0.8),
    ):
        path = bench.file(name)
        bench.compare(
            f"open {name}",
            lambda path=path: bench.graftd(path, "ls"),
            peer,
            lambda path=path, code=code: bench.script(code, path),
            target,
            before=lambda: _close_all(bench),
        )


def _median_call(call, count=500):
    return statistics.median(timed(call) for _ in range(count))


@contextlib.contextmanager
def _empty_pygls_server(path):
    server = subprocess.Popen([sys.executable, "-m", __name__, path])
    try:

        def connect():
            with contextlib.suppress(OSError):
                return RawClient(path)

        yield wait_until(connect)
    finally:
        server.kill()
        server.wait()


@row
def round_trip(bench):
    client = bench.daemon.connect()
    client.open(bench.file("dense.pt"))
    with _empty_pygls_server(f"{bench.daemon.home}/peer") as peer:
        bench.compare(
            "one small `graftd/ls` on an open connection",
            lambda: _median_call(lambda: client.do("ls", path="/model")),
            "an empty pygls call",
            lambda: _median_call(lambda: peer.call("empty", {})),
            3,
        )


@row
def move_one_tensor(bench):
    def moves(name, directory):
        client = bench.daemon.connect()
        client.open(bench.file(name))
        names = [f"{directory}/weight", f"{directory}/kernel"]

        def move():
            client.do("mv", sources=names[:1], destination=names[1])
            names.reverse()

        return lambda: _median_call(move, 50)

    bench.compare(
        "`mv` of one tensor in many.pt",
        moves("many.pt", "/model/layers/0/mlp/experts/7/up_proj"),
        "the same in dense.pt",
        moves("dense.pt", "/model/layers/0/mlp/up_proj"),
        3,
    )


async def _serve_nothing(path):
    from pygls.io_ import run_async
    from pygls.protocol import JsonRPCProtocol, default_converter
    from pygls.server import JsonRPCServer

    server = JsonRPCServer(JsonRPCProtocol, default_converter)
    server.feature("empty")(lambda params: None)

    async def accept(reader, writer):
        server.protocol.set_writer(writer)
        await run_async(asyncio.Event(), reader, server.protocol)

    await (await asyncio.start_unix_server(accept, path)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve_nothing(sys.argv[1]))
