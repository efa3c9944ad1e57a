"""Past a limit the refusal is quick and cheap. The daemon runs under a cap on CPU time."""

import resource
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support.daemons import status_bytes


def _header_of_a_terabyte(path):
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", 1 << 40) + b'{"a":')
        file.truncate(8 + (1 << 40))


def _inflating_pickle(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("a/data.pkl", "w", force_zip64=True) as member:
            for _ in range(65):
                member.write(b"N0" * (8 << 20))
        archive.writestr("a/version", "3")


def _doubling_lists(path):
    steps = b"".join(b"(h%ch%clq%c0" % (n, n, n + 1) for n in range(60))
    Path(path).write_bytes(b"\x80\x02]q\x000" + steps + b"h\x3c.")


def _wide_list(path):
    Path(path).write_bytes(b"\x80\x02]" + (b"(" + b"K\x01" * 1000 + b"e") * 21_000 + b".")


def _nested(opening, closing=b"", head=b""):
    def write(path):
        body = opening * 100_000 + closing * 100_000
        Path(path).write_bytes(head(len(body)) + body if callable(head) else head + body)

    return write


def _array_of_an_exabyte(path):
    with open(path, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 29, 1 << 29)}
        np.lib.format.write_array_header_1_0(file, header)


HOSTILE = {
    "header.safetensors": _header_of_a_terabyte,
    "inflating.pt": _inflating_pickle,
    "doubling.pkl": _doubling_lists,
    "wide.pkl": _wide_list,
    "deep.pkl": lambda p: Path(p).write_bytes(b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b"."),
    "deep.safetensors": _nested(b'{"a":', b"}", lambda size: struct.pack("<Q", size)),
    "deep.msgpack": _nested(b"\x81\xa1a"),
    "deep.pbtxt": _nested(b"func { attr { value { ", head=b'node { name: "a" attr { value { '),
    "count.gguf": lambda p: Path(p).write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 1 << 60)),
    "huge.npy": _array_of_an_exabyte,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_file_past_a_limit(new_daemon, name):
    daemon = new_daemon()
    HOSTILE[name](name)
    pid = daemon.start()
    resource.prlimit(pid, resource.RLIMIT_CPU, (15, 15))
    assert name in daemon.error(name, "tree")
    assert daemon.pid == pid and status_bytes(pid, "VmHWM") < 300e6
