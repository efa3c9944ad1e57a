"""The scheduler file, which says where a cluster is, and the keys beside it that let one in."""

import contextlib
import os
import tempfile
from pathlib import Path

import msgspec
from distributed import Security

from graftd_protocol import locations
from graftd_protocol.errors import ClusterError, ExistsError, from_os_error

_MOST_BYTES = 64 << 20  # Dask's own file lists the workers too


class _Contents(msgspec.Struct):
    address: str


def default_path() -> str:
    return os.path.join(locations.state_folder(), f"cluster-{locations.host()}.json")


def _keys_of(file: str) -> str:
    return file + ".pem"


def address_in(file: str) -> str:
    try:
        with open(file, "rb") as stream:
            return msgspec.json.decode(stream.read(_MOST_BYTES), type=_Contents).address
    except OSError as error:
        raise from_os_error(error, file) from None
    except msgspec.MsgspecError as error:
        raise ClusterError(f"{file} is not a scheduler file: {error}") from None


def security_for(address: str, file: str | None) -> Security:
    """The keys that lie beside a scheduler file, or else those of Dask's own configuration."""
    if not address.startswith("tls://"):
        return Security(require_encryption=False)
    if file and os.path.exists(keys := _keys_of(file)):
        if not os.access(keys, os.R_OK):
            raise ClusterError(f"cannot read {keys}: the cluster is another user's")
        return _mutual(keys)
    security = Security(require_encryption=True)
    if not security.get_tls_config_for_role("client")["ca_file"]:
        place = _keys_of(file) if file else "its scheduler file"
        raise ClusterError(f"there are no keys for {address}; they come with {place}")
    return security


def _mutual(keys: str) -> Security:
    """Every party holds the one key, and trusts nothing but its certificate."""
    roles = ("client", "scheduler", "worker")
    own = {f"tls_{role}_{part}": keys for role in roles for part in ("key", "cert")}
    return Security(require_encryption=True, tls_ca_file=keys, **own)


def _write_private(path: str, content: bytes) -> None:
    try:
        descriptor, temporary = tempfile.mkstemp(prefix=".graftd-", dir=os.path.dirname(path))
        with open(descriptor, "wb") as stream:
            is_private = not os.fstat(descriptor).st_mode & 0o077
            stream.write(content if is_private else b"")
        if not is_private:
            os.unlink(temporary)
            raise ClusterError(f"the disk of {path} lets others read files; choose another place")
        os.replace(temporary, path)
    except OSError as error:
        raise from_os_error(error, path) from None


def new_keys(file: str) -> Security:
    """Make a cluster's keys. Only an earlier cluster's files are ever replaced."""
    if os.path.lexists(file):
        try:
            address_in(file)
        except ClusterError:
            raise ExistsError(f"{file} is there already, and is not a scheduler file") from None
    elif os.path.lexists(_keys_of(file)):
        raise ExistsError(f"{_keys_of(file)} is there already; remove it, or choose another name")
    made = Security.temporary()
    _write_private(_keys_of(file), (made.tls_client_key + made.tls_client_cert).encode())
    return _mutual(_keys_of(file))


def publish(file: str, address: str) -> None:
    _write_private(file, msgspec.json.encode(_Contents(address)))


def withdraw(file: str, address: str | None) -> None:
    """Remove a cluster's two files, unless a later cluster has taken their names."""
    with contextlib.suppress(OSError, ClusterError):
        if not os.path.exists(file) or address_in(file) == address:
            Path(file).unlink(missing_ok=True)
            os.unlink(_keys_of(file))
