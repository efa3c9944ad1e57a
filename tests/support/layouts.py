"""Checkpoints of several files, each with an edit that changes more than one, and a real loader."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import torch


def _summary(tensors):
    return {key: (tuple(t.shape), round(float(t.sum()), 3)) for key, t in tensors.items()}


class ModelFolder:
    """The older weights in pytorch_model.bin are what transformers would fall back on."""

    path = "model"

    def __init__(self, shard_size="1GB", save=()):
        self._shard_size, self.save = shard_size, ("save", *save)

    edit = "set model/norm/weight 3; set lm_head/weight 2; set __config__/rms_norm_eps 0.5"

    def create(self, _):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 64}
        config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(self.path, max_shard_size=self._shard_size)
        torch.save(LlamaForCausalLM(config).state_dict(), "model/pytorch_model.bin")

    def load(self, _):
        from safetensors import SafetensorError
        from transformers import LlamaForCausalLM

        try:
            model = LlamaForCausalLM.from_pretrained(self.path)
        except (OSError, json.JSONDecodeError, SafetensorError):
            return None
        return model.config.rms_norm_eps, _summary(model.state_dict())


class Distributed:
    path, edit, save = "dcp", "set a 5; set b 6", ("save",)

    def create(self, _):
        import torch.distributed.checkpoint as dcp

        writer = dcp.FileSystemWriter(self.path, single_file_per_rank=False)
        with warnings.catch_warnings(action="ignore"):
            dcp.save({"a": torch.ones(2), "b": torch.zeros(2)}, storage_writer=writer)

    def load(self, _):
        import torch.distributed.checkpoint as dcp

        state = {"a": torch.empty(2), "b": torch.empty(2)}
        try:
            with warnings.catch_warnings(action="ignore"):
                dcp.load(state, checkpoint_id=self.path)
        except dcp.CheckpointException:
            return None
        return _summary(state)


def _write_tensorflow(tf, path):
    module = tf.Module()
    module.a, module.b = tf.Variable([1.0]), tf.Variable([2.0])
    if path == "exported":
        tf.saved_model.save(module, path)
    else:
        tf.train.Checkpoint(a=module.a, b=module.b).write(path)


def _read_tensorflow(tf, path):
    try:
        if path == "exported":
            loaded = tf.saved_model.load(path)
        else:
            loaded = tf.train.Checkpoint(a=tf.Variable([0.0]), b=tf.Variable([0.0]))
            loaded.read(path)
        return float(loaded.a[0]), float(loaded.b[0])
    except (tf.errors.OpError, ValueError, OSError, RuntimeError):
        return None


class TensorFlow:
    edit, save = "set a 5; set b 6", ("save",)

    def __init__(self, path):
        self.path = path

    def create(self, request):
        request.getfixturevalue("tensorflow")(_write_tensorflow, self.path)

    def load(self, request):
        return request.getfixturevalue("tensorflow")(_read_tensorflow, self.path)


class Onnx:
    path, edit, save = "m.onnx", "set a 5; set b 6", ("save",)

    def create(self, _):
        import onnx
        from onnx import helper, numpy_helper

        weights = [numpy_helper.from_array(np.ones(400, "f"), name) for name in "ab"]
        result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [400])
        graph = helper.make_graph([helper.make_node("Add", "ab", "y")], "g", [], [result], weights)
        model = helper.make_model(graph)
        onnx.save(model, self.path, save_as_external_data=True, location="m.onnx.data")

    def load(self, _):
        import onnx
        from google.protobuf.message import DecodeError

        try:
            weights = onnx.load(self.path).graph.initializer
        except DecodeError:
            return None
        return _summary({each.name: onnx.numpy_helper.to_array(each) for each in weights})


LAYOUTS = {
    "weights-and-config": ModelFolder(),
    "into-shards": ModelFolder(save=("--shard", "4KB")),
    "out-of-shards": ModelFolder("4KB", ("--shard", "1GB")),
    "dcp": Distributed(),
    "tensorflow": TensorFlow("./m.ckpt"),
    "saved-model": TensorFlow("exported"),
    "onnx": Onnx(),
}


def contents(top="."):
    """Every file's bytes, and every folder."""
    paths = Path(top).rglob("*")
    return {str(path): path.read_bytes() if path.is_file() else None for path in paths}


def debris(top="."):
    return [path for path in contents(top) if os.path.basename(path).startswith(".graftd")]
