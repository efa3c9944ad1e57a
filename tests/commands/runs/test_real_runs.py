"""Runs that real trainers leave: quiet when healthy, and a planted divergence is found."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import graftd
from support.tiny_llama import llama

pytestmark = pytest.mark.filterwarnings("ignore")


def _train(model, folder, callbacks=()):
    torch.manual_seed(0)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=21,
        warmup_steps=9,
        learning_rate=3e-3,
        save_steps=3,
        logging_steps=3,
        eval_strategy="steps",
        eval_steps=6,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=list(callbacks)
    )
    trainer.train()
    return trainer


def _gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def test_a_healthy_trainer_with_warm_up_and_zero_biases(daemon):
    trainer = _train(_gpt2(), "out")
    trainer.save_model()
    run = graftd.Run("out")
    assert run.timeline()["suspect"] is None
    rows = run.table()["rows"]
    assert [row["step"] for row in rows] == [*range(3, 22, 3), None]
    assert {row["health"] for row in rows} == {"ok"}
    log = json.loads(Path("out/checkpoint-12/trainer_state.json").read_text())["log_history"]
    assert rows[3]["values"]["/eval_loss"] == log[-1]["eval_loss"]
    assert rows[3]["values"]["/loss"] == log[-2]["loss"]
    assert rows[4]["values"]["/eval_loss"] is None  # there was no evaluation at its step
    os.truncate("out/checkpoint-6/optimizer.pt", 100)
    os.unlink("out/checkpoint-9/model.safetensors")
    health = [row["health"] for row in run.table()["rows"]]
    assert health[:4] == ["ok", "damaged", "unreadable", "ok"]
    assert graftd.Run("out/checkpoint-1?").each("rm __optimizer__; save")["ok"]
    assert [file.parent.name for file in sorted(Path("out").glob("*-1*/optimizer.pt"))] == []
    transformers.GPT2LMHeadModel.from_pretrained("out/checkpoint-12")


def test_a_healthy_lora_whose_b_starts_at_zero(daemon):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    model.save_pretrained("out/checkpoint-0")
    _train(model, "out")
    result = graftd.Run("out").timeline(tensors=True)
    assert result["suspect"] is None
    assert {row["norms"][0] for row in result["rows"] if "lora_B" in row["path"]} == {0}


def test_a_trainer_whose_rate_spikes(daemon):
    class Spike(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step == 13:
                for group in optimizer.param_groups:
                    group["lr"] = 0.5

    _train(llama(), "out", [Spike()])
    suspect = graftd.Run("out").timeline()["suspect"]
    assert (suspect["kind"], Path(suspect["file"]).name) == ("jump", "checkpoint-15")


@pytest.mark.reference
@pytest.mark.parametrize("factor", [1, 20, float("nan")])
def test_lightning(daemon, factor):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))

        def training_step(self, batch):
            loss = (self.net(batch) - batch[:, :1]).square().mean()
            self.log("train_loss", loss)
            return loss

        def on_train_batch_end(self, *_):
            if self.global_step == 18:
                self.net[2].weight.data *= factor

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=28)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    torch.manual_seed(0)
    saver = lightning.pytorch.callbacks.ModelCheckpoint("run", monitor="train_loss", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=7, accelerator="cpu", callbacks=[saver], **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=8))
    suspect = graftd.Run("run").timeline()["suspect"]
    if factor == 1:
        assert suspect is None
        assert graftd.Run("run").table()["best"]["file"] == saver.best_model_path
    elif factor == 20:
        assert (suspect["step"], suspect["path"]) == (20, "/state_dict/net/2/weight")
    else:
        assert (suspect["step"], suspect["kind"]) == (20, "nan")
