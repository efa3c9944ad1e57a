"""S3 against moto's server. The Hub and Google's store against stand-ins for their HTTP APIs."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
import torch
import torch.distributed.checkpoint as dcp
from moto.server import ThreadedMotoServer
from safetensors.torch import load_file, save_file

import graftd
from support.comparing import assert_same_weights
from support.servers import WebServer, loopback_only

pytestmark = pytest.mark.filterwarnings("ignore")


def model(folder, seed=0):
    torch.manual_seed(seed)
    state = {f"layers.{n}.weight": torch.randn(64, 1024) for n in range(3)}
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(state, f"{folder}/model.safetensors", {"format": "pt"})
    Path(folder, "config.json").write_text('{"width": 1024}')
    Path(folder, "notes.txt").write_text("kept")
    return state


def assert_saves_whole(daemon, url, state):
    daemon.run(url, "save", "copy/")
    assert_same_weights(load_file("copy/model.safetensors"), state)
    assert Path("copy/config.json").read_text() == '{"width": 1024}'
    assert Path("copy/notes.txt").read_text() == "kept"


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    for name, value in loopback_only(server, tmp_path).items():
        monkeypatch.setenv(name, value)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
    client.create_bucket(Bucket="bucket")
    yield client
    moto.stop()


def upload(s3, folder):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        s3.put_object(Bucket="bucket", Key=str(file), Body=file.read_bytes())


def test_s3(confined, s3):
    daemon, state = confined(AWS_ENDPOINT_URL=s3.meta.endpoint_url), model("model")
    dcp.save(state, checkpoint_id="run")
    upload(s3, "model")
    upload(s3, "run")
    assert_saves_whole(daemon, "s3://bucket/model/", state)
    assert_same_weights(graftd.open("s3://bucket/run").state_dict(), state)
    for missing in ("s3://bucket/nothing", "s3://no-bucket/m.pt"):
        assert "no such file" in daemon.error(missing, "ls")

    checkpoint = graftd.open("s3://bucket/model/model.safetensors")
    newer = model("model", seed=1)
    upload(s3, "model")
    with pytest.raises(graftd.SourceChangedError, match="changed on the server"):
        checkpoint.export("/", "out.pt")
    assert_same_weights(checkpoint.state_dict(), newer)


def test_a_models_modules_come_along_and_other_folders_are_named(confined, s3):
    daemon, _ = confined(AWS_ENDPOINT_URL=s3.meta.endpoint_url), model("model")
    model("model/2_Dense", seed=1), model("model/onnx")
    modules = [{"path": name} for name in ("", "2_Dense", "../outside")]
    Path("model/modules.json").write_text(json.dumps(modules))
    upload(s3, "model")
    notes = daemon.run("s3://bucket/model", "save", "copy/").stderr
    assert "not copied from the server: onnx/\n" in notes
    weights = "2_Dense/model.safetensors"
    assert_same_weights(load_file(f"copy/{weights}"), load_file(f"model/{weights}"))


def test_s3_refuses_an_unsigned_read_of_a_private_object(confined, s3):
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "")
    daemon, state = confined(AWS_ENDPOINT_URL=s3.meta.endpoint_url, **keys), model("model")
    upload(s3, "model")
    url = "s3://bucket/model/model.safetensors"
    assert re.search("access was refused.*AWS credentials", daemon.error(url, "ls"))
    s3.put_object_acl(Bucket="bucket", Key="model/model.safetensors", ACL="public-read")
    assert_same_weights(graftd.open(url).state_dict(), state)


def as_json(request, value):
    return request.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


def test_google(daemon, server):
    def api(request):
        if name := request.name.partition("download/storage/v1/b/bucket/o/")[2]:
            return request.send_file(server.folder / name, version="X-Goog-Generation")
        if request.name.rstrip("/") != "storage/v1/b/bucket/o":
            return request.reply(404)
        [prefix] = parse_qs(urlsplit(request.path).query)["prefix"]
        items = [
            {"name": prefix + file.name, "size": str(file.stat().st_size), "bucket": "bucket"}
            for file in server.folder.glob(prefix + "*")
        ]
        return as_json(request, {"kind": "storage#objects", "items": items})

    server.intercept, state = api, model("site/model")
    assert_saves_whole(daemon, "gs://bucket/model", state)
    assert "no such file" in daemon.error("gs://bucket/nothing", "ls")
    checkpoint = graftd.open("gs://bucket/model/model.safetensors")
    model("site/model", seed=1)
    with pytest.raises(graftd.SourceChangedError):
        checkpoint.export("/", "out.pt")
    server.intercept = lambda request: request.reply(403)
    assert re.search("access was refused.*gcloud", daemon.error("gs://bucket/other", "ls"))


@pytest.fixture
def hub(server):
    """One private repository, org/tiny, with a folder for each commit and files on a CDN."""

    def api(request):
        if request.headers["Authorization"] != "Bearer hf_dummy_token":
            return request.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if found := re.fullmatch(r"api/models/org/tiny(?:/revision/(\w+))?", request.name):
            commit = max(server.folder.iterdir()).name if found[1] in (None, "main") else found[1]
            return as_json(request, {"id": "org/tiny", "sha": commit})
        if found := re.fullmatch(r"api/models/org/tiny/tree/(\w+)/?", request.name):
            files = (server.folder / found[1]).iterdir()
            listing = [{"type": "file", "path": f.name, "size": 1, "oid": "0"} for f in files]
            return as_json(request, listing)
        if found := re.fullmatch(r"org/tiny/resolve/(.+)", request.name):
            return request.reply(302, b"", {"Location": f"{cdn.url}/{found[1]}?Signature=x"})
        return request.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    server.intercept = api
    with WebServer(server.folder) as cdn:
        yield
    assert not any("Authorization" in headers for _, headers in cdn.requests)


def test_the_hub_is_read_at_one_commit(daemon, hub):
    Path("netrc").write_text("default login me password other")
    first = model(f"site/{'a' * 40}")
    checkpoint = graftd.open("hf://org/tiny/model.safetensors")
    second = model(f"site/{'b' * 40}", seed=1)
    assert_same_weights(checkpoint.state_dict(), first)
    assert_same_weights(graftd.open("hf://org/tiny/model.safetensors").state_dict(), second)
    assert_same_weights(graftd.open(f"hf://org/tiny@{'a' * 40}").state_dict(), first)
    assert_saves_whole(daemon, "hf://org/tiny", second)
    for missing in ("hf://org/other", "hf://org/tiny/nothing.pt"):
        assert "no such file" in daemon.error(missing, "ls")


def test_the_hub_with_a_wrong_token(confined, hub):
    daemon = confined(HF_TOKEN="hf_wrong_token")
    message = daemon.error("hf://org/tiny", "ls")
    assert "hf auth login" in message
    assert "hf_wrong_token" not in message + daemon.log()
