"""The check that the `cluster` extra is installed."""

from importlib.util import find_spec

from graftd_protocol.errors import UsageError


def require_dask() -> None:
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise UsageError("a cluster needs Dask: pip install 'graftd[cluster]'")
