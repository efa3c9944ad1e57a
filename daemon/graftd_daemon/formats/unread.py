"""Formats that graftd recognises and does not read. A file in one of them is not damaged."""

import re

from graftd_daemon.core import progress
from graftd_daemon.formats.api import Candidate

_COMPRESSED = re.compile(rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf")
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")


def is_first_torch_format(head: bytes) -> bool:
    is_tar = head[257:262] == b"ustar"
    return is_tar and head.startswith((b"sys_info", b"pickle\0", b"storages\0", b"tensors\0"))


def unclaimed(candidate: Candidate) -> str | None:
    """Name the format of something that no reader claims, with what to do about it."""
    if candidate.is_folder:
        return _folder(candidate.names)
    head = candidate.head
    if is_first_torch_format(head):
        return "torch's first format, a tar archive; load it with torch and save it again"
    if _COMPRESSED.match(head):
        return "a compressed file; unpack it first"
    if _ZLIB.match(head):
        return "a zlib stream, such as a compressed joblib file; unpack it first"
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model"
    return None


def _folder(names: list[str]) -> str | None:
    if "manifest.ocdbt" in names:
        return "an Orbax checkpoint that has no _METADATA"
    if "latest_checkpointed_iteration.txt" in names:
        return "a Megatron run as a whole; open the folder of one iteration"
    return None


def mistaken(candidate: Candidate) -> str | None:
    """Name the format of a file that a reader took for its own, and then refused."""
    if any("joblib.numpy_pickle." in name for name in progress.current().imports):
        return "a joblib file; load it with joblib and save it with pickle"
    if not candidate.head.startswith(b"PK\x03\x04"):
        return None
    tail = bytes(candidate.file.extent().read(max(candidate.file.size - 66_000, 0)))
    if b"PK\5\6" not in tail:  # it has lost its directory, whatever it was
        return None
    if b"/archive_format" in tail or b"serialized_exported_program" in tail:
        return "a torch.export archive; save the model's state dict instead"
    if b"/.data/extern_modules" in tail:
        return "a torch.package archive; save the model's state dict instead"
    return None
