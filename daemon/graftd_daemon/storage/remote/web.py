"""One request to a web server or the Hub. What comes back has the object's version."""

import asyncio
import base64
import functools
import logging
import netrc
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, cast
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from graftd_daemon.storage.remote import addresses
from graftd_daemon.storage.remote.failures import FailureError, refusal
from graftd_daemon.storage.remote.store import STALL_SECONDS, Answer, Store

MOST_WITHOUT_RANGES = 8 << 20
_RANGE = re.compile(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)")
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 12
_SMALL_BYTES = 1 << 20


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


def _login_for(host: str) -> tuple[str | None, str]:
    try:
        found = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        found = None
    return (found[0], found[2]) if found else (None, "")


def _proxy_for(url: URL) -> str | None:
    proxy = getproxies().get(url.scheme)
    return None if not proxy or proxy_bypass(url.host or "") else proxy


@functools.cache
def _session() -> aiohttp.ClientSession:
    # aiohttp's own use of ~/.netrc fails any request that has a token, so `Web` does that.
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return aiohttp.ClientSession(auto_decompress=False, timeout=timeout)


def _next_url(response: aiohttp.ClientResponse, url: URL) -> URL | None:
    if response.status in _REDIRECTS and "Location" in response.headers:
        return url.join(URL(response.headers["Location"], encoded=True))
    return None


class Web(Store):
    advice = "check the URL's password or signature, or ~/.netrc"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._links: dict[str, URL] = {}  # where each file was last found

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

    def _request(
        self, name: str, url: URL, span: range | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        home, secret = self.address(name)
        headers = {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        if url.origin() == home.origin():
            headers |= secret
        return _session().get(url, headers=headers, allow_redirects=False, proxy=_proxy_for(url))

    async def _follow(self, name: str, url: URL, span: range) -> tuple[Answer, URL]:
        """Fetch a range, and say where the redirects led."""
        for _ in range(_MOST_REDIRECTS):
            async with self._request(name, url, span) as response:
                if (target := _next_url(response, url)) is None:
                    return await self._answer(response, len(span)), url
            url = target
        raise FailureError("the server redirects without end")

    async def _by_link(self, name: str, span: range) -> Answer | None:
        """Go straight to where a file was last found. None if that link no longer works."""
        if (link := self._links.get(name)) is None:
            return None
        try:
            return (await self._follow(name, link, span))[0]
        except FailureError as failure:
            if failure.status < 400 or failure.passing:
                raise
        if self._links.get(name) is link:  # another request may have renewed it
            del self._links[name]
        return None

    async def get(self, name: str, start: int, end: int) -> Answer:
        span = range(start, end)
        # One byte is asked for to see if the file has changed, which an old link would hide.
        if len(span) > 1 and (answer := await self._by_link(name, span)):
            return answer
        home = self.address(name)[0]
        answer, url = await self._follow(name, home, span)
        if url.origin() != home.origin():
            self._links[name] = url
        return answer

    async def _answer(self, response: aiohttp.ClientResponse, count: int) -> Answer:
        headers: Mapping[str, str] = response.headers
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        if response.status not in (200, 206):
            raise refusal(response.status, headers)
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
        self._resolving: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _latest(self) -> str:
        from huggingface_hub import HfApi

        revision = self._place.revision
        found = HfApi().repo_info(**self._repository, revision=revision, timeout=STALL_SECONDS)
        return str(found.sha)

    async def _resolve(self, name: str) -> Answer | None:
        """Find a file's link, or get a small file whole.

        No range is asked for, since the link would then serve only that one.
        """
        url = home = self.address(name)[0]
        for _ in range(_MOST_REDIRECTS):
            async with self._request(name, url, None) as response:
                target = _next_url(response, url)
                if target is None and response.status >= 400:
                    raise refusal(response.status, response.headers)
                if target is None and 0 < (response.content_length or 0) <= _SMALL_BYTES:
                    return await self._answer(response, 0)
            url = target or url
            if target is None or url.origin() != home.origin():
                self._links[name] = url
                return None
        raise FailureError("the server redirects without end")

    async def get(self, name: str, start: int, end: int) -> Answer:
        answer = await self._by_link(name, span := range(start, end))
        if answer is None:
            async with self._resolving[name]:
                answer = None if name in self._links else await self._resolve(name)
                link = self._links.get(name)
            if answer is None:
                assert link is not None
                answer = (await self._follow(name, link, span))[0]
        # A mirror may give no version, and a commit's files need none.
        return answer._replace(version=answer.version or self._commit)

    def has_moved(self) -> bool:
        return self._latest() != self._commit

    def address(self, name: str) -> tuple[URL, dict[str, str]]:
        from huggingface_hub import get_token, hf_hub_url

        path = name.removeprefix(self._top).lstrip("/")
        if not path:
            raise refusal(404)
        url = hf_hub_url(filename=path, revision=self._commit, **self._repository)
        token = get_token()
        return URL(url, encoded=True), {"Authorization": f"Bearer {token}"} if token else {}

    def files(self, folder: str) -> list[str]:
        kind, repository = self._place.repo_type, self._place.repo_id
        top = repository if kind == "model" else f"{kind}s/{repository}"
        path = f"{top}@{self._commit}{folder.removeprefix(self._top)}"
        found: Any = self._hub.ls(path, detail=True, refresh=True)
        names = ((posixpath.basename(entry["name"]), entry["type"] != "file") for entry in found)
        return [f"{name}/" if is_folder else name for name, is_folder in names if name]
