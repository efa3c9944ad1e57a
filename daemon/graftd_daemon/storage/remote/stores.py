"""One request to one kind of server. fsspec's own files are not used, as they hide the version.

What the libraries say of a failure is never passed on: it quotes URLs and headers.
"""

import base64
import logging
import netrc
import os
import posixpath
import re
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple, cast
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from fsspec.asyn import get_loop, sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from graftd_daemon.storage.remote import addresses

MOST_WITHOUT_RANGES = 8 << 20
_STALL_SECONDS = 30
_RANGE = re.compile(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)")
_REDIRECTS = (301, 302, 303, 307, 308)

for _library in ("aiobotocore", "botocore", "gcsfs", "google", "httpx", "httpx2", "s3fs"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)


class Answer(NamedTuple):
    start: int
    content: bytes
    size: int  # of the whole object
    version: str  # empty if the server gives none


class FailureError(Exception):
    """`status` is as in HTTP. `passing` failures are worth another try."""

    def __init__(self, reason: str, status: int = 0, passing: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.passing = passing


def _refusal(status: int) -> FailureError:
    passing = status in (408, 429) or status >= 500
    return FailureError(f"the server answered with status {status}", status, passing)


def as_failure(error: BaseException) -> FailureError:
    if isinstance(error, FailureError):
        return error
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "code", None))
    if isinstance(error, FileNotFoundError):
        return _refusal(404)
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return _refusal(403)
    if isinstance(status, int) and status >= 400:
        return _refusal(status)
    kind = type(error).__name__
    if isinstance(error, ssl.SSLCertVerificationError) or "SSL" in kind:
        return FailureError("its TLS certificate is not trusted; SSL_CERT_FILE names your own CA")
    if re.search("Credential|Token|Profile|Refresh", kind):
        return FailureError(f"the credentials could not be used ({kind})", 401)
    if isinstance(error, ValueError | NotImplementedError) or "Validation" in kind:
        return FailureError(f"the URL, or a setting for it, is not valid ({kind})")
    return FailureError(f"the connection failed ({kind})", passing=True)


def _ranged(stated: str, content: bytes, version: str) -> Answer:
    match = _RANGE.fullmatch(stated)
    if match is None or int(match[2]) + 1 - int(match[1]) != len(content):
        raise FailureError("the server's answer was not the range that it stated", passing=True)
    return Answer(int(match[1]), content, int(match[3]), version)


async def _at_most(body: Any, limit: int) -> bytes:
    """More than `limit` bytes only if the body is longer, which is then not read to its end."""
    pieces, count = [], 0
    while count <= limit and (piece := await body.read(limit + 1 - count)):
        pieces.append(piece)
        count += len(piece)
    return b"".join(pieces)


class Store:
    """Made for one opening of one checkpoint, whose name it is given."""

    advice = ""  # for a refusal

    def __init__(self, name: str) -> None:
        self.name = name

    async def get(self, name: str, start: int, end: int) -> Answer:
        raise NotImplementedError

    def files(self, folder: str) -> list[str] | None:
        """A folder's names, with a / after each folder's. None if the server cannot say."""
        return None

    def has_moved(self) -> bool | None:
        """Whether the name now means another snapshot. None if it has no snapshots."""
        return None


def _listed(system: Any, folder: str) -> list[str]:
    found = system.ls(folder, detail=True, refresh=True)
    names = ((posixpath.basename(entry["name"]), entry["type"] != "file") for entry in found)
    return [f"{name}/" if is_folder else name for name, is_folder in names if name]


def _login_for(host: str) -> tuple[str | None, str]:
    try:
        found = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        found = None
    return (found[0], found[2]) if found else (None, "")


def _proxy_for(url: URL) -> str | None:
    proxy = getproxies().get(url.scheme)
    return None if not proxy or proxy_bypass(url.host or "") else proxy


class Web(Store):
    advice = "check the URL's password or signature, or ~/.netrc"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # aiohttp's own use of ~/.netrc fails any request that has a token, so it is done here.
        self._system = HTTPFileSystem(client_kwargs={"auto_decompress": False})
        self._targets: dict[str, URL] = {}

    def address(self, name: str) -> tuple[URL, dict[str, str]]:
        user, password, query = addresses.credentials_of(self.name)
        # A signature covers the exact spelling, so only what cannot be sent is escaped.
        text = quote(
            addresses.without_mark(name) + (f"?{query}" if query else ""), "%/:?=&+~@!$,;*'()[]"
        )
        url = URL(text, encoded=True)
        if user is None:
            user, password = _login_for(url.host or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        return url, {} if user is None else {"Authorization": f"Basic {token}"}

    async def get(self, name: str, start: int, end: int) -> Answer:
        home, secret = self.address(name)
        # Going straight to where it was last sent halves the requests, until that link expires.
        url = self._targets.pop(name, home)
        is_shortcut = url is not home
        session = await self._system.set_session()
        timeout = aiohttp.ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
        for _ in range(12):
            headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            if secret and url.origin() == home.origin():
                headers |= secret
            async with session.get(
                url, headers=headers, allow_redirects=False, proxy=_proxy_for(url), timeout=timeout
            ) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"], encoded=True))
                elif response.status >= 400 and is_shortcut:
                    url, is_shortcut = home, False
                else:
                    answer = await self._answer(response, end - start)
                    if url.origin() != home.origin() and end - start > 1:
                        self._targets[name] = url
                    return answer
        raise FailureError("the server redirects without end")

    async def _answer(self, response: aiohttp.ClientResponse, count: int) -> Answer:
        headers: Mapping[str, str] = response.headers
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        if response.status not in (200, 206):
            raise _refusal(response.status)
        if headers.get("Content-Encoding", "identity") != "identity":
            raise FailureError("the server sends it compressed; download the file, and open that")
        if response.status == 206:
            content = await _at_most(response.content, count)
            return _ranged(headers.get("Content-Range", ""), content, version)
        if (response.content_length or 0) <= MOST_WITHOUT_RANGES:
            content = await _at_most(response.content, MOST_WITHOUT_RANGES)
            if len(content) <= MOST_WITHOUT_RANGES:
                return Answer(0, content, len(content), version)
        raise FailureError(
            "the server does not take range requests; download the file, and open that"
        )


class Hub(Web):
    """All files come from the commit that the revision meant when it was opened."""

    advice = "log in with `hf auth login` or HF_TOKEN, and accept the model's terms if it is gated"

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfFileSystem

        super().__init__(name)
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL + 1)
        self._hub = HfFileSystem(skip_instance_cache=True)
        if name.startswith("hf://buckets/"):
            raise FailureError("graftd reads the Hub's repositories, and not its buckets")
        self._place = cast(Any, self._hub.resolve_path(name))
        self._path = self._place.path_in_repo
        self._top = name.removesuffix(self._path).rstrip("/")
        self._repository = {"repo_id": self._place.repo_id, "repo_type": self._place.repo_type}
        self._commit = self._latest()

    def _latest(self) -> str:
        from huggingface_hub import HfApi

        revision = self._place.revision
        found = HfApi().repo_info(**self._repository, revision=revision, timeout=_STALL_SECONDS)
        return str(found.sha)

    async def get(self, name: str, start: int, end: int) -> Answer:
        """A mirror may give no version, and a commit's files need none."""
        answer = await super().get(name, start, end)
        return answer._replace(version=answer.version or self._commit)

    def has_moved(self) -> bool:
        return self._latest() != self._commit

    def address(self, name: str) -> tuple[URL, dict[str, str]]:
        from huggingface_hub import get_token, hf_hub_url

        path = name.removeprefix(self._top).lstrip("/")
        if not path:
            raise _refusal(404)
        url = hf_hub_url(filename=path, revision=self._commit, **self._repository)
        token = get_token()
        return URL(url, encoded=True), {"Authorization": f"Bearer {token}"} if token else {}

    def files(self, folder: str) -> list[str]:
        kind, repository = self._place.repo_type, self._place.repo_id
        top = repository if kind == "model" else f"{kind}s/{repository}"
        return _listed(self._hub, f"{top}@{self._commit}{folder.removeprefix(self._top)}")


class S3(Store):
    advice = "check your AWS credentials and profile"

    def __init__(self, name: str) -> None:
        from s3fs import S3FileSystem

        super().__init__(name)
        self._system = S3FileSystem()
        sync(get_loop(), self._system.set_session)
        if not self._system.anon and not sync(get_loop(), self._system.session.get_credentials):
            S3FileSystem.clear_instance_cache()  # look again next time: the user may log in
            self._system = S3FileSystem(anon=True)

    async def get(self, name: str, start: int, end: int) -> Answer:
        bucket, _, key = name.removeprefix("s3://").partition("/")
        if not key:
            raise _refusal(404)
        span, system = f"bytes={start}-{end - 1}", self._system
        try:
            response = await system._call_s3(
                "get_object", Bucket=bucket, Key=key, Range=span, **system.req_kw
            )
        except OSError as error:
            details = getattr(error.__cause__, "response", None) or {}
            status = details.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if isinstance(error, PermissionError):
                type(system).clear_instance_cache()
            elif status:
                raise _refusal(status) from None
            raise
        try:
            content = await _at_most(response["Body"], end - start)
        finally:
            response["Body"].close()
        return _ranged(response.get("ContentRange", ""), content, response.get("ETag", ""))

    def files(self, folder: str) -> list[str]:
        return _listed(self._system, folder)


class Google(Store):
    advice = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"

    def __init__(self, name: str) -> None:
        from gcsfs.core import GCSFileSystem

        super().__init__(name)
        self._system = GCSFileSystem(skip_instance_cache=True)

    async def get(self, name: str, start: int, end: int) -> Answer:
        bucket, _, key = name.removeprefix("gs://").partition("/")
        if not key:
            raise _refusal(404)
        span = {"Range": f"bytes={start}-{end - 1}"}
        headers, content = await self._system._call(
            "GET", self._system.url(f"{bucket}/{key}"), headers=span
        )
        version = headers.get("X-Goog-Generation") or headers.get("ETag", "")
        if "Content-Range" not in headers:
            return Answer(0, content, len(content), version)
        return _ranged(headers["Content-Range"], content, version)

    def files(self, folder: str) -> list[str]:
        return _listed(self._system, folder)


def kind_of(name: str) -> type[Store]:
    return {"hf": Hub, "s3": S3, "gs": Google}.get(name.partition(":")[0], Web)
