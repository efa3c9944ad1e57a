"""Any pickle opens without its classes, runs nothing, and is written back to load the same."""

import argparse
import collections
import datetime
import decimal
import fractions
import functools
import os
import pickle
import random
import sys
import types

import numpy as np
import pytest
import torch

import graftd
from support.comparing import assert_same, load_trusted
from support.samples import network, saved

SOURCE = """
import dataclasses, enum, torch
@dataclasses.dataclass(slots=True)
class Slotted:
    x: int
class Colour(enum.Enum):
    RED = 1
class Outer:
    class Inner: pass
class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self
class EasyDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)
class Tagged(list): pass
class Custom:
    def __getstate__(self): return (1, self.weight)
    def __setstate__(self, state): self.weight = state[1]
class Keyworded:
    def __new__(cls, *, size): return super().__new__(cls)
    def __getnewargs_ex__(self): return (), {"size": 1}
class Special(torch.Tensor): pass
"""


@pytest.fixture
def project(monkeypatch):
    """Classes that the test has and the daemon does not."""
    module = types.ModuleType("absent_project")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(SOURCE, vars(module))
    return module


def menagerie(project, protocol):
    shared, cycle, knot = [1, 2], {}, ([],)
    cycle["self"] = [cycle, shared]
    tagged, custom = project.Tagged([1, torch.ones(1)]), project.Custom()
    tagged.note, custom.weight = "n", torch.ones(2)
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.main_grad = torch.zeros(2)
    values = {
        "shared": [shared, shared, cycle, knot],
        "numbers": [0, 255, 65536, -1, 2**31, -(2**70), 2**3000, 1.5, float("nan"), 2j, True, None],
        "text": ["", "é重\ud800", "x" * 70_000, "y" * (1 << 20), b"", b"\xff" * 5000],
        "containers": [
            {1, 2},
            frozenset([3]),
            (),
            bytearray(b"ab"),
            range(3),
            collections.deque([1]),
        ],
        "dicts": [collections.Counter(a=1), collections.defaultdict(list, a=[1])],
        "objects": [argparse.Namespace(a=1), project.Colour.RED, tagged, custom],
        "attributes": [project.AttrDict(a=1), project.EasyDict(a=[1])],
        "calls": [datetime.date(2020, 1, 2), decimal.Decimal("1.5"), fractions.Fraction(1, 3)],
        "classes": [int, project.Custom, os.path.join],
        "arrays": [np.arange(50_000.0), np.ones((2, 3), "f2", order="F"), np.array(["a", "bc"])],
        "more arrays": [np.array([{}, 1], object), np.zeros(2, "i4,f8"), np.uint8(3), np.empty(0)],
        "tensors": [
            parameter,
            torch.ones(2).as_subclass(project.Special),
            torch.ones(2, device="meta"),
        ],
    }
    if protocol >= 2:
        values["slots"] = project.Slotted(1)
    if protocol >= 4:
        values["new"] = [project.Keyworded(size=1), project.Outer.Inner()]
    return values


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_survives_a_save(opened, project, tmp_path, protocol):
    original = pickle.dumps(menagerie(project, protocol), protocol)
    (tmp_path / "a.pkl").write_bytes(original)
    checkpoint = opened("a.pkl")
    assert torch.equal(
        torch.from_numpy(checkpoint["arrays/0[40000:]"]), torch.arange(40_000.0, 50_000).double()
    )
    checkpoint.save()
    written = (tmp_path / "a.pkl").read_bytes()
    assert written[1] == max(protocol, 2)
    assert_same(pickle.loads(written), pickle.loads(original))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_in_a_torch_file_survive_a_save(opened, project, zipped, protocol):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    values = menagerie(project, protocol) | {"model": model, "optimizer": optimizer}
    saved(values, "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    checkpoint = opened("a.pt")
    checkpoint.device("model", "cuda:0")
    checkpoint.device("model", "cpu")
    assert checkpoint.save("b.pt")["format"] == ("torch" if zipped else "torch-legacy")
    assert_same(load_trusted("b.pt"), load_trusted("a.pt"))


def test_an_edit_inside_a_cycle_keeps_the_cycle(opened, project):
    parent = argparse.Namespace(child=argparse.Namespace(lr=1), easy=project.EasyDict(a=1))
    parent.child.parent = parent
    checkpoint = opened(saved(parent, "a.pt"))
    checkpoint.set("child/lr", 2)
    checkpoint.set("easy/a", 2)
    checkpoint.save()
    loaded = load_trusted("a.pt")
    assert (loaded.child.lr, loaded.easy.a, loaded.easy["a"]) == (2, 2, 2)
    assert loaded.child.parent is loaded
    with pytest.raises(graftd.LossyError, match="/child/parent"):
        checkpoint.export("child", "b.pt")


def test_nothing_that_a_file_names_is_run(opened, tmp_path):
    class Canary:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoint = opened(saved({"canary": Canary(), "w": torch.ones(1)}, "a.pt"))
    assert checkpoint.info()["classes"] == ["posix.mkdir"]
    assert isinstance(checkpoint["canary"], graftd.Opaque)
    checkpoint.save()
    assert not (tmp_path / "ran").exists()
    torch.load("a.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_a_modules_tensors_export_without_its_class(opened):
    checkpoint = opened(saved(network(), "a.pt"))
    checkpoint.export("/", "b.pt")
    network().load_state_dict(torch.load("b.pt", weights_only=True), strict=True)


def test_export_gives_a_file_that_the_safe_loader_takes(opened):
    values = {"args": argparse.Namespace(lr=1), "best": np.float64(0.5), "mean": np.ones(2)}
    checkpoint = opened(
        saved(values | {"model": network().state_dict()}, "a.pt", pickle_protocol=4)
    )
    checkpoint.export("model", "model.pt")
    assert_same(torch.load("model.pt", weights_only=True), network().state_dict())
    checkpoint.export("/", "all.pt", weights_only=True)
    expected = {"args": {"lr": 1}, "best": 0.5, "mean": torch.ones(2).double()}
    assert_same(
        torch.load("all.pt", weights_only=True), expected | {"model": network().state_dict()}
    )


def test_what_the_safe_loader_cannot_take_is_named(daemon):
    saved({"day": datetime.date(2020, 1, 2), "n": 1}, "a.pt")
    export = "a.pt", "export", "/", "b.pt", "--weights-only"
    assert "safe loader cannot take 1 value:\n  /day" in daemon.error(*export)
    daemon.run(*export, "--lossy")
    assert torch.load("b.pt", weights_only=True) == {"n": 1}


def _doubling(levels):
    return functools.reduce(lambda inner, _: [inner, inner], range(levels), [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested more than"),
        (b"\x80\x02}N" + b"\x85" * 100_000 + b"Ns.", "nested more than"),
        (pickle.dumps(_doubling(60)), "expands to more than"),
        (b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\x0f", "truncated"),
        (b"\x80\x02h\x05.", "damaged"),
    ],
    ids=["deep", "deep key", "doubling", "huge length", "unknown memo"],
)
def test_a_pathological_pickle_is_refused(opened, tmp_path, content, cause):
    (tmp_path / "a.pkl").write_bytes(content)
    with pytest.raises(graftd.FormatError, match=cause):
        opened("a.pkl")


def test_deep_nesting_within_the_limit_works(daemon, tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02" + b"]" * 1900 + b"a" * 1899 + b".")
    daemon.run("a.pkl", "-c", "cat; info; du; tree -L 3; cp 0 1; rm 1; save")
    inner, depth = pickle.loads((tmp_path / "a.pkl").read_bytes()), 1
    while inner:
        inner, depth = inner[0], depth + 1
    assert depth == 1900


def test_a_storage_of_an_unknown_kind_is_never_given_anothers_bytes(daemon, tmp_path):
    saved({"a": torch.ones(2), "odd": torch.arange(2), "b": torch.zeros(4)}, "a.pt")
    content = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(content.replace(b"LongStorage", b"NextStorage"))
    assert "/odd" in daemon.error("a.pt", "-c", "rm a; save b.pt")
    daemon.run("a.pt", "-c", "rm odd; save b.pt")
    assert list(torch.load("b.pt")) == ["a", "b"]


def test_python_2_names_are_translated_for_a_newer_protocol(daemon, tmp_path):
    value = {"counts": collections.defaultdict(int, a=1), "steps": range(3)}
    daemon.run(saved(value, "a.pt"), "export", "/", "a.pkl")
    assert pickle.loads((tmp_path / "a.pkl").read_bytes()) == value


def test_a_size_and_a_dtype_are_set_as_a_whole(daemon):
    file = saved({"size": torch.Size([2, 3]), "dtype": torch.half}, "a.pt")
    assert "as a whole" in daemon.error(file, "set", "size/0", "7")
    daemon.run(file, "-c", "set size [7,3]; set dtype torch.float32; save")
    assert_same(torch.load(file), {"size": torch.Size([7, 3]), "dtype": torch.float32})


def test_a_shared_object_stays_one_or_is_said_to_part(daemon):
    shared = {"lr": 0.1}
    file = saved({"x": shared, "y": shared}, "a.pt")
    assert "separate objects" in daemon.run(file, "-c", "set x/lr 5; save b.pt").stderr
    daemon.run(file, "-c", "set */lr 5; save")
    assert (result := torch.load(file))["x"] is result["y"]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_long_state_dict_keeps_each_tensor_s_own_form(daemon, zipped):
    """Past the first few dozen, tensors that look alike are read by a shorter way."""
    chance, state = random.Random(0), {}
    shapes = [(), (6,), (2, 3), (3, 2), (1, 2, 3), (1, 1, 3, 2), (300,), (70_000,), (0, 2)]
    for number in range(600):
        dtype = chance.choice([torch.float32, torch.float32, torch.int32, torch.bfloat16])
        fresh = (100 * torch.rand(chance.choice(shapes))).to(dtype)
        earlier = chance.choice([fresh, *state.values()])
        state[f"layers.{number}.weight"] = chance.choice(
            [
                fresh,
                fresh.clone().requires_grad_(fresh.is_floating_point()),
                torch.nn.Parameter(fresh.float(), requires_grad=False),
                fresh.t() if fresh.ndim == 2 else fresh.flatten()[1:],
                earlier,
                earlier.detach().flatten()[:2],
            ]
        )
    torch.save(state, "long.pt", _use_new_zipfile_serialization=zipped)
    with graftd.open("long.pt") as ckpt:
        ckpt.mv("layers/599", "last")
        ckpt.save("out.pt")
    state["last.weight"] = state.pop("layers.599.weight")
    assert_same(load_trusted("out.pt"), state)
