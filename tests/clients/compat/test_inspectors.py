import collections
import sys
import types

import h5py
import numpy as np
import pytest
import torch

import graftd
from graftd.compat.h5 import inspect_checkpoint
from graftd.compat.tf import print_tensors_in_checkpoint_file
from support import corpus
from support.samples import saved


def original(tf, flags):
    import contextlib
    import io
    import runpy
    import sys

    sys.argv, output = ["inspect_checkpoint", *flags], io.StringIO()
    with contextlib.redirect_stdout(output), np.printoptions(), contextlib.suppress(SystemExit):
        runpy.run_module("tensorflow.python.tools.inspect_checkpoint", run_name="__main__")
    return output.getvalue()


def write_every_dtype(tf):
    names = "float16 bfloat16 float32 float64 complex64 complex128 int8 uint8 int16 uint16 int32"
    names = f"{names} uint32 int64 uint64 bool".split()
    tensors = {f"a/{name}": tf.cast(tf.range(6.0)[None] / 3, name) for name in names}
    tensors |= {f"scalar/{name}": tf.cast(1.1, name) for name in names}
    tensors |= {"text": tf.constant([["a", "é"]]), "word": tf.constant("x"), "Z": tf.zeros([0, 2])}
    tensors |= {"large": tf.random.normal([70, 90]), "a": tf.ones(1), "a-b": tf.ones(1)}
    tensors |= {"quantized": tf.bitcast(tf.constant([1, -2], tf.int8), tf.qint8)}
    tf.raw_ops.SaveV2(
        prefix="./model",
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--all_tensor_names",
        "--all_tensors",
        "--all_tensors false --all_tensor_names=True",
        "--tensor_name=large --printoptions threshold=100000 linewidth=120 suppress=true",
        "--tensor_name=word --count_exclude_pattern=^a/.*int",
    ],
)
def test_tf_prints_what_the_original_prints(daemon, tensorflow, flags):
    tensorflow(write_every_dtype)
    words = ["--file_name=./model", *flags.split()]
    assert daemon.out("compat", "tf", *words) == tensorflow(original, words)


@pytest.mark.parametrize("flags", [[], ["--all_tensors"]])
@pytest.mark.parametrize(
    "name",
    [
        "generated/tf_checkpoint/tf2_object/ckpt-1",
        "generated/saved_model/tf2/variables/variables",
        "public/tf_checkpoint/fsrcnn_x2_small/fsrcnn_ckpt",
    ],
)
def test_tf_prints_reference_checkpoints_as_the_original_does(daemon, tensorflow, name, flags):
    words = [f"--file_name={corpus.path(name)}", *flags]
    assert daemon.out("compat", "tf", *words) == tensorflow(original, words)


@pytest.mark.parametrize("flags", [[], ["--all_tensor_names"], ["--tensor_name=fc/w"]])
def test_tf_prints_a_v1_file_as_the_original_does(daemon, tensorflow, flags):
    words = [f"--file_name={corpus.path('generated/tf_checkpoint/v1_plain/model.ckpt')}", *flags]
    ours, theirs = daemon.out("compat", "tf", *words), tensorflow(original, words)
    # The original's plain listing of a V1 file is in the order of a hash table.
    assert ours == theirs if flags else sorted(ours.split("\n")) == sorted(theirs.split("\n"))


def test_tf_without_the_originals_faults(daemon, tensorflow, capsys):
    tensorflow(write_every_dtype)
    listing = daemon.out("compat", "tf", "--file_name=model")
    daemon.run("model", "rm", "large")
    for spelling in ("model.index", "model.data-00000-of-00001", "."):
        assert daemon.out("compat", "tf", "--file_name", spelling) == listing
    print_tensors_in_checkpoint_file("model", "", False)
    assert capsys.readouterr().out == listing
    missing = daemon.out("compat", "tf", "--file_name=model", "--tensor_name=x", status=2)
    assert missing == "Tensor x not found in checkpoint\n"
    assert "no such file" in daemon.error("compat", "tf", "--file_name=nothing")
    assert "torch" in daemon.error("compat", "tf", "--file_name", saved({}, "a.pt"))
    assert "linewidth" in daemon.error("compat", "tf", "--file_name=.", "--printoptions", "a=1")


@pytest.fixture
def h5_file(daemon):
    with h5py.File("a.h5", "w") as file:
        file["d1/d1/bias:0"] = np.array([2**60 + 1, 3])
        file["d1/half"] = np.float16(0.1)
        file["names"] = np.array(["a", "b"], h5py.string_dtype())
        file["records"] = np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")])
    return "a.h5"


def test_h5_prints_names_and_values_as_h5py_gives_them(daemon, h5_file):
    with h5py.File(h5_file) as file:
        names = []
        file.visit(names.append)
        values = {n: file[n][()] if isinstance(file[n], h5py.Dataset) else None for n in names}
    words = "compat", "h5", "--file-name", h5_file
    assert daemon.out(*words, "--all-tensors", "--all-tensor-names", "true").split() == names
    assert daemon.out(*words, "--all-tensors") == "".join(
        f"{n}\n{v!s}\n" for n, v in values.items()
    )
    assert daemon.out(*words, "--tensor-names", "names", "d1") == "names\n[b'a' b'b']\nd1\nNone\n"
    np.testing.assert_equal(inspect_checkpoint(h5_file, None, True, False), values)
    assert "--all-tensors" in daemon.error(*words, "--all-tensors", "false")
    assert "ghost" in daemon.error(*words, "--tensor-names", "ghost")
    with pytest.raises(graftd.FormatError, match="not HDF5"):
        inspect_checkpoint(saved({}, "a.pt"), all_tensor_names=True)


def test_distiller_without_distiller(daemon, monkeypatch):
    module = types.ModuleType("distiller")
    module.ThinningRecipe = collections.namedtuple("ThinningRecipe", "modules parameters")
    module.ThinningRecipe.__module__ = "distiller"
    monkeypatch.setitem(sys.modules, "distiller", module)
    recipe = module.ThinningRecipe({"fc": {"n": 2}}, {"fc.weight": [(0, torch.tensor([0, 2]))]})
    state = {
        "state_dict": collections.OrderedDict({"fc.weight": torch.arange(2000.0), "fc.bias": None}),
        "epoch": 12,
        "optimizer_type": torch.optim.SGD,
        "extras": {"top1": 71.5},
        "compression_sched": {"masks_dict": {"fc.weight": torch.eye(4), "fc.bias": None}},
        "thinning_recipes": [recipe],
    }
    file = saved(state, "a.pth.tar", _use_new_zipfile_serialization=False)
    summary = daemon.out("compat", "distiller", file)
    assert summary.splitlines()[:11] == [
        "Inspecting checkpoint file:  a.pth.tar",
        "+-------------------+-------------+---------+",
        "| Key               | Type        | Value   |",
        "|-------------------+-------------+---------|",
        "| compression_sched | dict        |         |",
        "| epoch             | int         | 12      |",
        "| extras            | dict        |         |",
        "| optimizer_type    | type        | SGD     |",
        "| state_dict        | OrderedDict |         |",
        "| thinning_recipes  | list        |         |",
        "+-------------------+-------------+---------+",
    ]
    assert "\n\nContents of Checkpoint['extras']:\n" in summary

    def added(*flags):
        return daemon.out("compat", "distiller", file, *flags).removeprefix(summary)

    assert added("-m") == "\nModel keys (state_dict):\nfc.weight, fc.bias\n"
    assert added("--thinning") == f"{recipe}\n"
    dump = added("-m", "-d")
    assert f"fc.weight {'-' * 42}\ntensor([" in dump and "..." not in dump
    assert 170 < max(map(len, dump.splitlines())) <= 190
    schedule = added("-s")
    assert 'compression_sched["masks_dict"] keys:\nfc.weight, fc.bias\n' in schedule
    assert "0.75" in schedule
