"""A URL's name, which sessions, journals and messages use, and its credentials, which stay here."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from graftd_protocol import urls
from graftd_protocol.errors import UsageError

_SCHEMES = {"http": "http", "https": "https", "s3": "s3", "gs": "gs", "gcs": "gs", "hf": "hf"}
# Parameters that sign a request, and do not say which object it is for.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[tesv])|response-content-.*)=|download=(true|1)\Z",
    re.IGNORECASE,
)
# In the scheme, where it stays as names are split and joined: https+0123456789ab://host/file
_QUERY_MARK = re.compile(r"\A(https?)(\+[0-9a-f]{12})(?=://)")


class Credentials(NamedTuple):
    user: str | None = None
    password: str = ""
    query: str = ""


_given: dict[str, Credentials] = {}


def name_of(url: str) -> str:
    """The URL without its credentials, which are remembered until the daemon stops.

    A query may be what tells two objects apart, and may be secret, so a digest stands for it.
    """
    try:
        parts = urlsplit(without_mark(url))
        _ = parts.port
    except ValueError:
        raise UsageError(
            "that URL is malformed; write any / ? # or @ in a password as %2F %3F %23 or %40"
        ) from None
    scheme, host = _SCHEMES.get(parts.scheme), parts.netloc.rpartition("@")[2]
    if scheme is None or not host:
        raise UsageError(
            f"cannot open {urls.without_credentials(url)}: "
            "a URL starts with hf://, s3://, gs://, https:// or http://, and then a name"
        )
    is_web = scheme.startswith("http")
    if not is_web and (parts.query or host != parts.netloc):
        raise UsageError(
            f"a {scheme}:// URL takes no password or query; its credentials come from the "
            "environment and the usual configuration files"
        )
    if not is_web:
        key = parts.path + (f"#{parts.fragment}" if parts.fragment else "")
        return f"{scheme}://{host}{key.rstrip('/')}"
    naming = sorted(part for part in parts.query.split("&") if part and not _SIGNING.match(part))
    if naming:
        scheme += "+" + hashlib.sha256(ascii(naming).encode()).hexdigest()[:12]
    elif mark := _QUERY_MARK.search(url):
        scheme += mark[2]
    name = f"{scheme}://{host}{parts.path or '/'}"
    if parts.query or parts.username is not None:
        user = None if parts.username is None else unquote(parts.username)
        _given[name] = Credentials(user, unquote(parts.password or ""), parts.query)
    return name


def credentials_of(name: str) -> Credentials:
    """The latest that were given, so that opening a newly signed URL renews an expired one."""
    if name not in _given and _QUERY_MARK.search(name):
        raise UsageError(f"the query of {name} is not kept on disk; open the whole URL again")
    return _given.get(name, Credentials())


def has_credentials(name: str) -> bool:
    """Whether the URL came with a password or a query, which no other process is told."""
    return name in _given


def without_mark(name: str) -> str:
    return _QUERY_MARK.sub(r"\1", name)
