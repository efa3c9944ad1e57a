"""The cluster's settings, which come from the environment."""

import os

from graftd_protocol.errors import UsageError
from graftd_protocol.units import parse_size


def min_bytes() -> int:
    """Work of this many bytes or fewer is quicker on the daemon's own threads."""
    return parse_size(os.environ.get("GRAFTD_CLUSTER_MIN_BYTES") or "1GB")


def patience() -> float:
    """The seconds for which a worker or the scheduler may be silent."""
    text = os.environ.get("GRAFTD_CLUSTER_TIMEOUT") or "15"
    if not text.isdecimal() or not int(text):
        raise UsageError(f"GRAFTD_CLUSTER_TIMEOUT is {text!r}, and must be a number of seconds")
    return float(text)
