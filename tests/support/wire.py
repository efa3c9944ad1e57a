"""A JSON-RPC client that shares no code with graftd's own."""

import json
import socket

import msgpack


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]


def _refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


class RawClient:
    def __init__(self, path, name=None, packed=False):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.socket.settimeout(120)
        self.reader = self.socket.makefile("rb")
        self.packed = packed
        self.events = []
        self.session = None
        self._replies = {}
        self._last_id = 0
        if name:
            self.call("initialize", {"clientInfo": {"name": name}})

    def send_body(self, body):
        kind = b"Content-Type: application/msgpack\r\n" * self.packed
        self.socket.sendall(b"Content-Length: %d\r\n%s\r\n%s" % (len(body), kind, body))

    def send(self, message):
        message = {"jsonrpc": "2.0", **message}
        self.send_body(msgpack.packb(message) if self.packed else json.dumps(message).encode())

    def receive(self):
        """The next message, or None once the daemon has closed the connection."""
        headers = {}
        while (line := self.reader.readline()) not in (b"\r\n", b""):
            name, _, value = line.decode().partition(":")
            headers[name] = value.strip()
        if not line:
            return None
        body = self.reader.read(int(headers["Content-Length"]))
        if headers.get("Content-Type") == "application/msgpack":
            return msgpack.unpackb(body)
        return json.loads(body, parse_constant=_refuse_constant)

    def _take_one(self):
        message = self.receive()
        if message is None:
            raise ConnectionError("the daemon closed the connection")
        if "method" in message:
            self.events.append(message)
        else:
            self._replies[message["id"]] = message

    def request(self, method, params=None):
        self._last_id += 1
        self.send({"id": self._last_id, "method": method, "params": params})
        return self._last_id

    def result(self, identifier):
        while identifier not in self._replies:
            self._take_one()
        reply = self._replies.pop(identifier)
        if "error" in reply:
            raise RpcError(reply["error"])
        return reply["result"]

    def call(self, method, params=None):
        return self.result(self.request(method, params))

    def open(self, file, **params):
        opened = self.call("graftd/open", {"file": str(file), **params})
        self.session = opened["session"]
        return opened

    def start(self, name, /, **params):
        """Send a command in the open session, without waiting for its reply."""
        return self.request(f"graftd/{name}", {"session": self.session, **params})

    def do(self, name, /, **params):
        return self.result(self.start(name, **params))

    def names(self, path="/"):
        return [entry["name"] for entry in self.do("ls", path=path)["entries"]]

    def event(self, method="graftd/didChange"):
        while not (found := [event for event in self.events if event["method"] == method]):
            self._take_one()
        self.events.remove(found[0])
        return found[0]["params"]

    def close(self):
        self.reader.close()
        self.socket.close()
