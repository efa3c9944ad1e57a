"""Web servers on loopback, and settings that keep a daemon's requests there."""

import contextlib
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def name(self):
        return unquote(urlsplit(self.path).path).lstrip("/")

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.received += len(self.body)
        self.server.requests.append((self.path, self.headers))
        with contextlib.suppress(ConnectionError):
            if not self.server.intercept(self):
                self.send_file(self.server.folder / self.name)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def reply(self, status, body=b"", headers=None, cut=None):
        """`cut` drops the connection after that many bytes of the body."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else body
        with self.server.lock:
            self.server.sent += len(body[:cut])
        self.wfile.write(body[:cut])
        self.close_connection |= cut is not None
        return True

    def send_file(self, path, ranges=True, version="ETag", cut=None):
        if not path.is_file():
            return self.reply(404)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            headers = {version: f'"{status.st_mtime_ns}"'} if version else {}
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if not (asked and ranges):
                return self.reply(200, file.read(), headers, cut)
            start, end = int(asked[1]), min(int(asked[2]) + 1, status.st_size)
            if start >= end:
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
            return self.reply(206, os.pread(file.fileno(), end - start, start), headers, cut)

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """Serves a folder by range. `intercept` may answer a request first, and returns if it did."""

    request_queue_size = 128

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), Request)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder, self.requests, self.sent = Path(folder), [], 0
        self.received = 0
        self.lock = threading.Lock()
        self.intercept = lambda _request: False
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # clients hang up on what they do not want

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def loopback_only(server, home):
    """No real credentials, no metadata service, and any other host is asked of `server`."""
    proxies = {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "127.0.0.1"}
    return {
        **{name: "" for name in os.environ if name.startswith(("GOOGLE_", "AWS_CONTAINER_"))},
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "HOME": str(home),
        "NETRC": f"{home}/netrc",
        "FSSPEC_CONFIG_DIR": f"{home}/fsspec",
        "DO_NOT_TRACK": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": f"{home}/aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": f"{home}/aws-credentials",
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": server.host,
        "FSSPEC_GS_TOKEN": "anon",
        "STORAGE_EMULATOR_HOST": server.url,
        "HF_ENDPOINT": server.url,
        "HF_HOME": f"{home}/hub",
        "HF_TOKEN": "hf_dummy_token",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
