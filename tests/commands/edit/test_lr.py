"""`lr`, judged by the rates that the real schedulers give after they resume."""

import pytest
import torch
import transformers
from torch.optim import lr_scheduler as s

import graftd

SCHEDULES = {
    "lambda": lambda o: s.LambdaLR(o, lambda step: 1 - step / 100),
    "multiplicative": lambda o: s.MultiplicativeLR(o, lambda step: 0.9),
    "step": lambda o: s.StepLR(o, 4),
    "multistep": lambda o: s.MultiStepLR(o, [3, 9]),
    "constant": lambda o: s.ConstantLR(o, total_iters=9),
    "linear": lambda o: s.LinearLR(o, total_iters=9),
    "exponential": lambda o: s.ExponentialLR(o, 0.9),
    "polynomial": lambda o: s.PolynomialLR(o, 30),
    "cosine": lambda o: s.CosineAnnealingLR(o, 8, 1e-3),
    "restarts": lambda o: s.CosineAnnealingWarmRestarts(o, 4, 2, 1e-3),
    "cyclic": lambda o: s.CyclicLR(o, [1e-3, 2e-3], [1e-2, 3e-2], 4),
    "onecycle": lambda o: s.OneCycleLR(o, [1e-2, 3e-2], total_steps=30),
    "plateau": lambda o: s.ReduceLROnPlateau(o, patience=3, min_lr=5e-5),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 1e-3),
    "sequential": lambda o: s.SequentialLR(
        o, [s.LinearLR(o, total_iters=8), s.CosineAnnealingLR(o, 9, 1e-3)], [8]
    ),
    "chained": lambda o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 9), s.ExponentialLR(o, 0.9)]),
}
EXTRAS = {
    "cosine_with_min_lr": {"min_lr": 1e-3},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-3},
    "warmup_stable_decay": {"num_decay_steps": 20},
    "greedy": {"patience": 2, "min_lr": 5e-3},
}
SCHEDULES |= {
    f"transformers-{kind.value}": lambda o, kind=kind: transformers.get_scheduler(
        kind, o, 3, 30, EXTRAS.get(kind.value)
    )
    for kind in transformers.SchedulerType
}


def build(name, rate=1e-2):
    layer = torch.nn.Linear(2, 2)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "lr": rate * 3}]
    optimizer = torch.optim.AdamW(groups, rate)
    return optimizer, SCHEDULES[name](optimizer)


def rates(optimizer, scheduler, steps):
    found = []
    for _ in range(steps):
        found += [float(group["lr"]) for group in optimizer.param_groups]
        optimizer.step()
        scheduler.step(*[1.0] if hasattr(scheduler, "patience") else [])
    return found


def trained(name, rate=1e-2, steps=6):
    optimizer, scheduler = build(name, rate)
    rates(optimizer, scheduler, steps)
    torch.save({"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}, "a.pt")


def resumed(name, file, rate=1e-2):
    (optimizer, scheduler), saved = build(name, rate), torch.load(file, weights_only=False)
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    return rates(optimizer, scheduler, 14)


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_whole_schedule_is_scaled(opened, name):
    trained(name)
    old, checkpoint = resumed(name, "a.pt"), opened("a.pt")
    assert [group["lr"] for group in checkpoint.lr()["groups"]] == old[:2]
    assert checkpoint.status()["unsaved"] in (0, [])
    assert checkpoint.lr(1e-7)["warnings"] == []
    checkpoint.save()
    new = resumed(name, "a.pt")
    assert new[0] == 1e-7
    assert new == pytest.approx([rate * 1e-7 / old[0] for rate in old], rel=1e-9, abs=0)


@pytest.mark.parametrize("name", [name for name in SCHEDULES if "-" not in name])
def test_a_set_that_does_not_last_says_so(opened, name):
    trained(name)
    old, checkpoint = resumed(name, "a.pt"), opened("a.pt")
    warnings = checkpoint.set("optimizer/param_groups/0/lr", old[0] * 5)["warnings"]
    checkpoint.save()
    lasts = resumed(name, "a.pt")[:10:2] == pytest.approx([rate * 5 for rate in old[:10:2]])
    assert lasts or "/scheduler" in warnings[0]
    assert name != "step" or not warnings


def test_a_rate_that_is_a_tensor(daemon):
    trained("lambda", torch.tensor(1e-2))
    daemon.run("a.pt", "-c", "lr --scale 0.5; save b.pt")
    old, new = (resumed("lambda", file, torch.tensor(1e-2)) for file in ("a.pt", "b.pt"))
    assert new == pytest.approx([rate / 2 for rate in old])


@pytest.mark.parametrize(
    ("others", "said"),
    [
        ({"lr_scheduler": {"last_batch_iteration": 5}}, "graftd does not know"),
        ({"s": {"base_lrs": [0.1], "last_epoch": 5, "peak": 0.3}}, "left as they are: peak"),
        ({}, "not in this checkpoint"),
    ],
)
def test_a_schedule_that_cannot_be_scaled_is_named(opened, others, said):
    torch.save({"optimizer": {"param_groups": [{"lr": 0.1, "initial_lr": 0.1}]}} | others, "a.pt")
    [warning] = opened("a.pt").lr(0.5)["warnings"]
    assert said in warning


def test_refusals(opened):
    trained("transformers-linear", steps=0)
    checkpoint = opened("a.pt")
    for given, said in [
        ({"value": 1e-5}, "use --scale"),
        ({"value": -1}, "above 0"),
        ({"scale": 0}, "above 0"),
        ({"value": 1, "scale": 2}, "only one"),
    ]:
        with pytest.raises(graftd.UsageError, match=said):
            checkpoint.lr(**given)
    checkpoint.set("optimizer/param_groups/1/lr", None)
    with pytest.raises(graftd.UsageError, match="no rate to scale"):
        checkpoint.lr(scale=2)
    checkpoint.rm(["optimizer"])
    with pytest.raises(graftd.NotFoundError, match="no torch optimizer"):
        checkpoint.lr()
