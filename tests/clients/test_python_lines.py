import pytest
import torch

import graftd
from support.comparing import assert_same
from support.samples import saved


def tied():
    weight = torch.nn.Parameter(torch.arange(4.0))
    return {"fc.weight": weight, "fc.bias": torch.ones(2), "head.weight": weight, "epoch": 3}


@pytest.fixture
def checkpoint(opened):
    return opened(saved(tied(), "a.pt"))


def test_graftrs_bare_lines(daemon):
    saved(tied(), "a.pt")
    script = "cd fc\nweight = weight.half()\nshape = weight.shape\nprint(shape); save\nbias.sum()"
    done = daemon.run("a.pt", stdin=script)
    assert done.stdout.splitlines()[::2] == ["torch.Size([4])", "tensor(2.)"]
    assert "the tie is kept" in done.stderr
    half = torch.nn.Parameter(torch.arange(4.0).half())
    assert_same(torch.load("a.pt"), tied() | {"fc.weight": half, "head.weight": half})


def test_merely_evaluating_changes_nothing(checkpoint, capsys):
    checkpoint.py("fc.weight.mean(), epoch, np.pi > 3")
    with pytest.warns(graftd.CheckpointWarning, match="nothing was edited"):
        checkpoint.py("epoch = epoch; fc.bias = fc.bias.clone()")
    assert capsys.readouterr().out == "(tensor(1.5000), 3, True)\n"
    assert checkpoint.revision == 0


def test_all_that_a_line_changed_is_one_edit(checkpoint):
    checkpoint.py("fc.bias.data[0] = 5; epoch += 1; fc.extra = torch.zeros(1); del head")
    assert list(checkpoint["/"]) == ["fc.weight", "fc.bias", "epoch", "fc.extra"]
    assert (checkpoint["fc/bias"].tolist(), checkpoint["epoch"]) == ([5, 1], 4)
    checkpoint.undo()
    assert checkpoint.status()["unsaved"] == 0


def test_requires_grad_is_shown_and_can_be_set(checkpoint, capsys):
    checkpoint.py("fc.weight *= 2; print(fc.weight.requires_grad, fc.weight.numpy())")
    assert capsys.readouterr().out == "True [0. 2. 4. 6.]\n" and torch.is_grad_enabled()
    checkpoint.py("fc.weight.requires_grad = False; fc.bias.add_(1).requires_grad_()")
    checkpoint.save()
    weight = torch.nn.Parameter(torch.arange(4.0) * 2, requires_grad=False)
    bias = torch.full((2,), 2.0, requires_grad=True)
    expected = {"fc.weight": weight, "fc.bias": bias, "head.weight": weight, "epoch": 3}
    assert_same(torch.load("a.pt"), expected)


def test_a_variable_made_from_a_parameter_is_usable_in_a_later_line(daemon):
    script = "cd fc\nrow = weight[:2]\nwhole = weight\nrow += 1; print(row.numpy(), whole.numpy())"
    assert daemon.out(saved(tied(), "a.pt"), stdin=script) == "[1. 2.] [0. 1. 2. 3.]\n"


@pytest.mark.filterwarnings("ignore:t is a variable")
def test_a_new_parameter_brings_its_flag_and_autograd_still_works(checkpoint, capsys):
    checkpoint.py("t = torch.ones(1, requires_grad=True); (t * fc.weight).sum().backward(); t.grad")
    assert capsys.readouterr().out == "tensor([6.])\n"
    checkpoint.py("fc.weight = torch.nn.Parameter(fc.weight, requires_grad=False)")
    checkpoint.save()
    assert not torch.load("a.pt")["fc.weight"].requires_grad


def test_an_exception_changes_nothing(checkpoint):
    with pytest.raises(graftd.Error, match="ZeroDivisionError"):
        checkpoint.py("fc.bias.zero_(); epoch = 1 / 0")
    assert checkpoint.revision == 0


def test_a_value_that_changed_meanwhile_is_not_overwritten(checkpoint):
    with pytest.raises(graftd.ConflictError, match="/epoch changed after it was read"):
        checkpoint.py("import graftd; graftd.open('a.pt').set('epoch', 50); epoch += 1")
    assert checkpoint["epoch"] == 50


def test_only_what_is_named_is_fetched(opened, tmp_path):
    saved({"good": torch.zeros(2), "bad": torch.full((2,), 3.0)}, "a.pt")
    content = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(content.replace(b"\0\0\x40\x40", b"\0\0\x40\x41", 1))
    checkpoint = opened("a.pt")
    with pytest.raises(graftd.ChecksumError):
        checkpoint.py("bad + 1")
    checkpoint.py("bad = good + 1")
    assert checkpoint["bad"].tolist() == [1, 1]


def test_py_takes_the_rest_of_its_line_as_typed(daemon):
    saved({"name": "x"}, "a.pt")
    daemon.run("a.pt", "-c", "py name = 'a;\\t# \"b\"'; name *= 1")
    assert daemon.json("a.pt", "py", "print(repr(name))")["output"] == "'a;\\t# \"b\"'\n"


def test_directories_act_as_dicts_and_lists(daemon):
    file = saved({"sd": {"fc.weight": torch.ones(2), "n": 3}, "sizes": [4, 5]}, "a.pt")
    code = "print(list(sd.keys()), dict(sd.items())['n'], 'fc.weight' in sd, list(sizes))"
    assert daemon.out(file, "py", code) == "['fc.weight', 'n'] 3 True [4, 5]\n"


WRITES = [
    "w.zero_()",
    "w *= 0",
    "w[:] = 0",
    "w.view(1, 2).zero_()",
    "w.data.zero_()",
    "w.data = torch.zeros(2)",
    "w.numpy().fill(0)",
    "torch.nn.init.zeros_(w)",
    "torch.mul(w, 0, out=w)",
]


@pytest.mark.filterwarnings("error::graftd.CheckpointWarning")
@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_an_alias_is_an_edit_or_is_noted(opened, write):
    checkpoint = opened(saved({"fc.bias": torch.ones(2)}, "a.pt"))
    for line in (f"w = fc.bias; {write}", f"for w in fc.values(): {write}"):
        checkpoint.py(line)
        assert checkpoint["fc/bias"].tolist() == [0, 0]
        checkpoint.undo()
    for line in ("w = fc.bias", write):
        with pytest.warns(graftd.CheckpointWarning, match="w is a variable, so nothing was edited"):
            checkpoint.py(line)
    assert checkpoint["fc/bias"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ws = list(fc.values())", "for w in ws: w.zero_()"),
        ("ws = dict(fc.items())", "ws.pop('bias')"),
        ("sizes = list(fc.bias.shape)", "sizes.append(1)"),
        ("zero = fc.bias.zero_", "zero()"),
        ("w = fc.bias; zero = lambda: w.numpy().fill(0)", "zero()"),
        ("w = fc.weight", "w.requires_grad_(False)"),
        ("n = epoch", "n += 1"),
        ("n = 0", "fc.bias.half().zero_()"),
        ("n = 0", "fc.bias[[0, 1]].zero_()"),
        ("n = 0", "for w in fc.values(): w = w.half()"),
        ("n = []; n.append(n)", "n[0] = 1"),
    ],
)
def test_a_change_that_reaches_no_entry_says_so(checkpoint, first, second):
    for line in (first, second):
        with pytest.warns(graftd.CheckpointWarning, match="nothing was edited"):
            checkpoint.py(line)
    assert checkpoint.revision == 0


def test_a_variable_is_noted_beside_an_edit(checkpoint):
    for line in ("w = fc.bias; epoch += 1", "w.zero_(); epoch += 1"):
        with pytest.warns(graftd.CheckpointWarning, match="w is a variable, so only"):
            checkpoint.py(line)
    assert checkpoint["epoch"] == 5


def test_reading_lines_have_no_notes(daemon):
    script = (
        "import math\nfor k, v in fc.items(): print(k)\n" * 2 + "[w.sum() for w in fc.values()]"
    )
    assert daemon.run(saved(tied(), "a.pt"), stdin=script).stderr == ""


def test_a_directory_in_a_variable_still_edits(daemon):
    file = saved({"groups": [{"lr": 1.0, "w": torch.ones(1)} for _ in range(2)]}, "a.pt")
    script = "g = groups[0]; gs = list(groups)\ng['lr'] = 2.0\ngs[1].w.zero_()\nsave"
    assert daemon.run(file, stdin=script).stderr.count("variable") == 1
    expected = [{"lr": 2.0, "w": torch.ones(1)}, {"lr": 1.0, "w": torch.zeros(1)}]
    assert_same(torch.load(file), {"groups": expected})


def test_a_new_name_is_a_variable_and_here_makes_it_an_entry(daemon):
    file = saved(torch.nn.Sequential(torch.nn.Linear(1, 2, bias=False)).state_dict(), "a.pt")
    done = daemon.run(file, stdin="cd 0\nbias = torch.zeros(2)\nhere.bias = bias\nsave")
    assert "bias is a variable, so nothing was edited" in done.stderr
    torch.nn.Sequential(torch.nn.Linear(1, 2)).load_state_dict(torch.load(file))
    assert "n is a variable" in daemon.json(file, "py", "n = 1")["warnings"][0]
