import argparse
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import graftd
from graftd_protocol.table import Table
from support.comparing import assert_same, assert_same_weights, load_trusted
from support.samples import network, saved, training_state


@pytest.fixture
def checkpoint(opened):
    return opened(saved(training_state(), "a.pt"))


def test_the_usual_script(checkpoint, daemon):
    changes = checkpoint.watch(timeout=30)
    with checkpoint.batch():
        checkpoint.rm("/optimizer", "/epoch")
        checkpoint.mv("/model/features", "/model/backbone")
    change = next(changes)
    assert change.author == "tester"
    assert {"/optimizer", "/model/backbone"} <= set(change.paths)
    assert daemon.out("a.pt", "ls", "model") == "backbone/\nclassifier/\n"
    checkpoint.undo()
    weight = checkpoint["/model/classifier/weight"]
    checkpoint["/model/classifier/weight"] = weight * 2
    model = network()
    model.load_state_dict(checkpoint.state_dict("/model"), assign=True)
    assert torch.equal(model.classifier.weight, training_state()["model"]["classifier.weight"] * 2)
    torch.optim.Adam(model.parameters()).load_state_dict(checkpoint["/optimizer"])


def test_a_batch_that_raises_leaves_nothing(checkpoint):
    with pytest.raises(KeyError), checkpoint.batch():
        checkpoint.rm("/model")
        checkpoint["/new"] = torch.ones(1)
        raise KeyError
    assert (list(checkpoint), checkpoint.revision) == (["/epoch", "/model", "/optimizer"], 0)


@pytest.mark.filterwarnings("ignore")
def test_values_of_every_kind_go_in_and_come_out(opened):
    dense = torch.randn(4, 4)
    values = {
        "plain": [1, 2**70, float("inf"), "é", b"\0", None, (1, {2: 3j})],
        "array": np.arange(6).reshape(2, 3),
        "large": torch.randn(3_000_000),
        "empty": torch.empty(0, 2),
        "conjugate": torch.randn(2, dtype=torch.complex64).conj(),
        "float8": dense.to(torch.float8_e5m2),
        "sparse": [dense.to_sparse(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))],
        "quantized": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8),
    }
    checkpoint = opened(saved({}, "a.pt"))
    for name, value in values.items():
        checkpoint[name] = value
        assert_same(checkpoint[name], value)
    assert all(
        t["denseSha256"] == checkpoint.hash("sparse/0")["tensors"][0]["denseSha256"]
        for t in checkpoint.hash("sparse")["tensors"]
    )
    checkpoint.save()
    assert_same(load_trusted("a.pt"), values)


def test_a_new_tensor_keeps_the_old_ones_tag_and_class(opened):
    checkpoint = opened(saved({"w": torch.nn.Parameter(torch.ones(2))}, "a.pt"))
    checkpoint.device("w", "cuda:1")
    checkpoint["w"] = checkpoint["w"] + 1
    checkpoint.save()
    assert checkpoint.device()["tensors"][0]["device"] == "cuda:1"
    assert_same(torch.load("a.pt", "cpu")["w"], torch.nn.Parameter(torch.full((2,), 2.0)))


def test_a_pickled_module_gives_its_state_dict(opened):
    model = network()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    assert_same_weights(opened(saved(model, "a.pt")).state_dict(), model.state_dict())


def test_errors_are_typed(checkpoint):
    with pytest.raises(graftd.NotFoundError):
        checkpoint["/absent"]
    with pytest.raises(graftd.UsageError, match="cannot be stored"):
        checkpoint["/function"] = lambda: None
    with pytest.raises(graftd.ConflictError):
        checkpoint.rm("/epoch", if_revision=5)


def test_threads_can_share_a_handle(checkpoint):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: checkpoint.set(f"/k{number}", number), range(80)))
        assert list(threads.map(lambda number: checkpoint[f"/k{number}"], range(80))) == list(
            range(80)
        )


def test_every_command_is_a_typed_method():
    for name in Table.load().commands:
        signature = inspect.signature(getattr(graftd.Checkpoint, name.replace("-", "_")))
        annotations = [p.annotation for p in list(signature.parameters.values())[1:]]
        assert inspect.Signature.empty not in [*annotations, signature.return_annotation]


def test_torch_is_imported_only_for_tensors(checkpoint):
    code = "import sys, graftd; c = graftd.open('a.pt')\n"
    code += "c['epoch'] += 1; print(c['epoch'], *sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert words[0] == "4"
    assert {"torch", "numpy", "pygls", "prompt_toolkit"}.isdisjoint(words)


def test_a_directory_is_assigned_entry_by_entry(opened):
    model, state = network(), training_state()
    ckpt = opened(saved(state | {"module": model, "args": argparse.Namespace(lr=1.0)}, "a.pt"))
    ckpt["/model/classifier"] = {key: t * 2 for key, t in ckpt["/model/classifier"].items()}
    for path in ("/module/classifier", "/model", "/optimizer"):
        ckpt[path] = ckpt[path]
    ckpt["/args"] = ckpt["/args"] | {"lr": 2.0}
    ckpt.save()
    result = torch.load("a.pt", weights_only=False)
    for name in ("weight", "bias"):
        state["model"][f"classifier.{name}"] *= 2
    assert_same(result, state | {"module": model, "args": argparse.Namespace(lr=2.0)})


def _step(value):
    return saved({"a": torch.full((2,), value), "b": torch.full((2,), value + 1)}, "a.pt")


def test_a_value_from_before_the_file_was_rewritten_is_refused(opened):
    ckpt = opened(_step(1.0))
    old = ckpt["/a"]
    _step(5.0)
    with pytest.raises(graftd.ConflictError, match="rewritten"):
        ckpt["/a"] = old * 2
    ckpt["/a"] = ckpt["/a"] * 2
    assert ckpt["/a"].tolist() == [10, 10]


@pytest.mark.parametrize(("rewritten", "expected"), [(5.0, [5, 6]), (1.0, [2, 4])])
def test_every_assignment_in_a_loop_remembers_its_source(opened, rewritten, expected):
    ckpt = opened(_step(1.0))
    for key, tensor in ckpt.state_dict().items():
        ckpt[key] = tensor * 2
    _step(rewritten)
    ckpt.reload(force=True)
    assert [ckpt[key][0] for key in "ab"] == expected


def test_another_threads_edit_is_not_part_of_a_batch(opened):
    ckpt = opened(_step(1.0))
    other = threading.Thread(target=ckpt.set, args=("/b", 42))
    with pytest.raises(KeyError), ckpt.batch():
        other.start()
        other.join(0.3)
        raise KeyError
    other.join()
    assert ckpt["/b"][0] == 42


def test_a_batch_that_lost_its_daemon_fails_to_its_end(new_daemon):
    daemon, ckpt = new_daemon(), graftd.open(_step(1.0))
    with pytest.raises(graftd.DaemonError), ckpt.batch():
        ckpt.rm("/a")
        daemon.kill()
        for _ in range(3):
            with pytest.raises(graftd.DaemonError):
                ckpt.rm("/b")
    assert list(ckpt) == ["/a", "/b"]


@pytest.mark.filterwarnings("ignore:/optimizer follows")
def test_a_state_dict_stays_flat_and_in_order_whatever_is_assigned(opened):
    state = training_state()
    ckpt = opened(saved(state, "a.pt"))
    ckpt["/model"] = dict(reversed(state["model"].items()))
    assert ckpt.diff()["ok"]
    with pytest.warns(UserWarning, match="has no /model/classifier/"):
        ckpt["/model"] = {k: v for k, v in state["model"].items() if "classifier" not in k}
    ckpt["/model/classifier"] = network().classifier.state_dict()
    ckpt["/labels"] = {}
    ckpt["/labels"] = {0: "cat", (1, 2): "dog", "a.b": None}
    ckpt.save()
    result = torch.load("a.pt")
    assert list(result["model"]) == list(state["model"]) and result["model"]._metadata
    assert result["labels"] == {0: "cat", (1, 2): "dog", "a.b": None}


def test_arguments_may_be_torchs_own_dtypes_and_devices(opened):
    ckpt = opened(_step(1.0))
    ckpt.cast("/a", torch.bfloat16)
    ckpt.device("/a", torch.device("cuda", 1))
    [entry] = ckpt.ls("/a")["entries"]
    assert (entry["dtype"], entry["device"]) == ("bfloat16", "cuda:1")
    with pytest.raises(graftd.UsageError, match="not of a type that commands take"):
        ckpt.cast("/a", object())
