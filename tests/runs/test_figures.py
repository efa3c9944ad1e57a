import os

import pytest
import torch

from graftd_daemon.core.tensor.context import Executor, ReadContext
from graftd_daemon.runs import figures, members
from support.runs import write


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 100)])
def test_a_checkpoint_that_is_lost_during_the_scan_is_passed_over(harm, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFTD_HOME", str(tmp_path / "home"))
    files = [write({"w": torch.full((100, 100), float(step))}, step) for step in (1, 2, 4)]
    victims = [files[1]]

    class Trainer(Executor):
        def run(self, works, context, per_process):
            while victims:
                harm(victims.pop())
            return super().run(works, context, per_process)

    context = ReadContext(executor=Trainer())
    run = members.in_step_order(members.listed([str(tmp_path / "run")]), context)
    found = [(m.step, *f.drift[:2]) for m, [f] in figures.measured(run, None, context)]
    assert found == [(1, 100, None), (4, 400, 300)]
    assert run[1].problem
