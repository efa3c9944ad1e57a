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
