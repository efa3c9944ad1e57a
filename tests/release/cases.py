"""The sessions that are recorded for a release.

A case is a checkpoint and its steps. A step is a line for the command line, or a function of the
`Recording`. An undo past a save puts a whole tree in the journal, with each format's own classes
and every lazy tensor, so several cases end that way.
"""

import io
import os
import pickle
import shutil
import zipfile

import numpy as np
import torch

import graftd


def _assign(recording):
    with graftd.open(recording.file) as ckpt:
        ckpt["a"] = ckpt["a"] * 2
        ckpt["new"] = {"array": np.arange(3), "text": "é", "sparse": torch.eye(2).to_sparse()}
        with ckpt.batch():
            ckpt["fc/bias"] = torch.ones(4)
            ckpt.mv("b", "c")


def _upload(recording):
    """As clients in other languages may: raw elements, an old pickle and a compressed archive."""
    client = recording.client
    client.do("put", paths=["/raw"], data=bytes(range(8)), dtype="uint8", shape=[2, 4])
    client.do("put", paths=["/old"], data=pickle.dumps([np.arange(600, dtype="i2")], 2))
    torch.save([torch.arange(5)], stored := io.BytesIO())
    with (
        zipfile.ZipFile(stored) as source,
        zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    client.do("put", paths=["/packed"], data=packed.getvalue())
    client.do("put", paths=[], unfreeze=["/a"])


def _upload_long_bytes(recording):
    text = pickle.dumps([np.full(33000, 255, "u1")], 2)  # which spells bytes as Latin-1
    recording.client.do("put", paths=["/text"], data=text)
    recording.client.do("put", paths=["/blob"], data=pickle.dumps([bytearray(3)], 5))


def _overwrite(recording):
    shutil.copyfile("other.pt", "next.pt")
    os.replace("next.pt", recording.file)


def _remove_other(recording):
    recording.keep()
    os.remove("other.pt")


def _die_before_the_copy(recording):
    recording.keep()
    for loan in recording.kept.glob("loan-*"):
        loan.unlink()


def _die_after_the_commit(recording):
    recording.keep()
    recording.client.do("save")


def _die_before_the_commit(recording):
    _die_after_the_commit(recording)
    recording.put_inputs_back()


def _undo_a_save(edit):
    return edit, "save", "undo"


_LAZY = (
    "cp a half; cast half float16; cp a turned; transpose turned; cp a cut; slice cut 1:3",
    "cp a mean; resize mean 6 --init mean; cp a zeros; resize zeros 5 --init zeros",
    "concat a b wide --dim 1 --keep; concat a b tall --keep; split a left right --dim 1 --keep",
    "cp a blend; avg other.pt::b --path blend",
    "cp a huge; resize huge 700000 --init zeros; transpose huge; slice huge :,:5",
)
_FORMATS = (
    *("mixed.pt", "values.pt", "module.pt", "legacy.pt", "m.safetensors", "script.pt", "m.pkl"),
    *("python2.pkl", "m.npy", "records.npy", "packed.npz", "extension.msgpack", "m.gguf", "m.h5"),
    *("objects/ckpt", "saved_model", "names1/ckpt", "names2/ckpt", "snappy.ckpt", "dcp"),
    *(
        "m.keras::/layers",
        "keras2.h5::/model_weights",
        "m.onnx::/w",
        "m.pb::/fc/w",
        "listed.pb::/a",
    ),
)
_GRAFTS = [
    f"cp {name if '::' in name else name + '::/'} from{n}" for n, name in enumerate(_FORMATS)
]

CASES = {
    "entries": (
        "plain.pt",
        "mv a x/y",
        "cp b c",
        "rm fc/bias",
        "rename ^fc head",
        "set n (1,'x',2.5)",
        "set c 0.5",
        "tie b x/y",
        "untie b",
        "device b cuda:1",
    ),
    "tensors": (
        "plain.pt",
        "cast fc bfloat16",
        "transpose a",
        "reshape b 2 -1",
        "slice b :,::2",
        "resize fc 6 --init mean",
        "split a p q --sizes 2,4",
        "concat q p r",
    ),
    "lazy-tensors": (
        "plain.pt",
        *_LAZY,
        *_undo_a_save("rm half turned cut mean zeros wide tall left right blend huge"),
    ),
    "history": (
        "plain.pt",
        "rm a",
        "mv b c",
        "undo",
        "redo",
        "revert",
        "undo",
        "set n 1; set m 2",
        "rm fc",
        "undo",
    ),
    "uploads": ("plain.pt", _assign, _upload),
    "uploads-of-bytes": ("plain.pt", _upload_long_bytes),
    "python-line": ("plain.pt", "py a = a + 1", "mv a z"),
    "average": ("plain.pt", "avg other.pt --weights 1,3"),
    "loan-copied": (
        "plain.pt",
        "cp -f other.pt::/fc /",
        "cp other.pt::/a[1:3] part",
        _remove_other,
    ),
    "loan-held": ("plain.pt", "cp other.pt::/a c", _die_before_the_copy),
    "grafts": ("plain.pt", *_GRAFTS),
    "save-begun": ("plain.pt", "transpose a", _die_before_the_commit),
    "save-committed": ("plain.pt", "transpose a", _die_after_the_commit),
    "after-a-save": ("plain.pt", "transpose a", "save", "mv a z"),
    "reloaded": ("plain.pt", "mv a z", _overwrite, "reload", "transpose z"),
    "overwritten": ("plain.pt", "mv a z", "transpose z", _overwrite),
    "optimizer": (
        "training.pt",
        "rm --renumber model/layers/0",
        "cp model/layers/0 model/layers/2",
        "resize model/head 6 --init zeros",
        "mv model/head model/out",
        "set optimizer/param_groups/0/lr 0.5",
    ),
    "layer-order": (
        "training.pt",
        "rm model/layers/0",
        "cp model/layers/2 model/layers/0",
        "rm model/head/weight",
        "cp training.pt::/model/head/weight model/head/weight",
        "unwrap model",
    ),
    "fit": ("plain.pt", "mv fc module/fc", "fit other.pt --apply"),
    "sparse-quantized": (
        "mixed.pt",
        "cp odd/1 coo",
        "cp odd/3 quantized",
        "mv odd/2 csr",
        "rm odd/0",
    ),
    "sparse-quantized-saved": ("mixed.pt", *_undo_a_save("rm odd set")),
    "values-saved": (
        "values.pt",
        "cp conjugate signed; reshape signed 1 1",
        *_undo_a_save("rm signed array loop"),
    ),
    "module": (
        "module.pt",
        "reclass torch.nn.modules.linear.Linear my.Linear",
        "resize / 6 --init zeros",
    ),
    "torch-legacy": ("legacy.pt", "mv view part", "cast base float64"),
    "pickle": ("m.pkl", "mv a b/", "set b/1/0 2.5"),
    "safetensors": (
        "m.safetensors",
        "rm features/1",
        "set __metadata__/note pruned",
        "cp llama::/lm_head head",
    ),
    "hugging-face": (
        "llama",
        "rm --renumber model/layers/1",
        "resize model/embed_tokens 10 --init zeros",
        "cast / bfloat16",
    ),
    "hugging-face-save-begun": ("llama", "rm --renumber model/layers/1", _die_before_the_commit),
    "hugging-face-save-committed": ("llama", "rm --renumber model/layers/1", _die_after_the_commit),
    "lora": ("llama", "merge-lora adapter"),
    "lora-saved": (
        "llama",
        "cp model/layers/0/self_attn/q_proj base",
        "merge-lora adapter",
        *_undo_a_save("rm model/layers/0/self_attn/q_proj"),
    ),
    "dcp": ("dcp", "mv model/w model/v", "cast model/b float16", "set step 4"),
    "dcp-saved": ("dcp", *_undo_a_save("rm model/w")),
    "dcp-empty-saved": ("empty_dcp", *_undo_a_save("rm none")),
    "npy": ("m.npy", "slice / :2", "transpose /"),
    "npz": ("packed.npz", "mv a/w w", "transpose w", "rm s"),
    "flax": (
        "m.msgpack",
        "mv params/Dense_0 params/Dense_1",
        "transpose params/Dense_1/kernel",
        "set step 8",
    ),
    "gguf": (
        "m.gguf",
        "mv blk/0 blk/1",
        "set __metadata__/general.name small",
        "cp m.gguf::/blk/0/attn_q/weight[:2] rows",
        "cp m.gguf::/blk/0/ffn_up blk/0/ffn_up",
    ),
    "gguf-saved": ("m.gguf", *_undo_a_save("rm token_embd")),
    "hdf5": (
        "m.h5",
        "mv a/w w",
        "cp m.h5::/a again",
        "cp m.h5::/kind kind2",
        "rename ^b$ c",
        "cast w float64",
    ),
    "hdf5-saved": ("m.h5", *_undo_a_save("rm a")),
    "keras2": ("keras2.h5", "rename second last", "set model_weights/first/first/bias:0 1"),
    "keras3": (
        "m.keras",
        "cp -f layers/dense/vars/0 layers/dense_1/vars/0",
        "set layers/dense/vars/1 1",
    ),
    "keras3-saved": ("m.keras", *_undo_a_save("set layers/dense/vars/0 1")),
    "tensorflow-objects": ("objects/ckpt", "mv net/w net/kernel", "rm note", "cast net/b float64"),
    "tensorflow-objects-saved": ("objects/ckpt", *_undo_a_save("rm net/w")),
    "tensorflow-names": ("names2/ckpt", "mv fc dense", "transpose dense/w"),
    "tensorflow-v1": ("names1/ckpt", "mv fc dense", "rm step"),
    "tensorflow-v1-saved": ("snappy.ckpt", *_undo_a_save("rm fc")),
    "saved-model": ("saved_model", "set w 2"),
    "graphdef": (
        "m.pb",
        "mv fc dense",
        "cp dense/w w2",
        "rewire dense/y 1 w2",
        "rm dense/w",
        "cast w2 float16",
        "cp m.safetensors::/classifier/bias extra",
        "replace x --const 1 --shape 1,2",
        "prune dense/y",
    ),
    "graphdef-text": ("m.pbtxt", "replace fc/y --placeholder", "mv z out"),
    "graphdef-text-saved": ("long.pbtxt", *_undo_a_save("rm c")),
    "graphdef-saved": ("listed.pb", *_undo_a_save("prune a")),
    "onnx": (
        "m.onnx",
        "bypass r",
        "mv fc dense",
        "cast w float16",
        "mv x input",
        "cp m.pb::/fc/w spare",
    ),
    "onnx-value": ("m.onnx", "mv y product"),
    "onnx-saved": ("m.onnx", *_undo_a_save("prune fc")),
}
