"""Every method of the OpenRPC document, with every parameter malformed in turn.

The answer is a result or a clear error, never an internal one, and the daemon stays up.
"""

import base64
import random
import resource
from pathlib import Path

import msgpack
import pytest

from graftd import InternalError
from graftd_protocol.table import Table
from support import specimens
from support.fuzzing import ROUNDS
from support.wire import RpcError

METHODS = [m for m in Table.load().document["methods"] if m["name"].startswith("graftd/")]
FILE_WORDS = ("file", "named file", "checkpoint")

INTEGERS = [0, 1, -1, 2, 65, 2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.5, -0.0, 5e-324, 1.7e308, -1.7e308, float("nan"), float("inf"), float("-inf")]
NAMES = ["", " ", "\0", "a\0b", "\ud800", "\udcff", "\n", "é", "x" * 300, "x" * 70_000]
TEXTS = [
    *NAMES,
    *["\\", "*", "..", "{", "{1..999999999999}", "(", "[", "[]", "[,]", "[::0]", "[...,...]"],
    *["²", "٣", "-1", "0", "1e999", "nan", "inf", "1e999GB", "nanMB", "9" * 20, "9" * 5000],
    *["0x" + "f" * 5000, "[" * 300 + "]" * 300, "-" * 9000 + "1", "(" * 9000, "{[]: 1}", "1j"],
    *["cuda:" + "9" * 30, "=", "a=", "a:²", "a:" + "9" * 20, "\\9", "\\g<", "a{99999999999}"],
]
SUFFIXES = ["/", "/\0", "/\ud800", "[²]", f"[{'9' * 20}]", f"[::{'9' * 20}]", f"[{'9' * 5000}]"]
KINDS = ["float", "int", "bytes", "str", "tuple", "complex", "dict", "other", None, []]
BODIES = [None, 1, "", "zz", "ff", "0x" + "f" * 5000, [], [1], [1, 2, 3], [[[], 1]], {}, 10**400]
TAGGED = [{"$type": kind, "value": body} for kind in KINDS for body in BODIES]
WRONG = [None, True, 1, 1.5, "x", [], [None], [[]], {}, {"a": 1}, b"\xff", {1: 2}]

# For each specimen, a tensor and what the required parameters are when they are well formed.
TENSORS = {"zip.pt": "/model/classifier/weight", "m.onnx": "/w", "m.pb": "/fc/w"}
SOUND = {"dtype": "float16", "shape": [-1], "regex": "w", "replacement": "v", "data": b"1234"}


def _nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def _options(schema):
    return schema.get("anyOf", [schema])


class Values:
    """Sound and odd values for a parameter. Every file that they name is in the test's folder."""

    def __init__(self, name):
        self.file, self.tensor = str(Path(name).absolute()), TENSORS[name]
        self.out = str(Path("out").absolute())

    def is_file(self, parameter):
        word = parameter.get("x-cli", {}).get("word")
        return word in FILE_WORDS or parameter["name"] == "file"

    def sound(self, parameter, schema=None):
        name, schema = parameter["name"], _options(schema or parameter["schema"])[0]
        if name in SOUND:
            return SOUND[name]
        if schema.get("type") == "array":
            return [self.sound(parameter, schema.get("items", {"type": "integer"}))]
        if schema.get("type") != "string":
            return 1
        if self.is_file(parameter):
            return f"{self.out}/x.pt" if name in ("destination", "logdir") else self.file
        return "/new" if name.startswith("destination") else self.tensor

    def odd(self, parameter, schema):
        values = []
        for option in _options(schema):
            kind = option.get("type")
            if kind == "array":
                items = self.odd(parameter, option.get("items", {"type": "integer"}))
                values += [[item] * count for item in items for count in (1, 2)]
                values += [items[:1] * 100]
            elif kind == "string" and self.is_file(parameter):
                values += [f"{self.out}/{n}{end}" for n in NAMES for end in (".pt", ".png", "/")]
                values += [self.out, f"{self.file}/x", f"{self.file}::\0", f"{self.file}::/[²]"]
            elif kind == "string":
                values += TEXTS
                is_path = parameter.get("x-cli", {"word": "path"})["word"] == "path"
                values += [self.tensor + end for end in SUFFIXES if is_path]
            elif kind in ("integer", "number"):
                values += [*INTEGERS, 10**30, 10**400, *FLOATS]
            elif kind == "boolean":
                values += [True, False]
            elif "enum" in option:
                values += option["enum"]
            elif kind is None:
                values += [msgpack.ExtType(5, b"x"), msgpack.Timestamp(1), {(1, 2): 3}, b"\xff"]
                values += [*TEXTS, *INTEGERS, *FLOATS, *TAGGED, _nested(150), _nested(400)]
        return values


def _cases(method, values, chance):
    """Each odd value by itself among sound ones, and then some together."""
    parameters = [p for p in method["params"] if p["name"] != "session"]
    wanted = ("path", "file", "value")
    sound = {p["name"]: values.sound(p) for p in parameters if p["required"] or p["name"] in wanted}
    odd = {p["name"]: values.odd(p, p["schema"]) for p in parameters}
    yield sound
    for parameter in parameters:
        name = parameter["name"]
        wrong = [value for value in WRONG if value != "x" or not values.is_file(parameter)]
        yield {key: value for key, value in sound.items() if key != name}
        for value in odd[name] + chance.sample(wrong, 3):
            yield sound | {name: value}
    for _ in range(ROUNDS // 5 if len(odd) > 1 else 0):
        names = chance.sample(sorted(odd), chance.randint(2, min(len(odd), 3)))
        yield sound | {name: chance.choice(odd[name]) for name in names}


def _send(client, method, params, chance):
    """Send in either encoding, or in JSON if msgpack cannot hold a value."""
    client.packed = chance.random() < 0.5
    if not client.packed and isinstance(params.get("data"), bytes):
        params = params | {"data": base64.b64encode(params["data"]).decode()}
    try:
        return client.request(method, params)
    except (TypeError, ValueError, OverflowError):
        client.packed = not client.packed
    try:
        return client.request(method, params)
    except (TypeError, ValueError, OverflowError):
        return None


@pytest.mark.parametrize("name", TENSORS)
def test_no_parameter_reaches_a_bug(new_daemon, name):
    daemon, chance, values = new_daemon(), random.Random(name), Values(name)
    Path("out").mkdir()
    original, pid = Path(specimens.write(name)).read_bytes(), daemon.start()
    resource.prlimit(pid, resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 28, 1 << 28))
    bugs, answered, refused = {}, 0, 0
    for method in METHODS:
        is_for_graphs = method["x-group"] == "Graphs"
        if method["name"] == "graftd/daemonStop" or is_for_graphs == (name == "zip.pt"):
            continue
        client, is_spoiled = daemon.connect(), True
        takes_session = any(p["name"] == "session" for p in method["params"])
        for params in _cases(method, values, chance):
            if method["name"] == "graftd/compare":  # with no other graph, no runtime is started
                params = params | {"other": f"{values.out}/absent"}
            if is_spoiled:
                client.close()
                Path(name).write_bytes(original)
                client = daemon.connect()
                client.open(values.file, private=True)
            session = {"session": client.session} if takes_session else {}
            is_spoiled = False
            if (sent := _send(client, method["name"], session | params, chance)) is None:
                continue
            try:
                client.result(sent)
                answered += 1
                is_spoiled = method["x-kind"] in ("edit", "control")
                if method["x-kind"] == "edit":  # what it made can be shown
                    client.do("find", long=True)
                    client.do("log")
            except RpcError as error:
                refused += 1
                if error.code == InternalError.code or "out of memory" in str(error):
                    bugs.setdefault((method["name"], str(error)[:90]), ascii(params)[:300])
        client.close()
    assert not bugs, "\n".join(f"{bug}: {params}" for bug, params in bugs.items())
    assert answered > 20 and refused > 200 and daemon.pid == pid


def test_no_envelope_reaches_a_bug(new_daemon):
    """Ids, tokens, names of methods and of parameters, and what `initialize` takes."""
    daemon, chance = new_daemon(), random.Random(0)
    client = daemon.connect()
    session = client.open(Path(specimens.write("m.npy")).absolute())["session"]
    extras = [10**400, msgpack.ExtType(5, b"x"), msgpack.Timestamp(1), _nested(400)]
    for odd in [*WRONG, *NAMES, *INTEGERS, *FLOATS, *extras]:
        name = odd if isinstance(odd, str | bytes | int | float) else "x"
        messages = [
            {"id": odd, "method": "graftd/ls", "params": {"session": session}},
            {"id": "a", "method": odd},
            {"id": "b", "method": "graftd/ls", "params": odd},
            {"id": "c", "method": "graftd/ls", "params": {"session": odd, "workDoneToken": odd}},
            {"id": "d", "method": "graftd/ls", "params": {"session": session, name: 1}},
            {"id": "e", "method": "initialize", "params": {"clientInfo": {"name": odd}}},
            {"id": "f", "method": "initialize", "params": {"author": odd, "version": odd}},
            {"id": "g", "method": "graftd/set", "params": {"session": session, "value": odd}},
            {"method": "$/cancelRequest", "params": {"id": odd}},
        ]
        for message in chance.sample(messages, len(messages)):
            for client.packed in (False, True):
                try:
                    client.send(message)
                except (TypeError, ValueError, OverflowError):
                    continue  # this encoding cannot hold it
                if message.get("id") is not None:
                    error = client.receive().get("error", {})
                    assert error.get("code") != InternalError.code, (message, daemon.log())
    assert client.do("status")["revision"] == 0
