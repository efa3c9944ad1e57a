"""What the daemon asks of the process that runs models, and its answers."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from graftd_daemon.compute.runners.messages import ComparedOutput, Fed, Scoring
from graftd_daemon.models.hf.helper.process import Helper, Request

# A process of its own, so that `check` never waits for a run. Weights load on one thread, which
# is faster when nothing is copied, and keeps the loader under the guard against writes. Threads
# that spin while they wait would make a run many times slower on a busy machine.
RUNNER = Helper(environment={"HF_DEACTIVATE_ASYNC_LOAD": "1", "OMP_WAIT_POLICY": "PASSIVE"})


class Memory(Struct):
    """A resident block: an index into the request's descriptors, or the worker's handle."""

    nbytes: int
    descriptor: int | None = None
    handle: dict[str, Any] | None = None


class Weight(Struct, array_like=True):
    """A tensor in one of the blocks. `start` and `nbytes` are its storage's, in bytes."""

    block: int
    start: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Model(Struct):
    """A model to build. The three settings are JSON, with the session's edits."""

    title: str
    folder: str
    config: str
    generation_config: str
    tokenizer_folder: str
    tokenizer_config: str | None  # None for the file in `tokenizer_folder`
    weights: dict[str, Weight] = {}


class Answer(Struct, kw_only=True):
    notices: list[str] = []
    warnings: list[str] = []


class Evaluation(Answer, kw_only=True):
    perplexity: float
    loss: float
    tokens: int
    windows: int
    generated: str | None
    dtype: str
    copied_bytes: int


class Perplexities(Struct):
    before: float
    after: float


class Comparison(Answer, kw_only=True):
    equal: bool
    inputs: list[Fed] = []
    outputs: list[ComparedOutput] = []
    kl: float | None = None
    agreement: float | None = None
    perplexity: Perplexities | None = None
    tokens: int | None = None


class Evaluate(Request[Evaluation], frozen=True):
    blocks: list[Memory]
    model: Model
    text: str
    window: int | None
    generate: int

    def answer(self, descriptors: Sequence[int]) -> Evaluation:
        from graftd_daemon.compute.runners.models.helper import runs

        return runs.evaluate(self, descriptors)


class Compare(Request[Comparison], frozen=True):
    blocks: list[Memory]
    before: Model
    after: Model
    text: str | None
    window: int | None
    files: list[tuple[str | None, str]]  # each with the name of its input, if one was given
    scoring: Scoring

    def answer(self, descriptors: Sequence[int]) -> Comparison:
        from graftd_daemon.compute.runners.models.helper import runs

        return runs.compare(self, descriptors)
