"""How containers are recognised. Every open imports this, so it must stay light."""

import os
import re
from functools import partial

from graftd_daemon.formats import signatures, unread
from graftd_daemon.formats.api import Candidate, Format
from graftd_daemon.formats.hdf5.rows import user_block_size

MODEL_INDEX = "model_index.json"

_MEMBER = re.compile(r"(.*/)?[^./][^/]*\.(pth?|pth\.tar|bin|ckpt|safetensors|np[yz]|msgpack|pkl)")
# Zip files that torch or Keras write, some of which have such members too.
_NOT_A_BUNDLE = re.compile(r"[^/]*/(data\.pkl|(\.data/)?version|archive_format)|model\.weights\.h5")


def is_member_name(name: str) -> bool:
    """Whether a file in an archive is named as a checkpoint is."""
    return bool(_MEMBER.fullmatch(name))


def _is_zip(candidate: Candidate) -> bool:
    head = candidate.head
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if not signatures.zip_archive(candidate) or first.endswith(b"/data.pkl"):
        return False
    from graftd_daemon.formats.containers.zip import names_in

    names = [] if signatures.npz(candidate) else names_in(candidate)
    return any(map(is_member_name, names)) and not any(map(_NOT_A_BUNDLE.fullmatch, names))


def _is_tar(candidate: Candidate) -> bool:
    head = candidate.head
    is_tar = head[257:263] in (b"ustar\0", b"ustar ") and head[148:154].isdigit()
    if not is_tar or unread.is_first_torch_format(head):
        return False
    # One that starts with an HDF5 file is also a valid HDF5 file, and opens as that.
    return user_block_size(candidate.file.extent()) is None


def is_one_model(names: list[str]) -> bool:
    """Whether a folder with these names opens as the model at its top, whatever else it holds."""
    entries = signatures.hf_entries_among(names)
    return len(entries) == 1 or any(name in signatures.HF_ENTRY_FILES for name in entries)


def _is_pipeline(candidate: Candidate) -> bool:
    if candidate.is_folder:
        return MODEL_INDEX in candidate.names and not is_one_model(candidate.names)
    return os.path.basename(candidate.path) == MODEL_INDEX and candidate.is_file


def _pipeline_folder(path: str) -> str | None:
    folder, name = os.path.split(path)
    return folder if name == MODEL_INDEX and _is_pipeline(Candidate(folder)) else None


_container = partial(Format, is_container=True)

ZIP = _container("zip", "a zip archive", "containers.zip", _is_zip, (".zip",))
TAR = _container("tar", "a tar archive", "containers.tar", _is_tar, (".tar", ".nemo"))
GZIP = _container(
    "gzip",
    "a gzip file",
    "containers.gzip",
    lambda candidate: (
        candidate.head.startswith(b"\x1f\x8b\x08") and not signatures.safetensors(candidate)
    ),
    (".gz", ".tgz"),
)
PIPELINE = _container(
    "diffusers",
    "a diffusers pipeline",
    "containers.pipeline",
    _is_pipeline,
    locate=_pipeline_folder,
    writes_folders=True,
)
