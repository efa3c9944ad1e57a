"""A small checkpoint in each format, written by that format's own library where that is quick."""

import functools
import gzip
import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
import torch
from safetensors.torch import save_file

import graftd
from support import corpus, foreign, schemes, small_models
from support.fuzzing import IS_LONG, ROUNDS
from support.samples import network, saved, training_state

_ARRAYS = {"a/w": np.eye(3, order="F"), "s": np.array(["x"]), "o": np.array({"k": np.ones(2)})}

_GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "shape" value { shape { dim { size: -1 } dim { size: 2 } } } } }
node { name: "fc/w" op: "Const" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "value" value { tensor { dtype: DT_FLOAT float_val: 1.5
              tensor_shape { dim { size: 2 } dim { size: 2 } } } } } }
node { name: "fc/y" op: "MatMul" input: "x" input: "fc/w"
       attr { key: "T" value { type: DT_FLOAT } } }
node { name: "z" op: "Relu" input: "fc/y" input: "^x" attr { key: "T" value { type: DT_FLOAT } } }
versions { producer: 27 }
"""
_MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
net (float[N, 2] x) => (float[N, 2] z) <float[2, 2] w = {1, 2, 3, 4}, int64[2] s = {-1, 2}> {
    [fc] y = MatMul(x, w)
    r = Reshape(y, s)
    z = Relu(r)
}
"""


def _mixed():
    dense = torch.eye(4)
    scales = torch.ones(4), torch.zeros(4).long()
    quantized = torch.quantize_per_channel(dense, *scales, 0, torch.qint8)
    odd = [dense[1:, ::2], dense.to_sparse(), dense.to_sparse_csr(), quantized, np.ones((2, 2))]
    return {"odd": odd, "module": network().classifier, "set": {1}, 3: np.float32(1)}


def _pickle(path):
    with open(path, "wb") as file:
        pickle.dump({"a": np.arange(4), "b": [torch.ones(2), (1.5, "x")]}, file, 2)


def _dcp(path):
    import torch.distributed.checkpoint as dcp

    dcp.save(training_state(), checkpoint_id=path)


def _hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a/w", data=np.eye(4, dtype="f4"), compression="gzip").attrs["n"] = "x"
        file["b"], file["s"], file["link"] = np.ones(3), "text", h5py.SoftLink("/b")


def _graphdef(path):
    from google.protobuf import text_format
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    with open(path, "wb") as file:
        binary = text_format.Parse(_GRAPH, GraphDef()).SerializeToString()
        file.write(_GRAPH.encode() if path.endswith("txt") else binary)


def _onnx(path):
    import onnx.parser

    onnx.save(onnx.parser.parse_model(_MODEL), path)


def _converted(**options):
    def write(path):
        with graftd.open(saved(network().state_dict(), "source.pt"), private=True) as source:
            source.export("/", path, **options)

    return write


WRITERS = {
    "zip.pt": lambda path: saved(training_state(), path),
    "mixed.pt": lambda path: saved(_mixed(), path),
    "legacy.pt": lambda path: saved(_mixed(), path, _use_new_zipfile_serialization=False),
    "m.safetensors": lambda path: save_file(network().state_dict(), path, {"format": "pt"}),
    "m.pkl": _pickle,
    "folder": _converted(shard="300B"),
    "m.ckpt": _converted(format="tensorflow"),
    "m.h5": _hdf5,
    "m.pb": _graphdef,
    "m.pbtxt": _graphdef,
    "m.onnx": _onnx,
    "m.gguf": foreign.write_gguf,
    "m.msgpack": foreign.write_flax,
    "script.pt": foreign.write_torchscript,
    "m.npy": lambda path: np.save(path, np.eye(3, dtype=">f4")),
    "records.npy": lambda path: np.save(path, np.ones(3, [("a", "<i4"), ("b", "S2", (2,))])),
    "objects.npy": lambda path: np.save(path, _ARRAYS["o"]),
    "m.npz": lambda path: np.savez(path, **_ARRAYS),
    "packed.npz": lambda path: np.savez_compressed(path, **_ARRAYS),
    "run": _dcp,
}


def _archive(kind):
    def write(path):
        Path("members").mkdir()
        saved(training_state(), "members/policy.pth")
        Path("members/config.yaml").write_text("width: 16\n")
        Path(shutil.make_archive("archive", kind, "members")).rename(path)

    return write


def _gzip(path):
    Path(path).write_bytes(gzip.compress(Path(saved(training_state(), "plain.pt")).read_bytes()))


def write_quantized(path, scheme, modules=("layers.0.q", "layers.1.q")):
    """A folder whose modules all hold one weight. Returns the values that it stands for."""
    parts, config, values = schemes.SAMPLES[scheme]()
    Path(path).mkdir()
    arrays = {f"{at}.{name}": part.copy() for at in modules for name, part in parts.items()}
    safetensors.numpy.save_file(arrays, f"{path}/model.safetensors")
    Path(path, "config.json").write_text(json.dumps({"quantization_config": config}))
    return values


def _public(name):
    return lambda path: corpus.copy(f"models/{name}", "copy").rename(path)


# Checkpoints that are made of others, or whose tensors are made of several keys or files.
COMPOSITES = {
    "agent.zip": _archive("zip"),
    "m.nemo": _archive("tar"),
    "m.pt.gz": _gzip,
    "fp8": lambda path: write_quantized(path, "fp8 blocks"),
    "gptq": lambda path: write_quantized(path, "gptq act-order"),
    "awq": lambda path: write_quantized(path, "awq"),
    "nf4": lambda path: write_quantized(path, "bnb nf4 nested"),
    "nvfp4": lambda path: write_quantized(path, "nvfp4"),
    "packed": lambda path: write_quantized(path, "ct int4"),
    "zero2": _public("deepspeed/zero2"),
    "zero3": _public("deepspeed/zero3"),
    "dtensor": _public("fsdp/per_rank_dtensor"),
    "dcp_safetensors": _public("fsdp/dcp_safetensors"),
    "megatron": _public("megatron/torch_dist"),
    "trainer": _public("trainer/checkpoint-2"),
    "pipeline": _public("others/pipeline"),
}


def _omegaconf(path):
    from omegaconf import OmegaConf

    settings = OmegaConf.create({"lr": 0.1, "net": {"sizes": [1, {"a": 2}]}, "twice": "${lr}"})
    saved({"hyper_parameters": settings, "state_dict": network().state_dict()}, path)


def _split_gguf(path):
    Path(path).mkdir()
    small_models.gguf_model(f"{path}/m.gguf", split_max_tensors=12)


# Further layouts and encodings of those kinds.
VARIETIES = {
    "llama": small_models.model_folder,
    "checkpoint-2": small_models.trainer_folder,
    "adapter": small_models.adapter_folder,
    "pipe": small_models.pipeline,
    "meta_ranks": small_models.meta_ranks,
    "megatron_ranks": small_models.megatron_ranks,
    "dtensor_ranks": small_models.dtensor_ranks,
    "shard_files": small_models.shard_files,
    "zero_stage2": lambda path: small_models.zero(path, 2),
    "zero_stage3": lambda path: small_models.zero(path, 3),
    "llama.gguf": small_models.gguf_model,
    "types.gguf": foreign.write_gguf_types,
    "split_gguf": _split_gguf,
    "orbax_ocdbt": foreign.write_orbax,
    "orbax_zarr2": lambda path: foreign.write_orbax(path, use_ocdbt=False),
    "orbax_zarr3": lambda path: foreign.write_orbax(path, use_ocdbt=False, use_zarr3=True),
    "traced.pt": lambda path: foreign.write_torchscript(path, "trace"),
    "frozen.pt": lambda path: foreign.write_torchscript(path, "freeze"),
    "hydra.ckpt": _omegaconf,
    "m.tar.gz": _archive("gztar"),
    **{
        "q_" + scheme.replace(" ", "_"): functools.partial(write_quantized, scheme=scheme)
        for scheme in schemes.SAMPLES
    },
}
ALL = WRITERS | COMPOSITES | VARIETIES


def rounds(name):
    """How long to fuzz a specimen. A composite is slower to read, and varieties are many."""
    if name in VARIETIES and not IS_LONG:
        return 2
    return ROUNDS if name in WRITERS else ROUNDS // 4


def write(name):
    ALL[name](name)
    return name


def entry(name):
    """What opens all of a specimen."""
    return f"{name}/m-*-of-00002.gguf" if name == "split_gguf" else name
