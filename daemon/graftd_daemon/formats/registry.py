"""Every format, with how it is recognised."""

import os
from functools import partial

from graftd_daemon.core import progress
from graftd_daemon.formats import gguf_names, remote, signatures
from graftd_daemon.formats.api import Candidate, Format, Job
from graftd_daemon.formats.containers.rows import GZIP, PIPELINE, TAR, ZIP
from graftd_daemon.formats.hdf5.rows import ROWS as HDF5
from graftd_daemon.formats.protobuf import signatures as protobuf
from graftd_daemon.formats.tensorflow import prefix
from graftd_daemon.formats.torch.ranks import names as ranks
from graftd_daemon.storage import places
from graftd_protocol import urls
from graftd_protocol.errors import UsageError

_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".th", ".pyth")
_ONLY_ON_DISK = ("saved-model", "tensorflow", *(known.name for known in HDF5))

_folder = partial(Format, writes_folders=True, is_indexed=True)
_ranks = partial(Format, writes_folders=True)
_shard = partial(Format, can_be_shard=True)
_graph = partial(Format, holds_graphs=True)

HF = _folder("hf", "a Hugging Face folder", "hf", signatures.hf, locate=signatures.hf_folder)
TORCH = _shard("torch", "a torch zip file", "torch.zip", signatures.zip_archive, _TORCH)

# A whole model often lies beside these, so they are no obstacle to writing one.
_OF_RANKS = (
    _ranks(
        "zero", "a ZeRO checkpoint", "torch.ranks.zero", ranks.claims_zero, whole=ranks.whole_zero
    ),
    _ranks(
        "ranks", "ranks' files", "torch.ranks.reader", ranks.claims_ranks, whole=ranks.whole_ranks
    ),
)

# The first that claims a file reads it.
FORMATS = [
    PIPELINE,
    HF,
    _folder(
        "dcp",
        "a distributed checkpoint",
        "torch.dcp",
        signatures.dcp,
        locate=signatures.dcp_folder,
        whole=signatures.dcp_whole,
    ),
    Format(
        "gguf",
        "GGUF",
        "gguf",
        gguf_names.claims,
        (".gguf",),
        encodings=("gguf",),
        whole=gguf_names.whole,
    ),
    Format("orbax", "an Orbax checkpoint", "orbax", signatures.orbax),
    GZIP,
    TAR,
    ZIP,
    Format("npy", "a NumPy array", "numpy.npy", signatures.npy, (".npy",)),
    _folder(
        "saved-model",
        "a SavedModel",
        "tensorflow.saved_model",
        prefix.claims_saved_model,
        locate=prefix.saved_model,
        separator="/",
    ),
    Format(
        "tensorflow",
        "a TensorFlow checkpoint",
        "tensorflow.checkpoints",
        prefix.claims,
        (".ckpt",),
        prefix.prefix,
        is_indexed=True,
        separator="/",
    ),
    *HDF5,
    *_OF_RANKS,
    Format("npz", "a NumPy archive", "numpy.npz", signatures.npz, (".npz",)),
    Format("torchscript", "TorchScript", "torch.script", signatures.torchscript),
    TORCH,
    _shard("safetensors", "safetensors", "safetensors", signatures.safetensors, (".safetensors",)),
    _shard("torch-legacy", "a non-zip torch file", "torch.legacy", signatures.torch_legacy, _TORCH),
    Format("pickle", "a pickle", "pickle.plain", signatures.pickle, (".pkl", ".pickle")),
    Format("flax", "Flax msgpack", "flax", signatures.flax, (".msgpack",), nests_weights=True),
    # Protocol buffers have no signature, so they come last.
    _graph("graphdef", "a GraphDef", "tensorflow.graphdef", protobuf.graphdef, (".pb",)),
    _graph(
        "graphdef-text", "a text GraphDef", "tensorflow.graphdef.text", protobuf.text, (".pbtxt",)
    ),
    _graph("onnx", "an ONNX model", "onnx", protobuf.onnx, (".onnx",)),
]


def named(name: str) -> Format:
    for known in FORMATS:
        if known.name == name:
            return known
    names = ", ".join(known.name for known in FORMATS)
    raise UsageError(f"unknown format {name!r}; the formats are {names}")


def by_extension(job: Job, own: Format) -> Format:
    """The format that the destination's name implies for a tree of the format `own`."""
    extension = os.path.splitext(job.destination)[1].lower()
    is_as_source = own.extensions and extension == os.path.splitext(job.source.path)[1].lower()
    if extension in own.extensions or is_as_source or job.is_in_place:
        return own
    if own in (ZIP, TAR) and extension in ZIP.extensions + TAR.extensions:
        raise UsageError(f"graftd keeps an archive's kind, so name it {own.extensions[0]}")
    if extension in _TORCH:  # TensorFlow also uses .ckpt
        return TORCH
    fitting = (known for known in FORMATS if known not in (ZIP, TAR))  # only copies of their like
    return next((known for known in fitting if extension in known.extensions), own)


def _means_hf_folder(job: Job, target: Format, ends_in_slash: bool) -> bool:
    if job.format and target.writes_folders:
        return False
    is_folder = ends_in_slash or (not target.writes_folders and places.is_folder(job.destination))
    if job.is_in_place:
        return job.format is not None and (is_folder or named(job.source.format) is HF)
    return is_folder or (job.shard_bytes is not None and not os.path.splitext(job.destination)[1])


def _check_target(job: Job, target: Format) -> None:
    destination = job.destination
    if target.writes_folders and not job.is_in_place and places.is_folder(destination):
        is_remote = urls.is_url(destination)
        candidate = remote.candidate_at(destination) if is_remote else Candidate(destination)
        for other in FORMATS:
            is_rival = other.writes_folders and other not in (target, *_OF_RANKS)
            if is_rival and other.claims(candidate):
                raise UsageError(
                    f"{destination} holds {other.title}, and this would write {target.title} "
                    f"beside it; choose another folder, or add `--format {other.name} -f`"
                )
    if urls.is_url(destination) and target.name in _ONLY_ON_DISK:
        raise UsageError(f"graftd writes {target.title} only to local disk; give a local DEST")
    if job.shard_bytes is not None and target not in (HF, PIPELINE):
        raise UsageError("--shard needs a folder: give a destination that ends in /")
    if job.shard_bytes == 0:
        raise UsageError("--shard needs a size above zero")
    if target in (HF, PIPELINE) and not job.is_in_place and places.is_file(destination):
        raise UsageError(f"{destination} is a file, so it cannot become a folder")


def for_destination(job: Job, ends_in_slash: bool) -> tuple[Format, str | None]:
    """Choose the format to write: by `--format`, then by the extension, then as the source is.

    For a Hugging Face folder, `--format` may name its shards' format, which is returned second.
    """
    if urls.is_url(job.destination) and not urls.is_bucket(job.destination):
        raise UsageError(
            f"cannot write {job.destination}: graftd writes only to local disk, s3:// and gs://; "
            "give such a DEST"
        )
    places.require_plain(job.destination)
    own, shards = named(job.source.format), None
    target = by_extension(job, own) if job.format is None else named(job.format)
    is_folder = _means_hf_folder(job, target, ends_in_slash)
    if own is PIPELINE and (is_folder or (job.is_in_place and target.can_be_shard)):
        target, shards = PIPELINE, job.format
    elif is_folder:
        if own.writes_folders and own is not HF and not (job.format or job.origin):
            progress.notice(
                "a DEST that ends in / is a Hugging Face folder, which gets only the weights; "
                f"`--format {own.name}` writes {own.title}"
            )
        target, shards = HF, job.format
    _check_target(job, target)
    return target, shards
