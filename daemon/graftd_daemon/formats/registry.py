"""Every format, with how it is recognised."""

import os

from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import Checkpoint, Format
from graftd_daemon.formats.hdf5.rows import ROWS as HDF5
from graftd_daemon.formats.protobuf.rows import ROWS as GRAPHS
from graftd_daemon.formats.tensorflow.rows import ROWS as TENSORFLOW
from graftd_protocol import urls
from graftd_protocol.errors import UsageError

_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".th", ".pyth")

# The first that claims a file reads it.
FORMATS = [
    Format("hf", "a Hugging Face folder", "hf", signatures.hf, (), signatures.hf_folder, True),
    Format(
        "dcp",
        "a distributed checkpoint",
        "torch.dcp",
        signatures.dcp,
        (),
        signatures.dcp_folder,
        True,
    ),
    Format("gguf", "GGUF", "gguf", signatures.gguf, (".gguf",)),
    Format("npy", "a NumPy array", "numpy.npy", signatures.npy, (".npy",)),
    *TENSORFLOW,
    *HDF5,
    Format("npz", "a NumPy archive", "numpy.npz", signatures.npz, (".npz",)),
    Format("torchscript", "TorchScript", "torch.script", signatures.torchscript),
    Format("torch", "a torch zip file", "torch.zip", signatures.zip_archive, _TORCH),
    Format("safetensors", "safetensors", "safetensors", signatures.safetensors, (".safetensors",)),
    Format("torch-legacy", "a non-zip torch file", "torch.legacy", signatures.torch_legacy, _TORCH),
    Format("pickle", "a pickle", "pickle.plain", signatures.pickle, (".pkl", ".pickle")),
    Format("flax", "Flax msgpack", "flax", signatures.flax, (".msgpack",)),
    *GRAPHS,  # protocol buffers have no signature, so they come last
]


def named(name: str) -> Format:
    for known in FORMATS:
        if known.name == name:
            return known
    names = ", ".join(known.name for known in FORMATS)
    raise UsageError(f"unknown format {name!r}; the formats are {names}")


def for_destination(destination: str, source: Checkpoint, asked: str | None) -> Format:
    """`--format` decides, then the extension, then the source."""
    if urls.is_url(destination):
        raise UsageError(
            f"{destination} is remote, and graftd writes only to local disk; give a local DEST"
        )
    if asked is not None:
        return named(asked)
    own, extension = named(source.format), os.path.splitext(destination)[1].lower()
    source_extension = os.path.splitext(source.path)[1].lower()
    if extension in own.extensions or (extension == source_extension and own.extensions):
        return own
    if extension in _TORCH:  # TensorFlow also uses .ckpt
        return named("torch")
    return next((known for known in FORMATS if extension in known.extensions), own)
