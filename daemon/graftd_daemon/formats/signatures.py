"""Tell formats apart by content, without importing their readers."""

import os
import re

from graftd_daemon.core.tree.node import natural
from graftd_daemon.formats import unread
from graftd_daemon.formats.api import Candidate
from graftd_daemon.formats.protobuf.signatures import other_kind
from graftd_daemon.storage import places
from graftd_protocol.errors import FormatError, UnreadFormatError

# In the order in which transformers looks for them.
HF_ENTRY_FILES = [
    f"{stem}{extension}{index}"
    for stem, extension in (
        ("model", ".safetensors"),
        ("pytorch_model", ".bin"),
        ("adapter_model", ".safetensors"),
        ("adapter_model", ".bin"),
        ("diffusion_pytorch_model", ".safetensors"),
        ("diffusion_pytorch_model", ".bin"),
    )
    for index in ("", ".index.json")
]

# Weights that a loader takes when asked for a variant, such as fp16.
VARIANT_ENTRY = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model)\."
    r"(\w+\.(safetensors|bin)|(safetensors|bin)\.(index\.\w+|\w+\.index)\.json)"
)

DCP_INDEX = ".metadata"
DCP_RANK_INDEX = re.compile(r"__(\d{1,6})\.metadata")  # of a save without collectives

# A file with one of these names and no signature has lost its start. Others may be anything.
_SIGNED = (".pt", ".pth", ".safetensors", ".gguf", ".npy", ".npz", ".h5", ".keras")
_WEIGHTS = re.compile(r"\.(pth?|bin|ckpt|safetensors|gguf|npz|h5|msgpack|onnx|tflite|pdparams)$")
_STEP = re.compile(r"(global_step_?|iter_|step-)\d+")

TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TEXT_PICKLE = re.compile(
    rb"\([dl][p.(]|\([(cIFLSVN]|[}\]][q(.]|c[\w.]+\n[\w.]+\n|[IFL]-?[0-9]+[0-9.e+-]*L?\n|S['\"]"
)
# A map whose first key is a string or a small number, an empty map, or a lone array.
_MSGPACK = re.compile(
    rb"([\x81-\x8f]|\xde..|\xdf\0...)"
    rb"([\xa1-\xbf][ -~\xc2-\xf4]|\xd9[ -\xff]|[\0-\x7f][\x80-\x9f\xc7-\xc9])"
    rb"|\x80\Z|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93",
    re.DOTALL,
)


def hf_entries(folder: str) -> list[str]:
    """List the files that transformers could load this folder from, the preferred one first."""
    try:
        return hf_entries_among(places.names(folder))
    except OSError:
        return []


def hf_entries_among(present: list[str]) -> list[str]:
    names = sorted(name for name in present if not name.startswith("."))
    return (
        [name for name in HF_ENTRY_FILES if name in names]
        or [name for name in names if name.endswith((".safetensors.index.json", ".bin.index.json"))]
        or [name for name in names if name.endswith(".safetensors") and "-of-" not in name]
        or [name for name in names if VARIANT_ENTRY.fullmatch(name)]
    )


def hf_folder(path: str) -> str | None:
    folder, name = os.path.split(path)
    return folder if name.endswith(".index.json") and hf_entries(folder)[:1] == [name] else None


def hf(candidate: Candidate) -> bool:
    if candidate.is_folder:
        return bool(hf_entries_among(candidate.names))
    head = candidate.head
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and (
        b'"weight_map"' in head or candidate.path.endswith(".index.json")
    )


def zip_archive(candidate: Candidate) -> bool:
    return candidate.head.startswith(b"PK\x03\x04")


def dcp_folder(path: str) -> str | None:
    """Find the distributed checkpoint that a file is part of.

    That is its folder, or its `.metadata` if the folder also has Hugging Face weights.
    """
    folder, name = os.path.split(path)
    index = os.path.join(folder, DCP_INDEX)
    if (name != DCP_INDEX and not name.endswith(".distcp")) or not os.path.isfile(index):
        return None
    return index if hf_entries(folder) else folder


def dcp_whole(path: str) -> str | None:
    """The folder of a file that one rank wrote without collectives."""
    folder, name = os.path.split(path)
    return folder if name.endswith(".distcp") or DCP_RANK_INDEX.fullmatch(name) else None


def dcp(candidate: Candidate) -> bool:
    if candidate.is_folder:
        return DCP_INDEX in candidate.names or any(map(DCP_RANK_INDEX.fullmatch, candidate.names))
    return candidate.path.endswith("/" + DCP_INDEX) and b"torch.distributed" in candidate.head


def orbax(candidate: Candidate) -> bool:
    return not {"_METADATA", "_CHECKPOINT_METADATA"}.isdisjoint(candidate.names)


def gguf(candidate: Candidate) -> bool:
    return candidate.head.startswith(b"GGUF")


def npy(candidate: Candidate) -> bool:
    return candidate.head.startswith(b"\x93NUMPY")


def npz(candidate: Candidate) -> bool:
    head = candidate.head
    if not zip_archive(candidate):
        return head.startswith(b"PK\5\6")  # no member at all
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return first.endswith(b".npy") or (
        not first.endswith(b"/data.pkl") and b".npyPK" in _tail(candidate)
    )


def _tail(candidate: Candidate) -> bytes:
    """Read the last entries of a zip's directory. The whole of it can be very long."""
    return candidate.file.extent().read(max(candidate.file.size - 16_000, 0))


def torchscript(candidate: Candidate) -> bool:
    return zip_archive(candidate) and b"/constants.pkl" in _tail(candidate)


def flax(candidate: Candidate) -> bool:
    return bool(_MSGPACK.match(candidate.head))


def safetensors(candidate: Candidate) -> bool:
    head = candidate.head
    return head[4:8] == bytes(4) and head[8:].lstrip(b" \t\r\n").startswith(b"{")


def torch_legacy(candidate: Candidate) -> bool:
    start = candidate.head[:32]
    return TORCH_MAGIC.to_bytes(10, "little") in start or str(TORCH_MAGIC).encode() in start


def pickle(candidate: Candidate) -> bool:
    head = candidate.head
    return (head[:1] == b"\x80" and b"\2" <= head[1:2] <= b"\5") or bool(_TEXT_PICKLE.match(head))


def refusal(candidate: Candidate) -> FormatError:
    """The error for something that no format claims: it is damaged, or else it is not read."""
    if kind := unread.unclaimed(candidate):
        return UnreadFormatError(f"cannot read {kind}")
    if damage := _damage(candidate):
        return FormatError(damage)
    if candidate.is_folder and (steps := list(filter(_STEP.fullmatch, candidate.names))):
        last = max(steps, key=natural)
        reason, is_lost = f"the folder holds a run's steps; open one, such as {last}", False
    elif candidate.is_folder:
        reason = "the folder holds no model weights under a usual name; open one of its files"
        is_lost = "config.json" in candidate.names and not any(
            map(_WEIGHTS.search, candidate.names)
        )
    elif other := other_kind(candidate):
        reason, is_lost = other, False
    else:
        reason = "this is not a checkpoint in a format that graftd reads"
        is_lost = candidate.path.endswith(_SIGNED)
    return FormatError(reason) if is_lost else UnreadFormatError(f"cannot read it: {reason}")


def explain(candidate: Candidate) -> str:
    """Say what a file is, given that no format claims it."""
    return str(refusal(candidate)).removeprefix("cannot read it: ")


def _damage(candidate: Candidate) -> str | None:
    """Say how a download or a save failed, if what it left behind shows that."""
    if candidate.is_folder:
        names = candidate.names
        if any(name.endswith(".distcp") for name in names):
            return (
                "the folder has a distributed checkpoint's chunks, but its .metadata is missing; "
                "the save did not finish, or a copy left out hidden files"
            )
        if any("-of-" in name and name.endswith((".safetensors", ".bin")) for name in names):
            return "the folder has shards, but the index that lists them is missing"
        return None
    head = candidate.head
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "the file is empty; the download or save that wrote it may have failed"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights; run `git lfs pull` to fetch them"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body")):
        return "this is an HTML page, not a checkpoint; the download failed or needs a login"
    if text.startswith(b"<?xml") and not candidate.path.endswith(".xml"):
        return "this is an XML document, not a checkpoint; the download may have been refused"
    if len(head) <= 8:
        return f"the file is truncated, or is not a checkpoint: it has only {len(head)} bytes"
    if not any(head):
        return "the file starts with zeros; the download or save that wrote it did not finish"
    return None
