"""Notes about harm are Python warnings."""

import warnings

import pytest
import torch

import graftd
from support.samples import saved


def _trained(first):
    """Layers before `first` are frozen, which leaves the optimizer's slots ambiguous."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)))
    optimizer = torch.optim.Adam(model[first:].parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")


@pytest.mark.parametrize(
    "edit",
    [
        lambda checkpoint: checkpoint.rm("/model/2", renumber=True),
        lambda checkpoint: checkpoint.rm("/model/2", dry_run=True),
        lambda checkpoint: checkpoint.__delitem__("/model/2"),
        lambda checkpoint: checkpoint.py("del model[2]"),
    ],
)
def test_harm_warns_once_at_the_callers_line(opened, edit):
    checkpoint = opened(_trained(first=2))
    with pytest.warns(graftd.CheckpointWarning, match="may no longer load") as caught:
        edit(checkpoint)
        checkpoint.status()
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, edit.__code__.co_firstlineno)]


def test_a_harmless_note_is_only_in_the_result(opened):
    with warnings.catch_warnings(action="error"):
        result = opened(_trained(first=0)).rm("/model/2", renumber=True)
    assert "follows" in result["notices"][0] and result["warnings"] == []


def test_as_an_error_it_takes_a_batch_back(opened):
    checkpoint = opened(_trained(first=2))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(graftd.CheckpointWarning), checkpoint.batch():
            checkpoint.rm("/model/2")
        assert "/model/2" in checkpoint
        with pytest.raises(graftd.CheckpointWarning):
            checkpoint.rm("/model/2")
        assert "/model/2" not in checkpoint


def test_set_warns_when_a_type_changes(opened):
    checkpoint = opened(saved({"lr": 0.1, "epoch": 3, "best": None}, "a.pt"))
    with warnings.catch_warnings(action="error"):
        checkpoint.set("*", "2")
    with pytest.warns(graftd.CheckpointWarning, match="/lr was a float, and is now a str"):
        checkpoint.set("lr", "1e-4x", dry_run=True)


def test_open_warns_of_edits_recovered_onto_another_version(new_daemon):
    daemon = new_daemon()
    daemon.run(saved({"a": 1, "b": 2}, "a.pt"), "mv", "a", "c")
    daemon.kill()
    saved({"a": torch.ones(3)}, "a.pt")
    with pytest.warns(graftd.CheckpointWarning, match="the file has changed") as caught:
        graftd.open("a.pt").exit()
    assert {w.filename for w in caught} == {__file__}
