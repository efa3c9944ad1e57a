"""Object stores on loopback: a real MinIO, and a stand-in for Google's XML API.

Each has one bucket. `settings` point a daemon at `front`, which counts bytes, and where a test's
`meddle` sees each request first and may answer it.
"""

import base64
import contextlib
import hashlib
import http.client
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from email.utils import formatdate
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import botocore.session

from support.daemons import wait_until
from support.servers import WebServer, loopback_only


class Store:
    def __init__(self, home):
        self.home = Path(home)
        self.front = WebServer(home)
        self.front.intercept = lambda request: self.meddle(request) or self.answer(request)
        self.meddle = lambda _request: False
        self.settings = loopback_only(self.front, home)

    def upload(self, folder, prefix):
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def contents(self, prefix):
        """Every object below a prefix, hidden ones included."""
        return {key.removeprefix(f"{prefix}/"): self.get(key) for key in self.keys(f"{prefix}/")}

    def download(self, prefix, folder):
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in self.contents(prefix).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return folder

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.front.__exit__()


class Minio(Store):
    url = "s3://bucket"

    def __init__(self, home):
        super().__init__(home)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        key, secret = self.settings["AWS_ACCESS_KEY_ID"], self.settings["AWS_SECRET_ACCESS_KEY"]
        own = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        own["MINIO_KMS_SECRET_KEY"] = f"dummy:{base64.b64encode(bytes(32)).decode()}"
        self._process = subprocess.Popen(
            [shutil.which("minio"), "server", "--quiet", "--address", self.host, f"{home}/data"],
            env={"HOME": str(home), "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, **own},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._begun = set()
        with mock.patch.dict(os.environ, self.settings):
            self.client = botocore.session.Session().create_client(
                "s3",
                "us-east-1",
                endpoint_url=f"http://{self.host}",
                aws_access_key_id=key,
                aws_secret_access_key=secret,
                config=botocore.config.Config(proxies={}),
            )
        wait_until(self._make_bucket, 120)

    def _make_bucket(self):
        errors = botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
        with contextlib.suppress(*errors):
            return self.client.create_bucket(Bucket="bucket")

    def forward(self, request):
        if request.path.endswith("?uploads"):
            self._begun.add(request.name.partition("/")[2])
        with contextlib.closing(http.client.HTTPConnection(self.host)) as connection:
            connection.request(request.command, request.path, request.body, dict(request.headers))
            response = connection.getresponse()
            framing = ("transfer-encoding", "connection", "date", "server")
            headers = {n: v for n, v in response.getheaders() if n.lower() not in framing}
            return response.status, response.read(), headers

    def answer(self, request):
        return request.reply(*self.forward(request))

    def put(self, key, content):
        self.client.put_object(Bucket="bucket", Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def keys(self, prefix):
        page = self.client.list_objects_v2(Bucket="bucket", Prefix=prefix)
        return [entry["Key"] for entry in page.get("Contents", ())]

    def open_uploads(self):
        """MinIO lists uploads only by their whole key, so it is asked for each that had one."""
        listing = self.client.list_multipart_uploads
        self._begun = {k for k in self._begun if listing(Bucket="bucket", Prefix=k).get("Uploads")}
        return sorted(self._begun)

    def __exit__(self, *_):
        super().__exit__()
        self._process.kill()
        self._process.wait()


class _Object(NamedTuple):
    content: bytes
    generation: int
    metadata: dict


def _xml(root, inner):
    return f'<?xml version="1.0" encoding="UTF-8"?><{root}>{inner}</{root}>'.encode()


def _error(status, code):
    return status, _xml("Error", f"<Code>{code}</Code>"), {}


def _tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class Google(Store):
    """Like the service, it takes no condition on a multipart upload, and copies no ranges."""

    url = "gs://bucket"
    _PAGE = 5

    def __init__(self, home):
        from cryptography.hazmat.primitives import serialization as pem
        from cryptography.hazmat.primitives.asymmetric import rsa

        super().__init__(home)
        self.token = "first-token"
        self._objects, self._uploads, self._numbers = {}, {}, itertools.count(1000)
        self._lock = threading.Lock()
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
        )
        account = {"type": "service_account", "project_id": "test", "private_key": key.decode()}
        account |= {"client_email": "me@test.invalid", "token_uri": f"{self.front.url}/token"}
        (file := self.home / "account.json").write_text(json.dumps(account))
        self.settings |= {"GOOGLE_APPLICATION_CREDENTIALS": os.fspath(file), "FSSPEC_GS_TOKEN": ""}

    def put(self, key, content, metadata=None):
        self._objects[key] = _Object(content, next(self._numbers), metadata or {})

    def get(self, key):
        return self._objects[key].content

    def keys(self, prefix):
        return sorted(key for key in list(self._objects) if key.startswith(prefix))

    def open_uploads(self):
        return sorted(key for key, _, _ in self._uploads.values())

    def answer(self, request):
        return request.reply(*self.forward(request))

    def forward(self, request):
        headers, (bucket, _, key) = request.headers, request.name.partition("/")
        if request.name == "token":
            return 200, json.dumps({"access_token": self.token, "expires_in": 3600}).encode(), {}
        if headers["Authorization"] != f"Bearer {self.token}":
            return _error(401, "AuthenticationRequired")
        if any(name.lower().startswith(("x-amz-", "if-")) for name in headers):
            return _error(400, "ExcessHeaderValues")
        if headers["Content-MD5"] not in (
            None,
            base64.b64encode(hashlib.md5(request.body).digest()).decode(),
        ):
            return _error(400, "BadDigest")
        if bucket != "bucket":
            return _error(404, "NoSuchBucket")
        query = dict(parse_qsl(urlsplit(request.path).query, keep_blank_values=True))
        metadata = {n: v for n, v in headers.items() if n.startswith("x-goog-meta-")}
        with self._lock:
            if "uploads" in query or "uploadId" in query:
                return self._multipart(request, key, query, metadata)
            if request.command == "PUT":
                return self._write(request, key, metadata)
            if not key:
                return self._list(query)
            if key not in self._objects:
                return _error(404, "NoSuchKey")
            if request.command == "DELETE":
                del self._objects[key]
                return 204, b"", {}
            return self._read(request, self._objects[key])

    def _is_at(self, key, generation):
        now = self._objects[key].generation if key in self._objects else 0
        return generation in (None, str(now))

    def _read(self, request, found):
        if request.headers["x-goog-if-generation-match"] not in (None, str(found.generation)):
            return _error(412, "PreconditionFailed")
        headers = {"x-goog-generation": found.generation, "ETag": '"not a version"'}
        headers |= {"Last-Modified": formatdate(usegmt=True), **found.metadata}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            return 200, found.content, headers
        start, size = int(asked[1]), len(found.content)
        if not (part := found.content[start : int(asked[2]) + 1]):
            return _error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{size}"
        return 206, part, headers

    def _write(self, request, key, metadata):
        headers, content = request.headers, request.body
        if not self._is_at(key, headers["x-goog-if-generation-match"]):
            return _error(412, "PreconditionFailed")
        if source := unquote(headers.get("x-goog-copy-source", "")).partition("/")[2]:
            if not self._is_at(source, headers["x-goog-copy-source-if-generation-match"]):
                return _error(412, "PreconditionFailed")
            content = self.get(source)
        self.put(key, content, metadata)
        return 200, _xml("CopyObjectResult", "") if source else b"", {"ETag": _tag(content)}

    def _multipart(self, request, key, query, metadata):
        if any(name.startswith(("x-goog-if-", "x-goog-copy-")) for name in request.headers):
            return _error(400, "NotImplemented")
        if "uploads" in query:
            self._uploads[upload := str(next(self._numbers))] = key, metadata, {}
            return 200, _xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>"), {}
        if query["uploadId"] not in self._uploads:
            return _error(404, "NoSuchUpload")
        _, metadata, parts = self._uploads[query["uploadId"]]
        if request.command == "PUT":
            parts[int(query["partNumber"])] = request.body
            return 200, b"", {"ETag": _tag(request.body)}
        if request.command == "POST":
            chosen = [parts[int(n)] for n in re.findall(rb"<PartNumber>(\d+)", request.body)]
            if any(len(part) < 5 << 20 for part in chosen[:-1]):
                return _error(400, "EntityTooSmall")
            self.put(key, b"".join(chosen), metadata)
        del self._uploads[query["uploadId"]]
        return 200, _xml("CompleteMultipartUploadResult", ""), {}

    def _list(self, query):
        prefix, names = query.get("prefix", ""), self.keys(query.get("prefix", ""))
        if "delimiter" in query:
            names = {prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names}
        names = sorted(name for name in names if name > query.get("continuation-token", ""))
        page, inner = names[: self._PAGE], ""
        for name in page:
            is_folder = name.endswith("/") and name != prefix
            outer, field = ("CommonPrefixes", "Prefix") if is_folder else ("Contents", "Key")
            inner += f"<{outer}><{field}>{escape(name)}</{field}></{outer}>"
        if page != names:
            inner += "<IsTruncated>true</IsTruncated>"
            inner += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        return 200, _xml("ListBucketResult", inner), {}
