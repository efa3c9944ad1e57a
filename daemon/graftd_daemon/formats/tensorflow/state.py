"""The `checkpoint` file, which lists a folder's checkpoints and says which is the latest."""

import os
import re
import time

NAME = "checkpoint"
_LATEST = re.compile(rb'^model_checkpoint_path:\s*"(.*)"[ \t\r]*$\n?', re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_MOST_BYTES = 4 << 20


def read(folder: str) -> bytes:
    path = os.path.join(folder, NAME)
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _MOST_BYTES:
            return b""
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def latest(folder: str) -> str | None:
    match = _LATEST.search(read(folder))
    if match is None:
        return None
    raw = _ESCAPE.sub(lambda m: bytes((int(m[1], 8),)) if len(m[1]) == 3 else m[1], match[1])
    return os.fsdecode(raw).replace("\0", "")


def _escaped(name: str) -> bytes:
    return re.sub(rb"""[^ -~]|["'\\]""", lambda m: b"\\%03o" % m[0][0], os.fsencode(name))


def naming(text: bytes, name: str, as_latest: bool) -> bytes:
    """The state after a save of the prefix `name`. Other checkpoints stay listed."""
    spelled = _escaped(name)
    own = rb'(["/]%s)' % re.escape(spelled)
    text = re.sub(own + rb'-\?{5}-of-[0-9]{5}"', rb'\1"', text)  # it was a sharded V1 checkpoint
    if not as_latest:
        return text
    rest = _LATEST.sub(b"", text).rstrip(b"\n")
    lines = [b'model_checkpoint_path: "%s"' % spelled, rest]
    if not re.search(own + b'"', rest):
        lines.append(b'all_model_checkpoint_paths: "%s"' % spelled)
        if b"all_model_checkpoint_timestamps" in rest:
            lines.append(b"all_model_checkpoint_timestamps: %f" % time.time())
    return b"".join(line + b"\n" for line in lines if line)
