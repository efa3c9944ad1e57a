"""Read a text file that the user names."""

import io
import json
import os
import stat

from graftd_protocol.errors import UsageError

MAX_TEXT_BYTES = 16 << 20


def require_regular(file: str) -> None:
    """Refuse a pipe or a device, which the daemon cannot read on a client's behalf."""
    if not stat.S_ISREG(os.stat(file).st_mode):
        raise UsageError(f"{file} is not a regular file")


def read_text(file: str, errors: str = "strict") -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with `\\n` for every line ending."""
    require_regular(file)
    with open(file, "rb") as opened:
        raw = opened.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise UsageError(f"{file} is over the limit of {MAX_TEXT_BYTES:,} bytes")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors).read()
    except UnicodeError as error:
        raise UsageError(f"{file} is not Unicode text ({error}); save it as UTF-8") from None
