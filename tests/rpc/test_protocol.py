import base64
import json
import os
import random
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.daemons import GRAFTD, open_files
from support.samples import saved
from support.wire import RpcError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def file(daemon, tmp_path):
    values = {"w": torch.arange(3.0), "nan": float("nan"), "big": 2**70, "labels": {2: "b", 1: "a"}}
    return saved(values, tmp_path / "a.pt")


@pytest.mark.parametrize("packed", [False, True])
def test_a_session_in_either_encoding(daemon, file, packed):
    """This also guards the override of pygls's private `_send_data`."""
    client = daemon.connect(packed=packed)
    assert client.open(file)["revision"] == 0
    assert client.do("mv", sources=["/w"], destination="/v")["revision"] == 1
    assert {"revision": 1, "paths": ["/w", "/v"]}.items() <= client.event().items()
    assert client.names() == ["big", "labels", "nan", "v"]
    data = client.do("read", path="/v")["data"]
    assert (data if packed else base64.b64decode(data)) == torch.arange(3.0).numpy().tobytes()
    sent = bytes(8) if packed else base64.b64encode(bytes(8)).decode()
    client.do("put", paths=["/zeros"], data=sent, dtype="int32", shape=[2])
    assert (
        client.do("cat", path="/zeros")["nodes"][0]["text"] == "tensor([0, 0], dtype=torch.int32)"
    )


def test_values_that_json_would_change_are_tagged(daemon, file):
    client = daemon.connect()
    client.open(file)
    assert [node["value"] for node in client.do("cat", path="/{nan,big,labels}")["nodes"]] == [
        {"$type": "float", "value": "nan"},
        {"$type": "int", "value": str(2**70)},
        {"$type": "dict", "value": [[2, "b"], [1, "a"]]},
    ]


def test_the_lifecycle_ends_only_its_own_connection(daemon):
    leaving, staying = daemon.connect(), daemon.connect()
    assert leaving.call("initialize", {})["serverInfo"]["name"] == "graftd"
    leaving.send({"method": "initialized", "params": {}})
    assert leaving.call("shutdown") is None
    leaving.send({"method": "exit"})
    assert leaving.receive() is None
    assert "graftd/mv" in [method["name"] for method in staying.call("rpc.discover")["methods"]]


def test_generated_files_match_the_declarations():
    done = subprocess.run(
        [sys.executable, ROOT / "protocol/generate.py", "--check"], capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"sources": "/w", "destination": "/v"}, "Expected `array`"),
        ({"sources": ["/w"]}, "missing required field `destination`"),
        ({"sources": ["/w"], "destination": "/v", "force": "false"}, "Expected `bool`"),
        ({"sources": ["/w"], "destination": "/v", "dryrun": True}, "unknown field `dryrun`"),
    ],
)
def test_wrong_parameters(daemon, file, params, cause):
    client = daemon.connect()
    client.open(file)
    with pytest.raises(RpcError, match=cause) as refusal:
        client.do("mv", **params)
    assert refusal.value.code == -32602
    assert client.do("status")["revision"] == 0


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{not json", -32700),
        (b"\xff\xfe\x00", -32700),
        (b"[" * 200_000, -32700),
        (b"[]", -32600),
        (b'{"id": 1}', -32600),
        (b'{"jsonrpc": "2.0", "id": [], "method": "initialize"}', -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "graftd/sl"}', -32601),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "graftd/open", "params": [1]}', -32602),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "graftd/open", "params": {"file": "a"}}', -32602),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_message_is_answered_and_the_connection_goes_on(daemon, body, code):
    client = daemon.connect()
    client.send_body(body)
    assert client.receive()["error"]["code"] == code
    assert client.call("initialize")["protocolVersion"] == 1


@pytest.mark.parametrize(
    "frame",
    [
        b'{"jsonrpc": "2.0"}\n',
        b"GET / HTTP/1.1\r\n\r\n",
        b"Content-Length: -1\r\n\r\n",
        b"Content-Length: 99999999999\r\n\r\n",
        b"Content-Length: 10\r\n\r\n{}",
    ],
)
def test_a_malformed_frame_is_answered_and_the_daemon_serves_on(daemon, frame):
    client = daemon.connect()
    client.socket.sendall(frame)
    client.socket.shutdown(socket.SHUT_WR)
    assert "frame" in client.receive()["error"]["message"]
    assert client.receive() is None
    assert daemon.connect().call("initialize")


def test_random_parameters_never_reach_a_bug(daemon, file, tmp_path):
    rng, client = random.Random(0), daemon.connect()
    pieces = [
        "/",
        "w",
        "labels",
        "..",
        ".",
        "*",
        "**",
        "{",
        "}",
        ",",
        "[",
        "]",
        ":",
        "\\",
        "0",
        "1",
    ]
    client.open(file, private=True)
    answered = 0
    for _ in range(1500):
        first, second = ("".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(2))
        name, params = rng.choice(
            [
                (query, {"path": first})
                for query in ("ls", "cat", "tree", "du", "hash", "find", "info")
            ]
            + [(edit, {"sources": [first], "destination": second}) for edit in ("mv", "cp")]
            + [
                ("set", {"path": first, "value": second}),
                ("rm", {"paths": [first]}),
                ("revert", {}),
            ]
        )
        try:
            answered += bool(client.do(name, **params))
        except RpcError as error:
            assert error.code != -32603, (name, params, daemon.log())
    assert answered > 300


def test_a_read_never_overtakes_an_edit_on_its_connection(daemon, file):
    client = daemon.connect()
    client.open(file)
    listings = []
    for number in range(40):
        client.start("set", path="/step", value=number)
        listings.append(client.start("cat", path="/step"))
    assert [client.result(each)["nodes"][0]["value"] for each in listings] == list(range(40))
    client.do("close", force=True)


def test_stdio_bridges_to_the_same_daemon(daemon, file):
    session = daemon.connect().open(file)["session"]
    params = {"session": session, "paths": ["/w"]}
    body = json.dumps({"jsonrpc": "2.0", "id": 7, "method": "graftd/rm", "params": params}).encode()
    output = daemon.out(
        "daemon", "stdio", stdin=b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    )
    assert json.loads(output.partition(b"\r\n\r\n")[2])["result"]["revision"] == 1
    assert daemon.out(file, "ls").split() == ["big", "labels/", "nan"]


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_the_documented_example_in_another_language(daemon, file):
    example = ROOT / "docs/examples/rename.mjs"
    env = daemon.env | {"GRAFTD": str(Path(sys.executable).with_name("graftd"))}
    done = subprocess.run(
        ["node", example, file, "/w", "/v"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "/v float32 [3]" in done.stdout
    assert daemon.json(file, "log")["entries"][0]["author"] == "rename.mjs"


def test_a_client_of_another_version_is_told_and_restarts_nothing(daemon, file):
    pid = daemon.start()
    older = "import graftd_protocol as p; p.__version__ = '0.0.1'; import graftd.__main__"
    done = subprocess.run([GRAFTD[0], "-c", older, file, "ls"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "this client is graftd 0.0.1" in done.stderr
    assert daemon.pid == pid


def test_everything_is_private_and_no_port_is_open(new_daemon, file):
    daemon = new_daemon()  # in the shared one's home, earlier tests' files come and go
    daemon.run(file, "rm", "w")
    for folder, _, names in os.walk(daemon.home):
        for path in (folder, *(os.path.join(folder, name) for name in names)):
            assert stat.S_IMODE(os.stat(path).st_mode) & 0o077 == 0, path
    pid = daemon.pid
    held = {name.removeprefix("socket:[")[:-1] for name in open_files(pid)}
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        assert held.isdisjoint(line.split()[9] for line in table.read_text().splitlines()[1:])


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
def test_another_user_is_refused_even_if_the_modes_are_opened_up(new_daemon):
    daemon = new_daemon()
    daemon.start()
    os.chmod(daemon.home, 0o755)
    os.chmod(daemon.socket, 0o666)
    code = f"""
import os, socket
os.setuid(65534)
peer = socket.socket(socket.AF_UNIX)
peer.connect({daemon.socket!r})
peer.settimeout(30)
print(peer.recv(1))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stdout == b"b''\n"
