"""TensorFlow checkpoints, HDF5 and frozen graphs."""

import os

from benchmarks.harness import row

INSPECT = """
import runpy
runpy.run_module("tensorflow.python.tools.inspect_checkpoint", run_name="__main__")
"""
VISIT = "import sys, h5py; h5py.File(sys.argv[1]).visit(print)"
WRITE_GRAPH = """
import sys
from tensorboard.compat.proto.graph_pb2 import GraphDef
graph, last = GraphDef(), "x"
def add(name, op, *inputs):
    node = graph.node.add(name=name, op=op, input=inputs)
    node.attr["T" if inputs else "dtype"].type = 1
    return node
add("x", "Placeholder").attr["shape"].shape.dim.add(size=8)
for block in range(int(sys.argv[2]) // 5):
    value = add(f"b{block}/w", "Const").attr["value"].tensor
    value.dtype, value.tensor_content = 1, bytes(32)
    value.tensor_shape.dim.add(size=8)
    add(f"b{block}/read", "Identity", f"b{block}/w")
    add(f"b{block}/mul", "Mul", last, f"b{block}/read")
    add(f"b{block}/relu", "Relu", f"b{block}/mul")
    last = add(f"b{block}/out", "Identity", f"b{block}/relu").name
open(sys.argv[1], "wb").write(graph.SerializeToString())
"""
REWRITE_GRAPH = """
import sys, tensorflow as tf
graph, edited = tf.compat.v1.GraphDef(), tf.compat.v1.GraphDef()
graph.ParseFromString(open(sys.argv[1], "rb").read())
for node in graph.node:
    if node.name != "b5000/relu":
        node.input[:] = ["b5000/mul" if name == "b5000/relu" else name for name in node.input]
        edited.node.append(node)
open(sys.argv[2], "wb").write(edited.SerializeToString())
"""


def _memory(bench, title, file, copy):
    bench.restart(worker=True)
    added, _ = bench.memory(lambda: bench.graftd("--private", file, "-c", f"stats; save '{copy}'"))
    bench.limit(f"memory added by opening, scanning and saving {title}", added, 150, "MB")


def _remove_prefixes(bench, *stems):
    bench.remove(*(name for name in os.listdir(bench.folder) if name.startswith(stems)))


@row
def checkpoint(bench):
    prefix = bench.file("dense.ckpt")
    bench.graftd(bench.file("dense.pt"), "export", "/", prefix, "--format", "tensorflow", "-f")
    words = f"--file_name={prefix}", "--all_tensor_names"
    bench.compare(
        "list a TensorFlow checkpoint, daemon up",
        lambda: bench.graftd("compat", "tf", *words),
        "`inspect_checkpoint`",
        lambda: bench.script(INSPECT, *words),
        0.05,
    )
    _memory(bench, "a TensorFlow checkpoint", prefix, bench.file("out.ckpt"))
    _remove_prefixes(bench, "dense.ckpt", "out.ckpt", "checkpoint")


@row
def hdf5(bench):
    file = bench.file("dense.h5")
    bench.graftd(bench.file("dense.pt"), "export", "/", file, "-f")
    bench.compare(
        "`compat h5 --all-tensor-names`, daemon up",
        lambda: bench.graftd("compat", "h5", "--file-name", file, "--all-tensor-names"),
        "an h5py script",
        lambda: bench.script(VISIT, file),
        1,
        runs=9,
    )
    _memory(bench, "an HDF5 file", file, bench.file("out.h5"))
    bench.remove("dense.h5", "out.h5")


@row
def graph(bench):
    file, out = bench.file("graph.pb"), bench.file("out.pb")
    bench.script(WRITE_GRAPH, file, 50_000)

    def reopen():
        bench.graftd(file, "close", "-f")
        bench.graftd(file, "ls", "x")

    for title, words, before in (
        ("open a graph of 50,000 nodes", ("--private", file, "ls", "x"), None),
        ("`bypass` one of its nodes", (file, "bypass", "b5000/relu"), reopen),
    ):
        bench.compare(
            title,
            lambda words=words: bench.graftd(*words),
            "a TensorFlow script",
            lambda: bench.script(REWRITE_GRAPH, file, out),
            0.2,
            before=before,
        )
    bench.remove("graph.pb", "out.pb")
