"""Tiny models with adapters, made by PEFT."""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from support import architectures, tiny_models

WEIGHTS = "adapter/adapter_model.safetensors"


def base(kind, folder="base", **settings):
    """Save a model, by its class or its type, and return it as transformers loads it."""
    if kind in architectures.TYPES:
        assert architectures.save_tiny(kind, folder)
        return architectures.model_class(kind).from_pretrained(folder)
    return type(tiny_models.save_text_model(kind, folder, **settings)).from_pretrained(folder)


def adapted(model, embeddings=False, **options):
    """Give a model an adapter that looks trained, and save it as `adapter`."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained("adapter", save_embedding_layers=embeddings)
    return model.eval()


def merged_by_peft(model, folder):
    assert Path(folder, "adapter_model.safetensors").is_file()  # or PEFT would ask the hub for it
    return peft.PeftModel.from_pretrained(model, folder).merge_and_unload()


def rewrite(change):
    weights = change(load_file(WEIGHTS))
    save_file({key: tensor.clone() for key, tensor in weights.items()}, WEIGHTS)


def configure(**settings):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_loads_as(folder, model, **tolerances):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), **tolerances)
