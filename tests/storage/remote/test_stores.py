"""Reading from MinIO, and from stand-ins for the HTTP APIs of Google's store and the Hub."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import graftd
from support.comparing import assert_same_weights
from support.servers import WebServer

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


def test_folders_open_and_a_new_version_is_noticed(store):
    state, url = model("model"), f"{store.at}/model"
    dcp.save(state, checkpoint_id="run")
    store.upload(".", store.top)
    store.put(f"{store.top}/model/empty.txt", b"")
    assert_saves_whole(store.daemon, url + "/", state)
    assert Path("copy/empty.txt").read_bytes() == b""
    assert_same_weights(graftd.open(f"{store.at}/run").state_dict(), state)
    for missing in (f"{store.at}/nothing", f"{store.url}-not/m.pt"):
        with pytest.raises(graftd.NotFoundError, match="no such file"):
            graftd.open(missing)

    checkpoint = graftd.open(f"{url}/model.safetensors")
    newer = model("model", seed=1)
    store.upload("model", f"{store.top}/model")
    with pytest.raises(graftd.SourceChangedError, match="changed on the server"):
        checkpoint.export("/", "out.pt")
    assert_same_weights(checkpoint.state_dict(), newer)


def test_keys_are_taken_as_they_are_spelled(gs):
    state = model("model")
    for key in ("a b/50%+é=#1.safetensors", "a//b.safetensors"):
        gs.put(f"{gs.top}/{key}", Path("model/model.safetensors").read_bytes())
        assert_same_weights(graftd.open(f"{gs.at}/{key}").state_dict(), state)


def test_a_models_modules_come_along_and_other_folders_are_named(gs):
    model("model"), model("model/2_Dense", seed=1), model("model/onnx")
    modules = [{"path": name} for name in ("", "2_Dense", "../outside")]
    Path("model/modules.json").write_text(json.dumps(modules))
    gs.upload("model", gs.top)
    notes = gs.daemon.run(gs.at, "save", "copy/").stderr
    assert "not copied from the server: onnx/\n" in notes
    weights = "2_Dense/model.safetensors"
    assert_same_weights(load_file(f"copy/{weights}"), load_file(f"model/{weights}"))


@pytest.mark.reference
def test_s3_goes_by_the_profile_and_follows_its_changes(s3, new_daemon, monkeypatch):
    state, url = model("model"), f"{s3.at}/model.safetensors"
    s3.upload("model", s3.top)
    Path("config").write_text(f"[profile lab]\nendpoint_url = {s3.front.url}\n")
    settings = s3.settings | {
        "AWS_PROFILE": "lab",
        "AWS_CONFIG_FILE": str(Path("config").resolve()),
    }
    settings["AWS_SHARED_CREDENTIALS_FILE"] = str(keys := Path("keys").resolve())
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        del settings[name]
        monkeypatch.delenv(name)
    daemon = new_daemon(**settings)
    assert re.search("access was refused.*AWS credentials", daemon.error(url, "ls"))
    login = "[lab]\naws_access_key_id = dummy-key\naws_secret_access_key = {}\n"
    keys.write_text(login.format("dummy-secret"))
    checkpoint = graftd.open(url)
    keys.write_text(login.format("a-wrong-secret"))
    with pytest.raises(graftd.DiskError, match="SignatureDoesNotMatch") as refusal:
        checkpoint.state_dict()
    assert "secret" not in str(refusal.value) + daemon.log()
    keys.write_text(login.format("dummy-secret"))
    assert_same_weights(checkpoint.state_dict(), state)

    keys.unlink()
    public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    public["Resource"] = f"arn:aws:s3:::bucket/{s3.top}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [public]})
    s3.client.put_bucket_policy(Bucket="bucket", Policy=policy)
    s3.put(f"{s3.top}/public", Path("model/model.safetensors").read_bytes())
    assert_same_weights(graftd.open(f"{s3.at}/public").state_dict(), state)


def test_a_revoked_token_is_renewed_for_reads_and_writes(gs):
    state = model("model")
    gs.upload("model", gs.top)
    checkpoint = graftd.open(gs.at)
    gs.token += "-renewed"
    assert_same_weights(checkpoint.state_dict(), state)
    gs.token += "-again"
    checkpoint.export("/", f"{gs.at}/copy.safetensors")
    assert_same_weights(load_file(f"{gs.download(gs.top, 'got')}/copy.safetensors"), state)
    gs.meddle = lambda request: request.name != "token" and request.reply(403)
    with pytest.raises(graftd.DiskError, match=r"access was refused.*gcloud"):
        graftd.open(f"{gs.at}/other")


def as_json(request, value):
    return request.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


@pytest.fixture
def hub(server):
    """One private repository, org/tiny, with a folder for each commit and files on a CDN.

    A link that was resolved with a range serves only that range, and each is for one `epoch`.
    """
    hub = SimpleNamespace(resolved=[], epoch=0, limits={}, limited_until=0, early=0)

    def signature(span):
        return f"?Signature={hub.epoch}-{span or 'whole'}"

    def check_link(request):
        is_valid = request.path.endswith((signature(None), signature(request.headers["Range"])))
        return not is_valid and request.reply(403)

    def api(request):
        hub.early += time.monotonic() < hub.limited_until
        if headers := hub.limits.pop(request.name, None):
            hub.limited_until = time.monotonic() + 2
            return request.reply(429, b"", headers)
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
            hub.resolved.append(found[1])
            if found[1].endswith(".txt"):
                return request.send_file(server.folder / found[1])
            link = f"{cdn.url}/{found[1]}{signature(request.headers['Range'])}"
            return request.reply(302, b"", {"Location": link})
        return request.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    server.intercept = api
    with WebServer(server.folder) as cdn:
        cdn.intercept = check_link
        yield hub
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


def test_the_hub_resolves_a_file_once_and_its_limits_are_waited_out(daemon, hub):
    state, name = {"w": torch.randn(6, 1 << 20)}, f"{'a' * 40}/model.safetensors"
    Path("site", name).parent.mkdir()
    save_file(state, f"site/{name}")
    hub.limits = {
        "api/models/org/tiny": {"Retry-After": "2"},
        f"org/tiny/resolve/{name}": {"RateLimit": '"resolvers";r=0;t=2'},
    }
    url = "hf://org/tiny/model.safetensors"
    assert "limits the rate of requests" in daemon.run(url, "export", "/", "first.pt").stderr
    assert (hub.limits, hub.early, hub.resolved) == ({}, 0, [name])
    assert_same_weights(torch.load("first.pt"), state)

    save_file(state := {"w": torch.randn(12, 1 << 20)}, f"site/{name}.other")
    checkpoint = graftd.open(f"{url}.other")
    hub.epoch += 1
    assert_same_weights(checkpoint.state_dict(), state)
    assert hub.resolved.count(f"{name}.other") == 2

    hub.limits = {f"org/tiny/resolve/{name}.late": {"Retry-After": "7200"}}
    assert "try again in 7,200 s" in daemon.error(f"{url}.late", "ls")
