"""One request to S3 or to Google's store. Objects are named by their whole URLs."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graftd_daemon.storage.places import is_plain
from graftd_daemon.storage.remote import logins, waits
from graftd_daemon.storage.remote.failures import RefusedError, as_failure, explained, refusal
from graftd_daemon.storage.remote.logins import Login
from graftd_daemon.storage.remote.store import Answer, Store
from graftd_protocol.errors import NotFoundError, SourceChangedError

# Metadata that names an object's content. A version is not known until the object is published.
_MARK = "graftd"
_STAGED = re.compile(r"/\.graftd-[^/]*/(new|old)(?=/)")  # left out of messages
_ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId")
ANY = "*"  # as the version that a write expects


class ChangedError(SourceChangedError):
    """An object is not at the version that a request depends on."""


def changed(url: str) -> ChangedError:
    return ChangedError(
        f"another program wrote {url} during this save, so nothing was changed; your edits are kept"
    )


class Info(NamedTuple):
    url: str
    size: int
    version: str  # S3's ETag, or Google's generation
    mark: str  # what graftd wrote it with, or else its version
    modified: float
    settings: dict[str, Any]  # what a copy keeps, as botocore's parameters

    @property
    def for_successor(self) -> "Info":
        """This with only the settings that new content keeps: those that limit who can read it."""
        return self._replace(settings={n: v for n, v in self.settings.items() if n in _ENCRYPTION})


def _key(url: str) -> str:
    return "".join(url.split("/", 3)[3:])


def _expecting(version: str | None) -> dict[str, str]:
    """The condition of a write. None expects that there is no such object."""
    if version == ANY:
        return {}
    return {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}


def _marked(mark: str, like: Info | None = None) -> dict[str, Any]:
    settings = like.settings if like else {}
    return settings | {"Metadata": settings.get("Metadata", {}) | {_MARK: mark}}


def _body(content: bytes | bytearray) -> dict[str, Any]:
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


class Bucket(Store):
    """One for each bucket in a process. It logs in again when refused, or when settings change."""

    copies_ranges = False  # on the server, into the parts of an upload
    _log_in: Callable[[str], Login]
    _version_header: str
    _version_field: str  # in obstore
    _metadata_prefix: str

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._bucket = name.partition("://")[2]
        self._lock = threading.Lock()
        self._login: Login | None = None
        self._settings: object = None

    def _current(self, refused: Login | None = None) -> Login:
        with self._lock:
            settings = logins.settings_version()
            if self._login is None or self._login is refused or settings != self._settings:
                self._login, self._settings = self._log_in(self._bucket), settings
            return self._login

    async def get(self, name: str, start: int, end: int) -> Answer:
        if not _key(name):
            raise refusal(404)
        if not is_plain(name):  # obstore takes no such key
            return await asyncio.to_thread(self._get_by_client, name, start, end)
        login = self._login
        if login is None or self._settings != logins.settings_version():
            login = await asyncio.to_thread(self._current)
        try:
            return await self._get(login, name, start, end)
        except Exception as error:
            status = as_failure(error).status
            if status == 416 and (info := await asyncio.to_thread(self.info, name)):
                return Answer(start, b"", info.size, info.version, info.mark)
            if status not in (401, 403):
                raise
        return await self._get(await asyncio.to_thread(self._current, login), name, start, end)

    async def _get(self, login: Login, name: str, start: int, end: int) -> Answer:
        found = await login.reader.get_async(_key(name), options={"range": (start, end)})
        meta: Any = found.meta
        mark, first = found.attributes.get(_MARK, ""), found.range[0]
        content = memoryview(await found.buffer_async())
        return Answer(first, content, meta["size"], meta[self._version_field] or "", mark)

    def _get_by_client(self, name: str, start: int, end: int) -> Answer:
        found = self._call("get_object", name, Range=f"bytes={start}-{end - 1}")
        info, size = self._described(name, found), int(found["ContentRange"].rpartition("/")[2])
        return Answer(start, found["Body"].read(), size, info.version, info.mark)

    def _call(self, method: str, url: str, **parameters: Any) -> Any:
        if "Prefix" not in parameters:
            parameters["Key"] = _key(url)
        login = None
        for _ in range(2):
            try:
                login = self._current(refused=login)
                return getattr(login.client, method)(Bucket=self._bucket, **parameters)
            except ImportError:
                raise
            except Exception as error:
                failure = as_failure(error)
            # An answer to HEAD has no body to say that its 400 means an expired token.
            if failure.status not in (400, 401, 403):
                break
        if failure.status in (409, 412):
            raise changed(url)
        raise explained(failure, _STAGED.sub("", url), self.advice)

    def _described(self, url: str, answer: Any) -> Info:
        headers, prefix = answer["ResponseMetadata"]["HTTPHeaders"], self._metadata_prefix
        metadata = {n.removeprefix(prefix): v for n, v in headers.items() if n.startswith(prefix)}
        kept = ("ContentType", "StorageClass", *_ENCRYPTION)
        settings = {name: answer[name] for name in kept if name in answer} | {"Metadata": metadata}
        version, modified = headers[self._version_header], answer["LastModified"].timestamp()
        mark = metadata.get(_MARK, version)
        return Info(url, answer["ContentLength"], version, mark, modified, settings)

    def info(self, url: str) -> Info | None:
        try:
            return self._described(url, self._call("head_object", url))
        except NotFoundError:
            return None

    def infos(self, urls: list[str]) -> list[Info | None]:
        return waits.each(self.info, urls, only_reads=True)

    def files(self, folder: str, is_deep: bool = False) -> list[str]:
        prefix = _key(f"{folder}/")
        names: list[str] = []
        more = {} if is_deep else {"Delimiter": "/"}
        while True:
            page = self._call("list_objects_v2", folder, Prefix=prefix, **more)
            names += [entry["Key"] for entry in page.get("Contents", ())]
            names += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [name[len(prefix) :] for name in names if name[len(prefix) :].strip("/")]
            more["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, info: Info) -> bytes:
        """Fetch the whole of a small object."""
        body = self._call("get_object", info.url, IfMatch=info.version)["Body"]
        try:
            return bytes(body.read())
        except Exception as error:
            raise explained(as_failure(error), info.url, self.advice) from None

    def put(self, url: str, content: bytes, mark: str, expected: str | None) -> None:
        self._call("put_object", url, **_body(content), **_marked(mark), **_expecting(expected))

    def delete(self, url: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call("delete_object", url)

    def purge(self, url: str) -> None:
        """Delete one of graftd's hidden objects, of which a bucket should keep no old version."""
        with contextlib.suppress(NotFoundError, RefusedError):
            if version := self._call("head_object", url).get("VersionId"):
                self._call("delete_object", url, VersionId=version)
                return self.purge(url)
        return self.delete(url)

    def begin_upload(self, url: str, mark: str, like: Info | None = None) -> str:
        return str(self._call("create_multipart_upload", url, **_marked(mark, like))["UploadId"])

    def send_part(self, url: str, upload: str, number: int, content: bytearray) -> str:
        sent = self._call("upload_part", url, UploadId=upload, PartNumber=number, **_body(content))
        return str(sent["ETag"])

    def _source(self, url: str, version: str) -> dict[str, Any]:
        source = {"Bucket": self._bucket, "Key": _key(url)}
        return {"CopySource": source, "CopySourceIfMatch": version}

    def copy_part(
        self, url: str, upload: str, number: int, source: str, version: str, span: range | None
    ) -> str:
        part = {"UploadId": upload, "PartNumber": number, **self._source(source, version)}
        if span:
            part["CopySourceRange"] = f"bytes={span.start}-{span.stop - 1}"
        try:
            copied = self._call("upload_part_copy", url, **part)
        except ChangedError:
            raise changed(source) from None
        return str(copied["CopyPartResult"]["ETag"])

    def complete(self, url: str, upload: str, tags: Sequence[str], expected: str | None) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        listing = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
        self._call("complete_multipart_upload", url, **listing, **_expecting(expected))

    def abort(self, url: str, upload: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call("abort_multipart_upload", url, UploadId=upload)

    def copy(self, source: Info, url: str, mark: str, expected: str | None) -> None:
        """Copy an object in one step. With `copies_ranges`, a large one is copied in parts."""
        raise NotImplementedError


class S3(Bucket):
    advice = "check your AWS credentials and profile"
    copies_ranges = True
    _log_in = staticmethod(logins.s3)
    _version_header, _version_field, _metadata_prefix = "etag", "e_tag", "x-amz-meta-"

    def copy(self, source: Info, url: str, mark: str, expected: str | None) -> None:
        # Many stores that speak S3 ignore a condition on the target of CopyObject.
        body = _body(self.read(source))
        self._call("put_object", url, **body, **_marked(mark, source), **_expecting(expected))


class Google(Bucket):
    advice = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
    _log_in = staticmethod(logins.gcs)
    _version_header, _version_field = "x-goog-generation", "version"
    _metadata_prefix = "x-goog-meta-"

    def copy(self, source: Info, url: str, mark: str, expected: str | None) -> None:
        settings = _marked(mark, source) | self._source(source.url, source.version)
        self._call(
            "copy_object", url, MetadataDirective="REPLACE", **settings, **_expecting(expected)
        )


@functools.cache
def _named(name: str) -> Bucket:
    return S3(name) if name.startswith("s3:") else Google(name)


def bucket_of(url: str) -> Bucket:
    return _named("/".join(url.split("/")[:3]))
