"""Real checkpoints with the values that their own libraries load. Tests skip without them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from graftd_protocol import wire

ROOT = Path(os.environ.get("GRAFTD_CORPUS") or Path(__file__).parents[3] / "shared" / "corpus")


def _all_entries():
    for index in sorted(ROOT.glob("*/expected.json")):
        for name, entry in json.loads(index.read_text("utf-8")).items():
            yield f"{index.parent.name}/{name}", entry


ENTRIES = dict(_all_entries())


def healthy(*formats):
    return [
        n for n, entry in ENTRIES.items() if "error" not in entry and entry["format"] in formats
    ]


def path(name):
    if not ENTRIES:
        pytest.skip("no corpus: set GRAFTD_CORPUS to a folder of reference checkpoints")
    return ROOT / name


def copy(name, folder):
    """A writable copy of a file or folder."""
    source, target = path(name), Path(folder) / Path(name).name
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile)
        for inner, _, _ in os.walk(target):
            os.chmod(inner, 0o755)
    else:
        shutil.copyfile(source, target)
    return target


def expected_digests(name):
    return sorted(
        (json.dumps(t["key"]), t["dtype"], t["shape"], t["sha256"], t.get("dense_sha256"))
        for t in ENTRIES[name]["tensors"]
    )


def digests(hashed):
    """The result of `hash`, in the same form."""
    return sorted(
        (json.dumps(wire.decode(t["key"])), t["dtype"], t["shape"], t["sha256"], t["denseSha256"])
        for t in hashed["tensors"]
    )
