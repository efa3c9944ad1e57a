"""Memory in DCP, GGUF, NumPy, Flax and TorchScript, and what is fetched from a server."""

import os
import shutil
from pathlib import Path

from benchmarks.harness import row
from support.servers import WebServer

# One tensor as large as dense.pt, cut into columns as tensor parallelism does.
SHARDED = """
import os, pickle, sys, torch
from torch.distributed.checkpoint import filesystem, metadata as m
folder, rows = sys.argv[1], int(sys.argv[2]) // (2 * 8192)
os.makedirs(folder)
part, chunks, places = torch.full((rows, 1024), 0.5, dtype=torch.bfloat16), [], {}
for rank in range(8):
    corner, name = torch.Size([0, 1024 * rank]), f"__{rank}_0.distcp"
    torch.save(part, path := os.path.join(folder, name))
    chunks.append(m.ChunkStorageMetadata(corner, part.shape))
    places[m.MetadataIndex("w", corner)] = filesystem._StorageInfo(name, 0, os.path.getsize(path))
whole = m.TensorStorageMetadata(m.TensorProperties(part.dtype), torch.Size([rows, 8192]), chunks)
with open(os.path.join(folder, ".metadata"), "wb") as index:
    pickle.dump(m.Metadata({"w": whole}, {"w": ("w",)}, places), index)
"""
# One Q4_0 tensor that decodes to that size, and a vocabulary as large as any model's.
QUANTIZED = """
import sys, gguf, numpy as np
kind, writer = gguf.GGMLQuantizationType.Q4_0, gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_token_list([f"token{number}" for number in range(260_000)])
line = gguf.quantize(np.linspace(-1, 1, 4096, dtype=np.float32), kind)
writer.add_tensor("w", np.tile(line, (int(sys.argv[2]) // (4 * 4096), 1)), raw_dtype=kind)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""
NUMPY = """
import sys, numpy as np
array = np.ones((int(sys.argv[2]) // (4 * 4096), 4096), np.float32)
np.save(sys.argv[1], array) if sys.argv[1].endswith("y") else np.savez(sys.argv[1], w=array)
"""
FLAX = """
import sys, flax.serialization, numpy as np
state = {"w": np.ones(int(sys.argv[2]) // 4, np.float32)}
open(sys.argv[1], "wb").write(flax.serialization.msgpack_serialize(state, in_place=True))
"""
SCRIPTED = """
import sys, torch, warnings
warnings.simplefilter("ignore")
torch.jit.script(torch.nn.Linear(4096, int(sys.argv[2]) // (4 * 4096))).save(sys.argv[1])
"""
SOURCES = [
    ("DCP", "one", SHARDED),
    ("GGUF", "one.gguf", QUANTIZED),
    (".npy", "one.npy", NUMPY),
    (".npz", "one.npz", NUMPY),
    ("Flax", "one.msgpack", FLAX),
    ("TorchScript", "one.pt", SCRIPTED),
]


def _most_added(bench, source, scripts):
    """Of a scan and of each script, every one in a new daemon."""
    figures = []
    for script in ["stats", *scripts]:
        bench.restart(worker=True)
        added, _ = bench.memory(lambda s=script: bench.graftd("--private", source, "-c", s))
        figures.append(added)
    return max(figures)


@row
def one_large_tensor(bench):
    scratch, nbytes = Path(bench.file("formats")), os.path.getsize(bench.file("dense.pt"))
    for title, name, writer in SOURCES:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        bench.script(writer, scratch / name, nbytes)
        scripts = [f"export / '{scratch}/out.safetensors'", f"save '{scratch}/copy-{name}'"]
        added = _most_added(bench, scratch / name, scripts)
        bench.limit(f"memory added by scanning, converting or saving {title}", added, 150, "MB")
    shutil.rmtree(scratch)


@row
def remote(bench):
    with WebServer(bench.folder) as server:
        for name in ("dense.safetensors", "dense.pt"):
            server.sent = 0
            bench.graftd(f"{server.url}/{name}", "ls", "-l", "model/layers")
            share = 100 * server.sent / os.path.getsize(bench.file(name))
            bench.limit(f"share of {name} fetched to list it over HTTP", share, 1, "%")
        script = f"save -f '{bench.file('out.safetensors')}'"
        added = _most_added(bench, f"{server.url}/dense.pt", [script])
        bench.limit("memory added by scanning or converting dense.pt over HTTP", added, 150, "MB")
    bench.remove("out.safetensors")
