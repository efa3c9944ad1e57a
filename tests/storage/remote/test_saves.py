"""Saves to MinIO and to a stand-in for Google's store, judged by the libraries that load them."""

import itertools
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, load_file, save, save_file

import graftd
from graftd_daemon.core.tensor.context import Executor, ReadContext
from graftd_daemon.formats.api import Options
from graftd_daemon.formats.open import open_checkpoint
from graftd_daemon.formats.write import write_tree
from graftd_protocol.errors import NotFoundError
from support.comparing import assert_same_weights
from support.tiny_llama import assert_computes_like, llama, load_whole

pytestmark = pytest.mark.filterwarnings("ignore")

ON_MINIO = pytest.mark.parametrize(
    "store", [pytest.param("s3", marks=pytest.mark.reference)], indirect=True
)
INDEX = "model.safetensors.index.json"
DENIED = 403, b"<Error><Code>AccessDenied</Code></Error>"


def weights(seed=0, rows=8, count=3):
    torch.manual_seed(seed)
    return {f"layers.{n}.weight": torch.randn(rows, 1024) for n in range(count)}


def in_bucket(store, state, name="m.safetensors"):
    store.put(f"{store.top}/{name}", save(state))
    return graftd.open(f"{store.at}/{name}")


def edited_llama(store):
    """Put a Llama of two shards in the store, and edit both shards and a settings file."""
    model = llama()
    model.save_pretrained("llama", max_shard_size="14KB")
    assert len(list(Path("llama").glob("*.safetensors"))) == 2
    store.upload("llama", store.top)
    return edit(graftd.open(store.at), 1)


def edit(checkpoint, value):
    for key, tensor in edits(value).items():
        checkpoint[f"/{key}"] = tensor
    checkpoint.set("/__generation_config__/eos_token_id", value + 10)
    return checkpoint


def edits(value):
    keys = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight"
    return {key: torch.full((32, 16), float(value)) for key in keys}


def assert_is_edited(store, value=1):
    model = load_whole(store.download(store.top, "got"))
    assert_same_weights(model.state_dict(), llama().state_dict() | edits(value))
    assert model.generation_config.eos_token_id == value + 10


def publishes(request):
    """Whether a request changes what a reader of the folder sees."""
    if ".graftd-" in request.name or request.name == "token":
        return False
    is_of_upload = "uploadId" in request.path or "?uploads" in request.path
    if is_of_upload:
        return request.command == "POST" and "uploadId" in request.path
    return request.command in ("PUT", "DELETE")


def test_transformers_loads_a_folder_that_is_saved_and_then_resharded(store):
    (model := llama()).save_pretrained("llama")
    Path("llama/empty.txt").touch()
    checkpoint = graftd.open("llama")
    planned = checkpoint.save(f"{store.at}/", shard="14KB", dry_run=True)["written"]
    assert store.keys(store.top) == []
    checkpoint.save(f"{store.at}/", shard="14KB")
    assert sorted(planned) == [f"{store.url}/{key}" for key in store.keys(store.top)]
    assert_computes_like(store.download(store.top, "got"), model)
    assert_same_weights(checkpoint.state_dict(), model.state_dict())

    store.put(f"{store.top}/logs/mine.txt", b"stays")
    edit(checkpoint, 1)
    done = checkpoint.save(shard="1GB")
    assert (len(done["removed"]), done["unsaved"]) == (3, 0)
    assert_is_edited(store)
    assert sorted(store.contents(store.top)) == [
        *("config.json", "empty.txt", "generation_config.json", "logs/mine.txt"),
        "model.safetensors",
    ]


def test_other_formats(store):
    state = weights()
    checkpoint = in_bucket(store, state)
    for name in ("m.pt", "m.npz"):
        checkpoint.export("/", f"{store.at}/{name}")
    checkpoint.export("/", f"{store.at}/dcp", format="dcp")
    store.download(store.top, "got")
    assert_same_weights(torch.load("got/m.pt"), state)
    assert_same_weights({k: torch.tensor(v) for k, v in np.load("got/m.npz").items()}, state)
    dcp.load(loaded := weights(1), checkpoint_id="got/dcp")
    assert_same_weights(loaded, state)


def test_refusals_change_nothing(store):
    checkpoint = in_bucket(store, weights())
    checkpoint.export("/", f"{store.at}/dcp", format="dcp")
    store.put(f"{store.top}/other.safetensors", b"somebody's")
    before = store.contents(store.top)
    for name, options, cause in [
        ("other.safetensors", {}, "already exists"),
        ("other.safetensors/", {}, "is a file"),
        ("m.safetensors", {"force": True}, "this session's own file"),
        ("dcp/", {}, "holds a distributed checkpoint"),
        ("m.h5", {}, "only to local disk"),
        ("tf", {"format": "tensorflow"}, "only to local disk"),
    ]:
        with pytest.raises(graftd.Error, match=cause):
            checkpoint.export("/", f"{store.at}/{name}", **options)
    with pytest.raises(graftd.Error, match="no such bucket"):
        checkpoint.export("/", f"{store.url}-not/m.pt")
    with pytest.raises(graftd.UsageError, match="empty, dots or unprintable"):
        checkpoint.export("/", f"{store.at}/a//m.pt")
    assert store.contents(store.top) == before
    checkpoint.export("/", f"{store.at}/other.safetensors", force=True)
    assert_same_weights(load(store.get(f"{store.top}/other.safetensors")), weights())


@pytest.mark.parametrize("rows", [8, 1024], ids=["put", "multipart"])
@pytest.mark.parametrize("name", ["m.safetensors", "new.safetensors"])
def test_a_writer_at_the_last_moment_is_detected(store, name, rows):
    checkpoint, theirs = in_bucket(store, weights(rows=rows)), save(weights(1))
    checkpoint.rm("/layers/0")
    store.meddle = lambda request: publishes(request) and store.put(f"{store.top}/{name}", theirs)
    with pytest.raises(graftd.SourceChangedError, match="another program wrote"):
        checkpoint.save(f"{store.at}/{name}")
    assert store.get(f"{store.top}/{name}") == theirs
    store.meddle = lambda _: False
    checkpoint.reload()
    checkpoint.save()
    assert sorted(load(store.get(f"{store.top}/m.safetensors"))) == list(weights())[1:]


def test_a_failure_at_any_step_of_a_commit_leaves_the_old_checkpoint(store):
    checkpoint = edited_llama(store)
    before, lock = store.contents(store.top), threading.Lock()
    for failing in itertools.count():
        steps, seen = itertools.count(), []

        def meddle(request, failing=failing, steps=steps, seen=seen):
            if publishes(request):
                with lock:
                    keys = store.keys(store.top)
                    shown = {key: store.get(key) for key in keys if ".graftd-" not in key}
                    seen.append({Path(key).name: content for key, content in shown.items()})
                    fails = next(steps) == failing
                    return request.reply(404) if fails else store.answer(request)

        store.meddle = meddle
        try:
            checkpoint.save()
        except graftd.NotFoundError:
            assert store.contents(store.top) == before
            assert store.open_uploads() == []
            checkpoint.reload()
        else:
            break
        finally:
            assert all(view == before or b"graftd is saving" in view[INDEX] for view in seen)
    assert failing == 5  # the placeholder, the settings, two shards and the index
    assert_is_edited(store)


def test_a_shard_that_another_program_writes_during_the_commit_stays(store):
    checkpoint = edited_llama(store)
    before, shard = store.contents(store.top), "model-00002-of-00002.safetensors"

    def meddle(request):
        if publishes(request) and request.name.endswith(shard):
            store.put(f"{store.top}/{shard}", b"theirs")

    store.meddle = meddle
    with pytest.raises(graftd.SourceChangedError, match=shard):
        checkpoint.save()
    assert store.contents(store.top) == before | {shard: b"theirs"}


def test_a_commit_whose_answers_are_lost_still_succeeds(store):
    checkpoint, answered = edited_llama(store), set()

    def meddle(request):
        if publishes(request) and (step := (request.path, request.body)) not in answered:
            answered.add(step)
            store.forward(request)
            return request.reply(500)

    store.meddle = meddle
    checkpoint.save()
    assert_is_edited(store)


@ON_MINIO
def test_of_two_daemons_one_saves(store, new_daemon):
    first = edited_llama(store)
    new_daemon(**store.settings)
    second = graftd.open(store.at)
    edit(second, 2)
    together, arrivals = threading.Barrier(2, timeout=60), itertools.count()

    def meddle(request):
        if publishes(request) and next(arrivals) < 2:
            together.wait()

    store.meddle = meddle
    with ThreadPoolExecutor() as threads:
        errors = [save.exception() for save in [threads.submit(c.save) for c in (first, second)]]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", "SourceChangedError"]
    assert_is_edited(store, 2 if errors[0] else 1)


@ON_MINIO
def test_a_daemon_that_is_killed_during_a_commit(store, new_daemon):
    daemon = new_daemon(**store.settings)
    checkpoint, pid = edited_llama(store), daemon.pid
    before = store.contents(store.top)

    def kill_at(step):
        def meddle(request):
            if publishes(request) and request.name.endswith(INDEX) and next(steps):
                step(request)
                daemon.kill(pid)
                return True

        steps, store.meddle = itertools.count(), meddle
        daemon.run(store.at, "save", status=2)
        store.meddle = lambda _: False

    checkpoint.exit()
    kill_at(lambda _: None)
    with pytest.raises(ValueError, match="Expecting value"):
        load_whole(store.download(store.top, "got"))
    status = daemon.run(store.at, "status")
    assert "is now undone" in status.stderr
    assert "3 unsaved edits" in status.stdout
    assert store.contents(store.top) == before

    pid = daemon.pid
    kill_at(store.forward)
    assert daemon.json(store.at, "save")["written"] == []
    assert_is_edited(store)


@ON_MINIO
def test_a_failed_or_cancelled_upload_leaves_nothing(store, terminal):
    save_file(weights(rows=2048), "large.safetensors")
    store.put(f"{store.top}/m.pt", b"old")
    words = "large.safetensors", "export", "-f", "/", f"{store.at}/m.pt"
    store.meddle = lambda request: "partNumber=2" in request.path and request.reply(*DENIED)
    assert "AccessDenied" in store.daemon.error(*words)
    assert (store.contents(store.top), store.open_uploads()) == ({"m.pt": b"old"}, [])

    reached, over = threading.Event(), threading.Event()

    def stall(request):
        if "partNumber=2" in request.path:
            reached.set()
            over.wait(60)

    store.meddle = stall
    screen = terminal(store.daemon, *words)
    assert reached.wait(60)
    screen.type("\x03")
    screen.wait_for("cancelled")
    over.set()
    assert store.contents(store.top) == {"m.pt": b"old"}


@pytest.mark.reference
def test_a_rename_moves_one_part(s3):
    state = weights(rows=1024, count=12)
    checkpoint = in_bucket(s3, state)
    checkpoint.mv("/layers", "/blocks")
    checkpoint.mv("/blocks/7/weight", "/blocks/7/kernel")
    s3.front.sent = s3.front.received = 0
    checkpoint.save()
    assert max(s3.front.sent, s3.front.received) < 6e6
    state = {key.replace("layers", "blocks"): value for key, value in state.items()}
    state["blocks.7.kernel"] = state.pop("blocks.7.weight")
    assert_same_weights(load(s3.get(f"{s3.top}/m.safetensors")), state)

    checkpoint.rm("/blocks/3")
    checkpoint.transpose("/blocks/6/weight")
    checkpoint["/blocks/9/weight"] = torch.ones(3)
    checkpoint.save()
    del state["blocks.3.weight"]
    state["blocks.6.weight"], state["blocks.9.weight"] = state["blocks.6.weight"].T, torch.ones(3)
    assert_same_weights(load(s3.get(f"{s3.top}/m.safetensors")), state)


@pytest.mark.reference
def test_a_source_that_changes_is_not_copied_on_the_server(s3):
    checkpoint = in_bucket(s3, weights(rows=1024))
    theirs = save(weights(1, rows=1024))
    s3.meddle = lambda request: (
        "x-amz-copy-source" in request.headers and s3.put(f"{s3.top}/m.safetensors", theirs)
    )
    with pytest.raises(graftd.SourceChangedError, match=r"m\.safetensors"):
        checkpoint.export("/", f"{s3.at}/copy.safetensors")
    assert list(s3.contents(s3.top)) == ["m.safetensors"]


class Twice(Executor):
    """Runs each piece of work twice at once in other processes, and keeps it."""

    def __init__(self, processes):
        self._processes = processes

    def run(self, works, context, *_, **__):
        self.works = works
        sent = [self._processes.submit(work, context) for work in works for _ in range(2)]
        return [future.result() for future in sent][::2]


@ON_MINIO
def test_other_processes_write_a_file_twice_at_once_and_too_late(store):
    state = weights(rows=1024)
    store.put(f"{store.top}/m.safetensors", save(state))
    source = open_checkpoint(f"{store.at}/m.safetensors")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        options = Options(context=ReadContext(executor=(twice := Twice(processes))))
        write_tree(source.root, f"{store.at}/copy.safetensors", options, source)
        with pytest.raises(NotFoundError):
            twice.run(twice.works, ReadContext(), 1)
    assert not any(secret in pickle.dumps(twice.works) for secret in (b"dummy", b"token"))
    assert_same_weights(load_file(f"{store.download(store.top, 'got')}/copy.safetensors"), state)


def test_a_trainers_state_follows_an_edit_and_what_stays_behind_is_named(gs):
    (model := llama()).save_pretrained("run")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    torch.save(optimizer.state_dict(), "run/optimizer.pt")
    for name in ("ema.pt", "rng_state.pth", "training_args.bin"):
        torch.save({}, f"run/{name}")
    gs.upload("run", f"{gs.top}/a")
    checkpoint = graftd.open(f"{gs.at}/a")
    checkpoint.set("/__optimizer__/param_groups/0/lr", 0.25)
    assert checkpoint.save(f"{gs.at}/b/")["leftBehind"] == [f"{gs.at}/a/ema.pt"]
    optimizer.load_state_dict(torch.load(f"{gs.download(f'{gs.top}/b', 'got')}/optimizer.pt"))
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_a_save_that_only_removes_a_file(gs):
    (model := llama()).save_pretrained("run")
    torch.save(torch.optim.SGD(model.parameters(), lr=0.5).state_dict(), "run/optimizer.pt")
    gs.upload("run", gs.top)
    expected = gs.contents(gs.top)
    del expected["optimizer.pt"]
    gs.daemon.run(gs.at, "-c", "rm __optimizer__; save")
    assert gs.contents(gs.top) == expected


def test_undo_does_not_read_a_replaced_object_as_the_old_one(gs):
    checkpoint = in_bucket(gs, weights(rows=64))
    checkpoint.rm("/layers/0")
    checkpoint.save()
    saved = gs.contents(gs.top)
    with pytest.raises(graftd.SourceChangedError, match="replaced by a save"):
        checkpoint.undo()
    assert_same_weights(checkpoint.state_dict(), load(saved["m.safetensors"]))


@pytest.mark.reference
def test_a_replaced_object_stays_encrypted(s3):
    place = {"Bucket": "bucket", "Key": f"{s3.top}/m.safetensors"}
    content, key = save(weights(rows=1024)), {"SSEKMSKeyId": "dummy"}
    s3.client.put_object(**place, Body=content, ServerSideEncryption="aws:kms", **key)
    checkpoint = graftd.open(f"{s3.at}/m.safetensors")
    checkpoint.rm("/layers/0")
    checkpoint.save()
    assert s3.client.head_object(**place)["SSEKMSKeyId"].endswith("dummy")
    assert_same_weights(load(s3.get(place["Key"])), dict(list(weights(rows=1024).items())[1:]))


def test_a_folder_of_ranks_goes_from_bucket_to_bucket_with_its_other_files(gs):
    halves = torch.arange(32.0).reshape(2, 4, 4)
    Path("tp").mkdir()
    Path("tp/params.json").write_text("{}")
    for rank, half in enumerate(halves):
        torch.save({"layers.0.attention.wq.weight": half.clone()}, f"tp/consolidated.0{rank}.pth")
    gs.upload("tp", f"{gs.top}/a")
    checkpoint = graftd.open(f"{gs.at}/a")
    assert torch.equal(checkpoint["/layers/0/attention/wq/weight"], halves.flatten(0, 1))
    checkpoint["/layers/0/attention/wq/weight"] = -halves.flatten(0, 1)
    checkpoint.save(f"{gs.at}/b")
    gs.download(f"{gs.top}/b", "got")
    assert Path("got/params.json").read_text() == "{}"
    assert torch.equal(*torch.load("got/consolidated.01.pth").values(), -halves[1])


def test_a_rollback_that_cannot_run_says_so_and_the_next_open_does_it(gs):
    checkpoint = edited_llama(gs)
    before, steps, is_down = gs.contents(gs.top), itertools.count(), threading.Event()

    def meddle(request):
        if publishes(request) and next(steps) == 4:
            is_down.set()
        return is_down.is_set() and request.name != "token" and request.reply(*DENIED)

    gs.meddle = meddle
    with pytest.raises(graftd.DiskError, match="failed halfway"):
        checkpoint.save()
    gs.meddle = lambda _: False
    checkpoint.reload()
    assert gs.contents(gs.top) == before
    checkpoint.save()
    assert_is_edited(gs)
