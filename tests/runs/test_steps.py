import pytest

from graftd_daemon.runs import steps


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["checkpoint-100", "checkpoint-1000", "."], [100, 1000, None]),
        (["epoch=3-step=400.ckpt", "last.ckpt"], [400, None]),
        (["loss=0.31-epoch=3.ckpt", "loss=0.25-epoch=12.ckpt"], [3, 12]),
        (["resnet50_10.pt", "resnet50_9.pt", "resnet50_best.pt"], [10, 9, None]),
        (["w.05-0.34.h5", "w.11-0.21.h5"], [5, 11]),
        (["model.ckpt-7", "model.ckpt-70"], [7, 70]),
        (["8/model.pt", "16/model.pt"], [8, 16]),
        (["model.h5"], [None]),
        (["mp_rank_00_model_states.pt"], [None]),
        (["model_world_size_2_rank_0.pt"], [None]),
        (["rank0/100.pt", "rank1/50.pt"], [100, 50]),
    ],
)
def test_steps_in_names(names, expected):
    assert steps.in_names(names) == expected


def test_a_name_fills_a_gap_only_in_the_stored_unit():
    nothing = [None] * 3
    assert steps.settled([100, None, 300], [100, 200, 300], nothing) == [100, 200, 300]
    assert steps.settled([100, None, 300], [1, 2, 3], nothing) == [100, None, 300]
    assert steps.settled(nothing, [None, 2, 3], [1, 2, 3]) == [1, 2, 3]


def test_one_without_a_step_follows_its_name():
    assert steps.order([None, 300, None, 100, 150], [None, 3, 2, 1, None]) == [3, 2, 4, 1, 0]
