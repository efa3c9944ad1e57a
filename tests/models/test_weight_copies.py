"""Averages and other copies of the weights follow edits, judged by the classes that load them."""

import argparse
import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from support.networks import Net, assert_same, moments, step, with_layers

EDITS = [
    ("rm --renumber {}/layers/1", [0, 2]),
    ("cp {0}/layers/0 {0}/layers/3", [0, 1, 2, 0]),
    ("cp -f {0}/layers/0/* {0}/layers/1/", [0, 0, 2]),
    ("rm {0}/layers/0; mv {0}/layers/2 {0}/layers/0", [2, 1]),
]


def averaged(wrapped=False, **others):
    model, average = Net(), AveragedModel(Net())
    model = torch.nn.DataParallel(model) if wrapped else model
    torch.save({"model": model.state_dict(), "ema": average.state_dict(), **others}, "a.pt")
    return average.module.state_dict()


def loaded(**sizes):
    average = AveragedModel(Net(**sizes))
    average.load_state_dict(torch.load("a.pt", weights_only=False)["ema"])
    return average.module.state_dict()


@pytest.mark.parametrize(("script", "sources"), EDITS)
def test_an_averaged_model_follows(daemon, script, sources):
    old = averaged()
    assert "/ema follows" in daemon.run("a.pt", "-c", script.format("model") + "; save").stderr
    assert_same(loaded(layers=len(sources)), with_layers(old, sources))


def test_shapes_and_new_tensors_follow(opened):
    old, checkpoint = averaged(wrapped=True), opened("a.pt")
    torch.save(donor := Net().state_dict(), "b.pt")
    checkpoint.resize("model/module/embed", 12)
    checkpoint.transpose("model/module/layers/0/weight")
    checkpoint.cp(["b.pt::/layers/1"], "model/module/layers/3")
    checkpoint.save()
    new = loaded(layers=4, words=12)
    assert torch.equal(new["head.weight"][:10], old["head.weight"])
    assert torch.equal(new["layers.0.weight"], old["layers.0.weight"].T)
    assert torch.equal(new["layers.3.bias"], donor["layers.1.bias"])


@pytest.mark.parametrize(
    "script", ["unwrap", "rename '^module\\.' '' model", "unwrap; rm --renumber '**/layers/2'"]
)
def test_unwrapping_the_model_spares_the_average_s_module(daemon, script):
    old, layers = averaged(wrapped=True), 2 if "rm" in script else 3
    daemon.run("a.pt", "-c", f"{script}; save")
    assert_same(loaded(layers=layers), with_layers(old, range(layers)))
    Net(layers).load_state_dict(torch.load("a.pt")["model"])


def test_an_average_that_is_named_is_unwrapped(opened):
    averaged()
    assert (checkpoint := opened("a.pt")).unwrap("ema")["warnings"]
    assert checkpoint["ema/head/weight"].shape == (10, 4)


def test_a_value_edit_names_the_copy(opened):
    averaged()
    checkpoint = opened("a.pt")
    assert "/ema is a copy" in checkpoint.set("model/layers/0/bias", 7)["warnings"][0]
    assert not checkpoint.set("**/layers/1/bias", 7)["warnings"]


BY_HAND = [
    ["rm --renumber {}/layers/0", "rm --renumber {}/layers/0"],
    ["mv {}/head {}/out", "rename layers blocks {}", "cp {}/blocks/0 {}/blocks/3"],
    ["resize {}/embed 12", "rm --renumber {}/layers/0", "transpose {}/layers/0/weight"],
    ["slice {}/embed/weight[2:]", "slice {}/embed/weight[2:]"],
    ["transpose {}/layers/0/weight", "mv {}/layers/0 {}/x", "mv {}/layers/1 {}/layers/0"],
    ["split {}/head/weight {}/a {}/b", "concat {}/b {}/a {}/c", "reshape {}/c -1"],
    ["cp b.pt::/{}/layers/1 {}/layers/3", "rm {}/layers/0"],
]


@pytest.mark.parametrize("lines", BY_HAND)
def test_a_script_that_edits_both_sides_makes_each_edit_once(daemon, lines):
    for name in ("a.pt", "b.pt"):
        torch.save({"model": Net().state_dict(), "ema": Net().state_dict(), "epoch": 1}, name)
    model, ema = ([line.replace("{}", side) for line in lines] for side in ("model", "ema"))
    orders = [
        [*model, "set epoch 2", *ema],
        [*ema, "set epoch 2", *model],
        [line for pair in zip(model, ema, strict=True) for line in pair],
    ]
    old = torch.load("a.pt")
    for side, own in (("model", model), ("ema", ema)):
        torch.save({side: old[side]}, f"{side}.pt")
        daemon.run(f"{side}.pt", "-c", "; ".join([*own, "save"]))
    for number, order in enumerate(orders):
        daemon.run("a.pt", "-c", "; ".join([*order, f"save {number}.pt"]))
        for side in ("model", "ema"):
            assert_same(torch.load(f"{number}.pt")[side], torch.load(f"{side}.pt")[side])


@pytest.mark.parametrize(
    "script",
    [
        "{model}; rm --renumber ema/module/layers/0",
        "{model}; save; rm --renumber ema/module/layers/0",
        "{model}; unwrap ema; rm --renumber --no-follow ema/layers/0",
        "{model}; rm ema/module/layers/0; rename 'layers.1' layers.0 ema; "
        "rename 'layers.2' layers.1 ema",
        "rm --renumber ema/module/layers/0; save; {model}",
        "rm --renumber 'ema/*/layers/0'; save; {model}",
        "rm ema/n_averaged; {model}",
        "{model}; mv ema kept; rm --renumber kept/module/layers/0; mv kept ema",
        "cp ema kept --no-follow; rm kept/n_averaged; {model}; rm ema; mv kept ema; "
        "rm --renumber ema/module/layers/0",
    ],
)
def test_the_edit_is_not_made_twice(daemon, script):
    old = averaged()
    daemon.run("a.pt", "-c", script.format(model="rm --renumber model/layers/0") + "; save")
    ema = {name.removeprefix("module."): value for name, value in torch.load("a.pt")["ema"].items()}
    ema.pop("n_averaged", None)
    assert_same(ema, with_layers(old, [1, 2]))


def test_a_repeat_warns_and_a_second_one_is_made(opened):
    old, checkpoint = averaged(), opened("a.pt")
    checkpoint.rm(["model/layers/0"], renumber=True)
    for _ in range(2):
        [said] = checkpoint.rm(["ema/module/layers/0"], renumber=True)["warnings"]
        assert "nothing was done" in said
        checkpoint.undo()
    for _ in range(2):
        checkpoint.rm(["ema/module/layers/0"], renumber=True)
    checkpoint.save()
    assert_same(loaded(layers=1), with_layers(old, [2]))


@pytest.mark.parametrize(
    "script",
    [
        "rm --renumber model/layers/0; set @/layers/1/bias 0; rm --renumber @/layers/0",
        "cp model/layers/0 model/layers/3; set @/layers/0/bias 0; cp @/layers/0 @/layers/3",
        "rm --renumber model/layers/0; rename layers blocks; rm --renumber @/blocks/0",
        "rm --renumber model/layers/0; save; rm --renumber 'ema/*/layers/0'",
    ],
)
def test_a_repeat_whose_result_is_in_doubt_is_refused(daemon, script):
    averaged()
    assert "followed `" in daemon.error("a.pt", "-c", script.replace("@", "ema/module"))


def test_a_program_cuts_each_side_s_own_values(opened):
    old, checkpoint = averaged(), opened("a.pt")
    for path in ("model/head/weight", "ema/module/head/weight"):
        checkpoint[path] = checkpoint[path][:5]
    assert torch.equal(checkpoint["ema/module/head/weight"], old["head.weight"][:5])


def test_removing_or_moving_the_model_leaves_the_average(opened):
    old, checkpoint = averaged(), opened("a.pt")
    checkpoint.mv(["model"], "net")
    checkpoint.rm(["net"])
    checkpoint.save()
    assert_same(loaded(), old)


def test_an_average_in_the_same_state_dict(daemon):
    def build(layers):
        return torch.nn.ModuleDict({"net": Net(layers), "ema": AveragedModel(Net(layers))})

    torch.save({"state_dict": (old := build(3).state_dict())}, "a.pt")
    daemon.run("a.pt", "-c", "unwrap; rm --renumber state_dict/net/layers/1; save")
    (new := build(2)).load_state_dict(torch.load("a.pt")["state_dict"])
    assert_same(new.state_dict(), with_layers(old, [0, 2]))


@pytest.mark.parametrize("side", ["state_dict", "current_model_state"])
def test_the_two_state_dicts_of_lightning_s_layout(daemon, side):
    optimizer = torch.optim.Adam((model := Net()).parameters())
    step(model, optimizer)
    old = {"state_dict": Net().state_dict(), "current_model_state": model.state_dict()}
    torch.save(old | {"optimizer_states": [optimizer.state_dict()]}, "a.pt")
    daemon.run("a.pt", "-c", f"rm --renumber {side}/layers/1; save")
    saved, loading = torch.load("a.pt"), torch.optim.Adam((new := Net(2)).parameters())
    for name, weights in old.items():
        assert_same(saved[name], with_layers(weights, [0, 2]))
    loading.load_state_dict(saved["optimizer_states"][0])
    assert_same(moments(new, loading), with_layers(moments(model, optimizer), [0, 2]))


def test_a_teacher_and_an_unknown_average_are_named_and_left(opened):
    flat = {name.replace(".", ""): value for name, value in Net().state_dict().items()}
    torch.save({"model": Net().state_dict(), "teacher": Net().state_dict(), "ema": flat}, "a.pt")
    said = " ".join((checkpoint := opened("a.pt")).rm(["model/layers/2"])["warnings"])
    assert "/teacher" in said
    assert "/ema" in said
    assert checkpoint["teacher/layers/2/bias"].shape == (4,)


@pytest.mark.parametrize("first", [0, 1])
def test_a_list_of_averages(daemon, first):
    def held(model):
        return {name: p for name, p in model.named_parameters() if not first or ".0." not in name}

    old = {name: p.detach() for name, p in held(Net()).items()}
    torch.save({"model": Net().state_dict(), "ema": {"shadow_params": [*old.values()]}}, "a.pt")
    link = "link ema/shadow_params 'model/{embed,layers/{1,2},head}'; " if first else ""
    daemon.run("a.pt", "-c", f"{link}rm --renumber model/layers/1; resize model/embed 9 -f; save")
    new = dict(zip(held(Net(2)), torch.load("a.pt")["ema"]["shadow_params"], strict=True))
    assert_same(new, {name: value[:9] for name, value in with_layers(old, [0, 2]).items()})


def test_stale_hyperparameters_are_named(opened):
    averaged(args=argparse.Namespace(n_layers=3, vocab=10, epochs=10, heads=3))
    checkpoint = opened("a.pt")
    assert checkpoint.rm(["model/layers/2"])["warnings"][0].endswith(": /args/n_layers = 3")
    assert checkpoint.resize("model/embed", 12)["warnings"][-1].endswith(": /args/vocab = 10")


@pytest.mark.reference
def test_timm_s_checkpoint(daemon):
    # Importing timm needs torchvision, and this one file does not.
    package = importlib.util.find_spec("timm") or pytest.skip("timm is not installed")
    average_of = runpy.run_path(f"{Path(package.origin).parent}/utils/model_ema.py")["ModelEmaV3"]
    (old := average_of(Net())).update(model := Net())
    torch.save(
        {"state_dict": model.state_dict(), "state_dict_ema": old.module.state_dict()}, "a.pt"
    )
    daemon.run("a.pt", "-c", "rm --renumber state_dict/layers/1; save")
    (new := average_of(Net(2))).module.load_state_dict(torch.load("a.pt")["state_dict_ema"])
    assert_same(new.state_dict(), with_layers(old.state_dict(), [0, 2]))


@pytest.mark.reference
def test_lightning_resumes(daemon):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, layers, words):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.rates = Net(layers, words), []

        def on_train_start(self):
            self.first = self.snapshot()

        def snapshot(self):
            average = self.trainer.callbacks[0]._average_model.module
            weights = ({k: v.clone() for k, v in m.state_dict().items()} for m in (self, average))
            return [*weights, moments(self, *self.trainer.optimizers)]

        def training_step(self, batch, _):
            self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
            return self.net(batch).square().sum()

        def on_save_checkpoint(self, checkpoint):
            self.last = self.snapshot()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 1e-2)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def fit(module, epochs, resume=None):
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[
                lightning.pytorch.callbacks.WeightAveraging(),
                lightning.pytorch.callbacks.ModelCheckpoint(".", f"epoch{epochs}"),
            ],
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.arange(8), 4), ckpt_path=resume)
        return module

    old = fit(Module(3, 10), 1).last
    script = "rm --renumber state_dict/net/layers/1; resize state_dict/net/embed 12; lr 8e-5"
    said = daemon.run("epoch1.ckpt", "-c", f"{script}; save b.ckpt").stderr
    assert "/hyper_parameters/layers = 3" in said
    assert "/hyper_parameters/words = 10" in said
    new = fit(Module(2, 12), 2, "b.ckpt")
    for found, wanted in zip(new.first, old, strict=True):
        assert_same(
            {name: value[:10] for name, value in found.items()}, with_layers(wanted, [0, 2])
        )
    assert new.rates == pytest.approx([8e-5, 7e-5])
    said = daemon.run("b.ckpt", "set", "-n", "state_dict/net/layers/0/bias", 7).stderr
    assert "/current_model_state is a copy" in said
