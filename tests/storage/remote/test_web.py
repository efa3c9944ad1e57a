"""Checkpoints on a real HTTP server."""

import base64
import datetime
import ipaddress
import itertools
import json
import random
import ssl
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import graftd
from support import foreign, samples
from support.comparing import assert_same_weights
from support.daemons import wait_until
from support.servers import WebServer

SECRET = "hunter2"


def weights(seed=0, rows=256):
    torch.manual_seed(seed)
    return {f"layers.{n}.weight": torch.randn(rows, 1024) for n in range(4)}


@pytest.fixture
def url(daemon, server):
    save_file(weights(), "site/m.safetensors")
    return f"{server.url}/m.safetensors"


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_listing_fetches_only_headers(daemon, server, name):
    state = weights(rows=2048)
    (torch.save if name == "m.pt" else save_file)(state, f"site/{name}")
    url, size = f"{server.url}/{name}", Path("site", name).stat().st_size
    assert daemon.out(url, "ls", "layers") == "0/\n1/\n2/\n3/\n"
    assert 0 < server.sent < size / 100
    assert torch.equal(graftd.open(url)["/layers/2/weight[7]"], state["layers.2.weight"][7])
    assert server.sent < size / 100
    daemon.run(url, "-c", "rm layers/0; save local.safetensors")
    del state["layers.0.weight"]
    assert_same_weights(load_file("local.safetensors"), state)
    assert server.sent < size * 1.05


@pytest.mark.filterwarnings("ignore")
def test_other_formats_read_as_they_do_from_disk(daemon, server):
    foreign.write_gguf("site/m.gguf", rows=2000)
    foreign.write_flax("site/m.msgpack")
    foreign.write_torchscript("site/script.pt")
    np.savez_compressed("site/a b.npz", **weights(rows=16))
    dcp.save(weights(), checkpoint_id="site/run")
    torch.save(weights(), "site/old.pt", _use_new_zipfile_serialization=False)
    for path in Path("site").iterdir():
        assert graftd.open(f"{server.url}/{path.name}").hash() == graftd.open(path).hash(), path


def test_a_tensorflow_checkpoint_opens_by_its_index(daemon, server):
    daemon.run(samples.saved(weights(), "m.pt"), "save", "site/m", "--format", "tensorflow")
    daemon.run(f"{server.url}/m.index", "-c", "rm layers.3.weight; save copy")
    assert graftd.open("copy").hash()["tensors"] == graftd.open("site/m").hash()["tensors"][:3]


def test_any_part_reads_as_it_is(url):
    checkpoint, state, chance = graftd.open(url), weights(), random.Random(0)
    for _ in range(100):
        name, (start, end) = chance.choice(list(state)), sorted(chance.choices(range(257), k=2))
        part = checkpoint[f"/{name}[{start}:{end}, {start}:]"]
        assert torch.equal(part, state[name][start:end, start:])


def test_a_graft_outlives_the_server_and_the_daemon(daemon, url):
    torch.save(weights(1), "m.pt")
    daemon.run("m.pt", "cp", "-f", f"{url}::/layers/0/weight", "layers/3/weight")
    wait_until(lambda: list(Path(daemon.home).glob("sessions/*/loan-*")))
    daemon.kill()
    Path("site/m.safetensors").unlink()
    daemon.run("m.pt", "save")
    wanted = weights(1) | {"layers.3.weight": weights()["layers.0.weight"]}
    assert_same_weights(torch.load("m.pt"), wanted)


def test_a_model_folder_is_saved_with_its_config(daemon, server):
    daemon.run(samples.saved(weights(), "m.pt"), "export", "/", "site/model/", "--shard", "2MiB")
    Path("site/model/config.json").write_text('{"width": 1}')
    Path("site/model/tokenizer.json").write_text("{}")
    for number, entry in enumerate(["", "/", "/model.safetensors.index.json?version=2"]):
        daemon.run(f"{server.url}/model{entry}", "save", f"copy{number}/")
        for file in Path("site/model").iterdir():
            assert Path(f"copy{number}", file.name).read_bytes() == file.read_bytes()
    daemon.run(f"{server.url}/model", "-c", "set __config__/width 2; save edited/")
    assert json.loads(Path("edited/config.json").read_text()) == {"width": 2}


def test_nothing_is_written_to_a_server(daemon, url):
    assert "writes only to local disk" in daemon.error(url, "save")
    assert "writes only to local disk" in daemon.error(url, "export", "/", url + ".pt")


def test_a_changed_object_is_never_mixed_in(daemon, server, url):
    count = itertools.count()

    def replace_midway(_):
        if next(count) == 1:
            save_file(weights(1), "site/m.safetensors")

    checkpoint = graftd.open(url)
    checkpoint.rm("/layers/3")
    server.intercept = replace_midway
    with pytest.raises(graftd.SourceChangedError, match="changed on the server"):
        checkpoint.save("out.safetensors")
    assert not Path("out.safetensors").exists()
    checkpoint.reload()
    checkpoint.save("out.safetensors")
    assert_same_weights(load_file("out.safetensors"), dict(list(weights(1).items())[:3]))


def test_opening_again_follows_a_changed_object(daemon, url):
    assert daemon.out(url, "ls") == "layers/\n"
    save_file({"other": torch.ones(9999)}, "site/m.safetensors")
    assert daemon.out(url, "ls") == "other\n"


def test_dropped_connections_and_busy_servers_are_tried_again(daemon, server, url):
    tries = {}

    def flaky(request):
        tries[span] = tries.get(span := request.headers["Range"], 0) + 1
        if tries[span] == 1:
            return request.send_file(server.folder / request.name, cut=100)
        return tries[span] == 2 and request.reply(503)

    server.intercept = flaky
    daemon.run(url, "save", "out.safetensors")
    assert_same_weights(load_file("out.safetensors"), weights())


def test_a_server_that_stays_down_is_named_and_the_session_goes_on(server, url):
    checkpoint = graftd.open(url)
    checkpoint.rm("/layers/0")
    server.intercept = lambda request: request.reply(206, b"abc", cut=1)
    with pytest.raises(graftd.DiskError, match=r"the connection failed .* after 5 tries"):
        checkpoint.save("out.pt")
    server.intercept = lambda _: False
    checkpoint.save("out.pt")
    assert len(torch.load("out.pt")) == 3


def test_a_stalled_request_can_be_cancelled(daemon, server, url, terminal):
    stalled, over = threading.Event(), threading.Event()
    server.intercept = lambda _: (stalled.set(), over.wait(60))
    screen = terminal(daemon, url, "ls")
    assert stalled.wait(60)
    screen.type("\x03")
    screen.wait_for("cancelled")
    over.set()


def test_a_server_without_ranges(daemon, server, url):
    server.intercept = lambda request: request.send_file(server.folder / request.name, False)
    assert_same_weights(graftd.open(url).state_dict(), weights())
    torch.save(weights(rows=1024), "site/large.pt")
    assert "does not take range requests" in daemon.error(f"{server.url}/large.pt", "ls")


def test_a_server_that_sends_the_wrong_range(daemon, server, url):
    def always_the_start(request):
        request.headers.replace_header("Range", "bytes=0-16383")

    server.intercept = always_the_start
    assert "another range than the one asked for" in daemon.error(url, "hash")


def test_a_server_without_versions_is_mentioned(daemon, server, url):
    server.intercept = lambda request: request.send_file(server.folder / request.name, version="")
    assert "no ETag or date" in daemon.run(url, "ls").stderr
    daemon.run(url, "hash")
    save_file(weights(1), "site/m.safetensors")
    assert "no ETag or date" in daemon.run(url, "export", "/", "out.safetensors").stderr
    assert_same_weights(load_file("out.safetensors"), weights(1))


def test_what_is_not_a_checkpoint_is_named(daemon, server):
    Path("site/page").write_text("<!DOCTYPE html><html>Sign in</html>")
    Path("site/empty").touch()
    for name, cause in [("page", "an HTML page"), ("empty", "is empty"), ("no", "no such file")]:
        assert cause in daemon.error(f"{server.url}/{name}", "ls")
    daemon.run(samples.saved(weights(rows=1), "m.pt"), "export", "/", "site/m.h5")
    assert "download it" in daemon.error(f"{server.url}/m.h5", "ls")
    assert "a URL starts with hf://" in daemon.error(f"ftp://{server.host}/m.pt", "ls")


def test_a_query_tells_objects_apart(daemon, server):
    for name in "ab":
        torch.save({name: torch.ones(1)}, f"site/{name}")
    server.intercept = lambda request: request.send_file(server.folder / request.path[-1])
    first, second = (graftd.open(f"{server.url}/get?token={name}") for name in "ab")
    assert (list(first), list(second)) == (["/a"], ["/b"])


def _require_login(request):
    login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    is_known = request.headers["Authorization"] == login or SECRET in request.path
    return not is_known and request.reply(403)


@pytest.mark.parametrize(
    "spelling", ["me:{secret}@{host}/{name}", "{host}/{name}?X-Amz-Signature={secret}&k={secret}"]
)
def test_credentials_are_used_and_never_shown_or_stored(daemon, server, url, terminal, spelling):
    def address(name):
        return "http://" + spelling.format(secret=SECRET, host=server.host, name=name)

    server.intercept, source = _require_login, address("m.safetensors")
    assert "access was refused" in daemon.error(url, "ls")
    screen = terminal(daemon, samples.saved(weights(1), "m.pt"), columns=200)
    screen.enter(f"cp {source}::/layers/0 /copy")
    screen.wait_for("1 unsaved edit")
    calls = [
        (source, "-c", "rm layers/1; where; info; status; log; who"),
        (source, "cp", f"{source}::/nothing", "x"),
        (source, "rm", f"{source}::/layers"),
        (source, "save", source),
        (source, "ls", "--bad=" + source),
        (address("missing"), "ls"),
        ("m.pt", "-c", "log; status"),
        ("daemon", "status"),
    ]
    for words in calls:
        for switches in ((), ("--json",)):
            done = daemon.run(*switches, *words, status=None)
            assert SECRET not in done.stdout + done.stderr, words
    files = [file for file in Path(daemon.home).rglob("*") if file.is_file()]
    assert {"history", "journal", "daemon.log"} <= {file.name for file in files}
    assert [file for file in files if file.exists() and SECRET.encode() in file.read_bytes()] == []

    checkpoint = graftd.open(source)
    daemon.kill()
    wait_until(lambda: not checkpoint._attachment.connection.is_open)
    assert list(checkpoint.state_dict("/layers")) == ["0.weight", "2.weight", "3.weight"]


def test_netrc_logs_in_and_a_redirect_does_not_pass_that_on(daemon, server, url):
    Path("netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}")
    with WebServer(server.folder) as mirror:
        server.intercept = lambda request: (
            _require_login(request)
            or request.reply(302, b"", {"Location": mirror.url + request.path})
        )
        assert_same_weights(graftd.open(url).state_dict(), weights())
    assert mirror.requests
    assert not any("Authorization" in headers for _, headers in mirror.requests)


def _certify_loopback(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(host, False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    return str(path)


def test_https_needs_a_trusted_certificate(confined, server, tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate := _certify_loopback(tmp_path / "loopback.pem"))
    torch.save({"w": torch.ones(1)}, server.folder / "m.pt")
    with WebServer(server.folder, tls) as secure:
        assert "certificate is not trusted" in confined().error(f"{secure.url}/m.pt", "ls")
        assert confined(SSL_CERT_FILE=certificate).out(f"{secure.url}/m.pt", "ls") == "w\n"


def test_diff_and_check_see_the_object_as_it_is_now(daemon, url):
    torch.save(weights(), "m.pt")
    daemon.run(url, "check")
    daemon.run("m.pt", "diff", url)
    save_file(weights() | {"layers.2.weight": torch.ones(256, 1024)}, "site/m.safetensors")
    assert "layers/2/weight" in daemon.out("m.pt", "diff", url, status=1)
    Path("site/cut.pt").write_bytes(Path("m.pt").read_bytes()[:3_000_000])
    cut = url.replace("m.safetensors", "cut.pt")
    assert "truncated" in daemon.out(cut, "check", status=1)
    daemon.run(cut, "salvage", "rescued.pt")
    assert_same_weights(torch.load("rescued.pt"), dict(list(weights().items())[:2]))


def test_an_adapter_is_merged_from_a_server(daemon, server):
    save_file({"fc.weight": torch.zeros(2, 2)}, "base.safetensors")
    Path("site/adapter").mkdir()
    factors = {"fc.lora_A.weight": torch.ones(1, 2), "fc.lora_B.weight": torch.ones(2, 1)}
    save_file(factors, "site/adapter/adapter_model.safetensors")
    Path("site/adapter/adapter_config.json").write_text('{"r": 1, "lora_alpha": 3}')
    for name in ("adapter/", "adapter/adapter_model.safetensors"):
        daemon.run("base.safetensors", "-c", f"merge-lora {server.url}/{name}; save")
    assert load_file("base.safetensors")["fc.weight"].tolist() == [[6, 6], [6, 6]]
