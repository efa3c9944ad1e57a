"""Tiny runs of transformers' Trainer, and what it holds once it has resumed."""

import torch
import transformers

from support.networks import moments

SIZES = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
DATA = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8


def model_of(kind="Llama", layers=3, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(num_hidden_layers=layers, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


class Watcher(transformers.TrainerCallback):
    """Keeps the moments from before the first step, and the rate of every step."""

    def __init__(self):
        self.first, self.last, self.rates = None, None, []

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if self.first is None:
            self.first = moments(model, optimizer)
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_save(self, args, state, control, model, optimizer, **_):
        self.last = moments(model, optimizer)
        control.should_training_stop = True


def train(model, folder, resume=None):
    """Take two steps of ten, and save `checkpoint-N`."""
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=10,
        save_steps=2,
        learning_rate=1e-2,
        weight_decay=0.01,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    watcher = Watcher()
    trainer = transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=[watcher])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return watcher


def resume(folder, model=None):
    model = model or transformers.AutoModelForCausalLM.from_pretrained(folder)
    return train(model, "resumed", folder)
