"""The tiny checkpoints that a release's journals start from, written by their own libraries."""

import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import google_crc32c
import h5py
import msgpack
import numpy as np
import torch
from google.protobuf.internal.decoder import _DecodeVarint
from google.protobuf.internal.encoder import _VarintBytes
from safetensors.torch import save_file
from torch import nn

from support import ranks, specimens
from support.samples import network
from support.tensorflow_process import TensorFlow

SPECIMENS = (
    *("mixed.pt", "m.safetensors", "m.pb", "m.pbtxt", "m.onnx", "m.gguf"),
    *("m.msgpack", "script.pt", "m.npy", "records.npy", "packed.npz"),
)


def _ramp(*shape, start=0):
    """Eighths, whose sums and products are exact on every processor."""
    return (torch.arange(np.prod(shape)).view(shape) % 23 + start) / 8


def _training():
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    model = nn.ModuleDict({"layers": layers, "head": nn.Linear(2, 4)})
    optimizer = torch.optim.Adam(model.parameters())
    model["head"](layers(torch.ones(2))).sum().backward()
    optimizer.step()
    state = {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, "training.pt")
    torch.save(network().classifier, "module.pt")


def _plain():
    for start, name in enumerate(("plain.pt", "other.pt")):
        shapes = {"a": (4, 6), "b": (4, 6), "fc.weight": (4, 2), "fc.bias": (4,)}
        torch.save({key: _ramp(*shape, start=start) for key, shape in shapes.items()}, name)
    base = _ramp(4, 4)
    views = {"base": base, "view": base[1:, ::2], "sparse": base.to_sparse()}
    torch.save(views, "legacy.pt", _use_new_zipfile_serialization=False)
    loop = [1]
    loop.append(loop)
    values = {
        "loop": loop,
        "numbers": (2**80, 1j, float("inf"), None, True, b"\xff", "\udc80\n", np.float16(2)),
        "kind": torch.float16,
        "array": np.arange(4, dtype=">i4"),
        "buffer": bytearray(b"ab"),
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }
    torch.save(values, "values.pt")
    with open("m.pkl", "wb") as file:
        pickle.dump({"a": np.arange(4), "b": [np.ones(2), (1.5, "x")]}, file, 2)
    long = b"T" + (1100).to_bytes(4, "little") + b"\xe9" * 1100
    Path("python2.pkl").write_bytes(b"\x80\x02}(U\x04nameU\x03oldU\x04long" + long + b"u.")
    Path("extension.msgpack").write_bytes(
        Path("m.msgpack")
        .read_bytes()
        .replace(b"\xa4none\xc0", b"\xa4none" + msgpack.packb(msgpack.ExtType(9, b"x")))
    )


def _hugging_face():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=3))
    for start, parameter in enumerate(model.parameters()):
        parameter.data = _ramp(*parameter.shape, start=start)
    model.save_pretrained("llama", max_shard_size=1000)
    os.mkdir("adapter")
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{stem}.lora_A.weight": _ramp(2, 4), f"{stem}.lora_B.weight": _ramp(4, 2)}
    weights["base_model.model.lm_head.weight"] = _ramp(8, 4).half()
    save_file(weights, "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    config["modules_to_save"] = ["lm_head"]
    Path("adapter/adapter_config.json").write_text(json.dumps(config))


def _hdf5():
    with h5py.File("m.h5", "w", libver="latest") as file:
        file.create_dataset("a/w", data=np.eye(4, dtype="f4"), compression="gzip").attrs["n"] = "x"
        file["b"], file["s"], file["link"] = np.ones(3, ">f8"), "text", h5py.SoftLink("/b")
        file["kind"] = np.dtype([("x", "i4"), ("y", "f4")])
        file["a"].attrs["record"] = np.ones(2, file["kind"].dtype)
        file["a"].attrs["empty"] = h5py.Empty("f4")
        file["a"].attrs["sizes"] = [1, 2]


def _tensorflow(tf):
    import keras
    import tf_keras

    for library, file in ((keras, "m.keras"), (tf_keras, "keras2.h5")):
        layers = [library.layers.Dense(2, name=name) for name in ("first", "second")]
        library.Sequential([library.Input((2,)), *layers]).save(file)
    module = tf.Module()
    module.w, module.b = tf.Variable(np.eye(2, dtype="f4")), tf.Variable([1.0, 2.0])
    tf.train.Checkpoint(net=module, note=tf.Variable("text")).write("objects/ckpt")
    tf.saved_model.save(module, "saved_model")
    v1 = tf.compat.v1
    for version in (1, 2):
        with tf.Graph().as_default(), v1.Session() as session:
            v1.get_variable("fc/w", [4, 2], partitioner=v1.fixed_size_partitioner(2))
            v1.get_variable("fc/b", [2])
            v1.get_variable("step", initializer=7)
            session.run(v1.global_variables_initializer())
            saver = v1.train.Saver(write_version=version)
            tf.io.gfile.makedirs(f"names{version}")
            saver.save(session, f"names{version}/ckpt", write_meta_graph=False, write_state=False)
    with tf.Graph().as_default() as graph:
        tf.add(tf.constant([1, 2], name="a"), tf.constant([3, 4], name="b"), name="sum")
    definition = graph.as_graph_def()
    for node in definition.node[:2]:
        node.attr["value"].tensor.ClearField("tensor_content")
        node.attr["value"].tensor.int_val.extend([5, 300])
    tf.io.write_graph(definition, ".", "listed.pb", as_text=False)


def _snappy_table():
    """The V1 checkpoint as early TensorFlow wrote it, with compressed blocks."""

    def block(raw):
        literal = b"\xf4" + struct.pack("<H", len(raw) - 1) + raw
        packed = _VarintBytes(len(raw)) + literal + b"\1"
        crc = google_crc32c.value(packed)
        return packed + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def handle(start, stored):
        return _VarintBytes(start) + _VarintBytes(len(stored) - 5)

    old = Path("names1/ckpt").read_bytes()
    data_end, _ = _DecodeVarint(old[-48:], 0)  # its one block is followed by the empty meta index
    restarts = struct.pack("<II", 0, 1)
    data, meta = block(old[: data_end - 5]), block(restarts)
    index = block(bytes([0, 1, len(handle(0, data)), 255]) + handle(0, data) + restarts)
    footer = handle(len(data), meta) + handle(len(data + meta), index)
    Path("snappy.ckpt").write_bytes(data + meta + index + footer.ljust(40, b"\0") + old[-8:])


def _read_by_tensorflow(tf):
    return tf.train.load_variable("./snappy.ckpt", "step").item()


def _long_list():
    """A constant whose listed integers are too many to be decoded on opening."""
    values = " int_val:-1" * 1700
    Path("long.pbtxt").write_text(
        'node { name: "x" op: "NoOp" } node { name: "c" op: "Const" '
        'attr { key: "dtype" value { type: DT_INT32 } } attr { key: "value" value { tensor { '
        f"dtype: DT_INT32 tensor_shape {{ dim {{ size: 1700 }} }} {values} }} }} }} }}"
    )


def _distributed():
    torch.save({"model": {"w": _ramp(4, 4), "b": _ramp(4)}, "step": 3}, "whole.pt")
    ranks.run(2, "save:whole.pt:dcp")
    os.remove("whole.pt")


def _distributed_empty():
    import torch.distributed.checkpoint as dcp

    dcp.save({"none": torch.ones(0, 2), "step": 3}, checkpoint_id="empty_dcp")


def write():
    """Into the current folder."""
    for name in SPECIMENS:
        specimens.write(name)
    for step in (
        _training,
        _plain,
        _hugging_face,
        _hdf5,
        _long_list,
        _distributed,
        _distributed_empty,
    ):
        step()
    tensorflow = TensorFlow()
    try:
        tensorflow(_tensorflow)
        _snappy_table()
        assert tensorflow(_read_by_tensorflow) == 7
    finally:
        tensorflow.close()
    shutil.rmtree("saved_model/assets")  # git keeps no empty folder
