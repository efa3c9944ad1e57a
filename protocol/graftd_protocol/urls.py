"""URLs of remote checkpoints, which may carry credentials that must not be shown or stored."""

import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# Up to the last @ of the host's part; or further, if a password has a slash in it.
_USER = re.compile(r"(?<=://)(?:[^\s/?:\[\\]*:(?!:|[0-9]*[/\s?\\])[^\s]*|[^\s/?]*)@")
# A word's `?` may be escaped, and `::` starts a path inside the checkpoint.
_QUERY = re.compile(r"(://[^\s?]*?)\\?\?(?:(?!::)[^\s'\"])*")


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_bucket(name: str) -> bool:
    """Whether a canonical name is in an object store, where graftd can also write."""
    return name.startswith(("s3://", "gs://"))


def without_credentials(text: str) -> str:
    """Take the user, password and query out of every URL in a text."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text
