"""Build a model over resident weights, and refuse one that the loader would complete at random."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import modeling_utils

from graftd_daemon.compute.runners.models.helper.memory import Blocks
from graftd_daemon.compute.runners.models.requests import Model
from graftd_daemon.core import progress, tree
from graftd_daemon.models.hf.architecture import ONLY_FOR_TRAINING, UnknownArchitectureError
from graftd_daemon.models.hf.helper import meta_model
from graftd_protocol.errors import DeviceError, Error, UsageError
from graftd_protocol.units import counted, format_size, listed

_PLAIN_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MOST_MISSING_VALUES = 1 << 28  # the loader would allocate these before it reports them


class Loaded(NamedTuple):
    spec: Model
    module: Any
    copied_bytes: int

    def __call__(self, **inputs: Any) -> Any:
        with explained(f"{self.spec.title} does not run"):
            return self.module(**inputs)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn whatever transformers or torch raises into an error that says what failed."""
    try:
        yield
    except UnknownArchitectureError as error:
        raise UsageError(f"{failure}: {error}") from None
    except Error:
        raise
    except Exception as error:
        reason = f"{failure}: {meta_model.summary(error)}"
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        raise (DeviceError if is_memory or "CUDA error" in reason else UsageError)(reason) from None


def _names(keys: Iterable[str]) -> str:
    return listed(sorted(keys, key=tree.natural), 4)


def _check_before_loading(spec: Model, outline: Any) -> None:
    parameters = dict(outline.named_parameters())
    kinds = {name.rpartition(".")[2] for name, p in parameters.items() if p.is_floating_point()}
    for key, weight in spec.weights.items():
        if weight.dtype not in _PLAIN_FLOATS and key.rpartition(".")[2] in kinds:
            raise UsageError(
                f"{spec.title} is not run: {key} is {weight.dtype}, and graftd does not decode "
                "quantized weights for a run"
            )
    tied = outline.all_tied_weights_keys
    expected = sum(p.numel() for name, p in parameters.items() if name not in tied)
    stored = sum(prod(weight.shape) for weight in spec.weights.values())
    if expected - stored > _MOST_MISSING_VALUES:
        raise UsageError(
            f"{spec.title} is not run: its config describes {expected:,} parameters, and it holds "
            f"{stored:,}; `check` lists what is missing"
        )


def _check_report(spec: Model, module: Any, report: dict[str, Any]) -> None:
    missing = [key for key in report["missing_keys"] if not key.endswith(ONLY_FOR_TRAINING)]
    faults = [f"it lacks {_names(missing)}"] if missing else []
    if misshapen := sorted(report["mismatched_keys"]):
        shapes = [f"{k} is {list(got)} and should be {list(due)}" for k, got, due in misshapen]
        faults.append(listed(shapes, 2))
    if faults:
        raise UsageError(
            f"{spec.title} is not run, since transformers would fill weights at random: by its "
            f"config, {'; '.join(faults)}"
        )
    if extra := report["unexpected_keys"]:
        progress.warn(
            f"{spec.title} runs without {counted(len(extra), 'tensor')} that "
            f"{type(module).__name__} has no place for: {_names(extra)}"
        )
    excused = module._keys_to_ignore_on_load_missing or ()
    made_up = [
        name
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
        and any(re.search(pattern, name) for pattern in excused)
        and not any(name.endswith(key) for key in spec.weights)
    ]
    if made_up:
        progress.warn(f"{spec.title} lacks {_names(made_up)}, which transformers fills in itself")


def load(spec: Model, blocks: Blocks) -> Loaded:
    """Build the model as `from_pretrained` would from a save of it, with dropout off."""
    with explained(f"{spec.title} cannot be built"):
        config = meta_model.parse_config(spec.config)
        kind: Any = meta_model.model_class(config)
        if "auto_map" in json.loads(spec.config):
            progress.warn(f"{spec.title} runs as transformers' {kind.__name__}, not its own code")
        _check_before_loading(spec, meta_model.build(spec.config))
        # The warm-up would reserve a second model's worth of the GPU.
        with mock.patch.object(modeling_utils, "caching_allocator_warmup"):
            module, report = kind.from_pretrained(
                None,
                config=config,
                state_dict={key: blocks.tensor(weight) for key, weight in spec.weights.items()},
                device_map=blocks.device,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    _check_report(spec, module, report)
    copied = sum(p.nbytes for p in module.parameters() if not blocks.holds(p))
    dtype = str(module.dtype).removeprefix("torch.")
    if others := {w.dtype for w in spec.weights.values() if w.dtype in _PLAIN_FLOATS} - {dtype}:
        progress.notice(
            f"{spec.title} has {listed(sorted(others))} weights, and transformers loads it as "
            f"{dtype}, which copies {format_size(copied)}; `dtype` in the config decides"
        )
    return Loaded(spec, module.eval(), copied)
