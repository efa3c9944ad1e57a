"""What transformers expects of a model's weights, asked of transformers itself.

A helper process builds the config's model on the meta device, so graftd keeps no table of models.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from graftd_daemon.core.limits import MAX_BUILD_BYTES, MAX_BUILD_SECONDS
from graftd_daemon.models.hf.helper import process
from graftd_daemon.models.hf.helper.process import Helper, HelperError, Reply, Request
from graftd_protocol.errors import Error

Shapes = dict[str, tuple[int, ...]]

# Healthy models are published without these, since inference does not read them.
ONLY_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed")
_KEYS_PER_SECOND = 1000  # the loader does several times as many

HELPER = Helper(
    memory_bytes=MAX_BUILD_BYTES,
    environment={
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
    },
)


class UnknownArchitectureError(Error):
    """transformers cannot say what a config describes. The message is a clause that says why."""

    code = 1100  # it crosses only from the helper to the daemon


class BadConfigError(UnknownArchitectureError):
    """transformers knows the architecture, and refuses this config of it."""

    code = 1101


class Layer(msgspec.Struct, frozen=True):
    kind: str  # its class
    # By dotted name within the layer: each module's class, and the `repr` of each plain attribute.
    settings: dict[str, str]


class Stack(msgspec.Struct, frozen=True):
    """A `ModuleList` of the built model."""

    path: str
    stored: str | None  # what precedes the layer number in stored keys, if they have one
    layers: list[Layer]


class Architecture(msgspec.Struct, frozen=True):
    name: str  # the model's class
    prefix: str  # of the base model, which the loader adds or removes as needed
    shapes: Shapes  # what `save_pretrained` writes
    tied: dict[str, str]  # the keys that it leaves out, each with the key that it repeats
    optional: list[str]  # patterns of keys that the loader does not miss
    ignored: list[str]  # patterns of keys that the loader drops in silence
    stacks: list[Stack]


class Describe(Request[Architecture], frozen=True):
    config: str

    def answer(self, descriptors: Sequence[int]) -> Architecture:
        from graftd_daemon.models.hf.helper import description, meta_model

        return description.describe(meta_model.build(self.config))


def describe(config: Mapping[str, object]) -> Architecture:
    """Describe the model of a `config.json`, or raise `UnknownArchitectureError`."""
    return _describe(json.dumps(config))


@lru_cache(maxsize=16)
def _describe(config: str) -> Architecture:
    return ask(Describe(config))


class Misshapen(msgspec.Struct, frozen=True):
    stored: tuple[int, ...]
    expected: tuple[int, ...]


class Misfit(msgspec.Struct, frozen=True):
    """What the loader would report, by stored key. It is empty for weights that fit."""

    name: str  # the model's class
    missing: Shapes = {}
    misshapen: dict[str, Misshapen] = {}
    extra: list[str] = []


class Load(Request[Misfit], frozen=True):
    config: str
    shapes: Shapes

    def answer(self, descriptors: Sequence[int]) -> Misfit:
        from graftd_daemon.models.hf.helper import dry_load, meta_model

        return dry_load.misfit(meta_model.build(self.config), self.shapes)


def misfit(config: Mapping[str, object], shapes: Shapes) -> Misfit:
    """Hold stored keys and shapes against a config's model, or raise `UnknownArchitectureError`."""
    return _misfit(json.dumps(config), tuple(shapes.items()))


@lru_cache(maxsize=4)
def _misfit(config: str, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Misfit:
    return ask(Load(config, dict(shapes)), MAX_BUILD_SECONDS + len(shapes) // _KEYS_PER_SECOND)


def ask(request: Request[Reply], seconds: float = MAX_BUILD_SECONDS) -> Reply:
    """Put a request to the helper that builds models, under its limits."""
    if not process.is_installed():
        raise UnknownArchitectureError(f"transformers is not installed ({process.INSTALL})")
    try:
        return HELPER.ask(request, seconds=seconds)
    except HelperError as error:
        raise UnknownArchitectureError(str(error)) from None
