"""Run two models once on the same inputs, and compare every tensor that they return."""

import os
from typing import Any

import ml_dtypes
import torch
from msgspec.structs import replace

from graftd_daemon.compute.runners import scores
from graftd_daemon.compute.runners.engines import Array, Arrays
from graftd_daemon.compute.runners.messages import Fed
from graftd_daemon.compute.runners.models.helper import inputs, language, tokenizer
from graftd_daemon.compute.runners.models.helper.loader import Loaded
from graftd_daemon.compute.runners.models.requests import Compare, Comparison
from graftd_daemon.core import progress
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import printable

Inputs = dict[str, tuple[torch.Tensor, str]]  # each value, and where it came from


def _array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        values: Array = tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return values
    return tensor.cpu().numpy()


def _text_inputs(request: Compare, models: list[Loaded], text: str) -> Inputs:
    encoder = tokenizer.shared_tokenizer(request.before, request.after, text)
    ids = tokenizer.encode(encoder, text)
    if not ids:
        raise UsageError("the text has no tokens")
    for model in models:
        if not request.files:
            tokenizer.check_range(model, encoder, ids, language.table_size(model))
    contexts = filter(None, map(language.context, models))
    if len(ids) > (most := min([encoder.model_max_length, *contexts])):
        raise UsageError(f"the text is {len(ids):,} tokens, and the model takes {most:,}")
    return {"input_ids": (torch.tensor([ids]), "the text")}


def _inputs(request: Compare, models: list[Loaded]) -> Inputs:
    given = {} if request.text is None else _text_inputs(request, models, request.text)
    for name, file in request.files:
        for key, value in inputs.read(models[::-1], name, file).items():
            if key in given:
                raise UsageError(f"both {given[key][1]} and {file} give {key}")
            if isinstance(value, torch.Tensor):
                given[key] = value, os.path.basename(file)
    config = models[1].module.config
    start = getattr(config, "decoder_start_token_id", None)
    if config.is_encoder_decoder and "decoder_input_ids" not in given and start is not None:
        if "input_ids" in given:
            ids = given["input_ids"][0]
            shifted = torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], 1)
            given["decoder_input_ids"] = shifted, "the start token, then input_ids"
        elif given:
            batch = len(next(iter(given.values()))[0])
            given["decoder_input_ids"] = torch.full((batch, 1), start), "the start token"
    return given


def _run(model: Loaded, given: Inputs) -> Arrays:
    device, dtype = model.module.device, model.module.dtype
    feeds = {
        name: value.to(device, dtype if value.is_floating_point() else None, copy=True)
        for name, (value, _) in given.items()
    }
    torch.manual_seed(0)  # some models draw masks or noise even when they are not training
    found = model(**feeds).items()
    return {name: _array(value) for name, value in found if isinstance(value, torch.Tensor)}


def _labels(model: Loaded) -> list[str]:
    table: dict[int, Any] = getattr(model.module.config, "id2label", None) or {}
    labels = [str(table.get(index, "")) for index in range(len(table))]
    return [] if labels == [f"LABEL_{index}" for index in range(len(table))] else labels


def compare(request: Compare, models: list[Loaded]) -> Comparison:
    """`models` are the one before and the one after."""
    given, scoring = _inputs(request, models), request.scoring
    theirs, ours = (_run(model, given) for model in models)
    labels = _labels(models[1]), _labels(models[0])
    if scoring.labels:
        labels = (scores.read_labels(scoring.labels),) * 2
    if not (ours or theirs):
        raise UsageError("the models return no tensors to compare")
    if all(labels) and labels[0] != labels[1]:
        progress.warn("the two models name their classes differently; scores are matched by index")
    outputs = [
        scores.compare(
            (name if name in ours else None, name if name in theirs else None),
            ours,
            theirs,
            labels,
            scoring if name.startswith("logits") else replace(scoring, top=0),
        )
        for name in ours | theirs
    ]
    fed = [
        Fed(printable(name), scores.dtype_of(_array(value)), list(value.shape), printable(source))
        for name, (value, source) in given.items()
    ]
    return Comparison(equal=all(output.equal for output in outputs), inputs=fed, outputs=outputs)
