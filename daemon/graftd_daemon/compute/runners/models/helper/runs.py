"""Answer a request: map the weights, build the models, run them, and let go of everything."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from graftd_daemon.compute.runners.models.helper import language, loader, outputs, tokenizer
from graftd_daemon.compute.runners.models.helper.memory import Blocks
from graftd_daemon.compute.runners.models.requests import (
    Answer,
    Compare,
    Comparison,
    Evaluate,
    Evaluation,
    Memory,
)
from graftd_daemon.core import progress
from graftd_protocol.errors import Error, UsageError, from_os_error

Found = TypeVar("Found", bound=Answer)


def _answer(
    work: Callable[[Blocks], Found], memories: list[Memory], descriptors: Sequence[int]
) -> Found:
    task = progress.Task()

    def run() -> Found | Error:
        """Return an error without its traceback, which would keep the weights mapped."""
        try:
            with loader.explained("the weights cannot be mapped"):
                blocks = Blocks(memories, descriptors)
            with task.running(), torch.no_grad(), blocks.guard():
                return work(blocks)
        except OSError as error:
            return from_os_error(error)
        except Error as error:
            return type(error)(str(error))

    found = run()
    # Models hold cycles, and `unload` frees nothing while one maps a block. Freezing what
    # survives spares the next collection a walk over all of transformers.
    gc.collect()
    gc.freeze()
    torch.cuda.empty_cache()
    if isinstance(found, Error):
        raise found
    found.notices, found.warnings = task.notices, task.warnings
    return found


def evaluate(request: Evaluate, descriptors: Sequence[int]) -> Evaluation:
    def work(blocks: Blocks) -> Evaluation:
        model = loader.load(request.model, blocks)
        if reason := language.why_not_causal(model):
            raise UsageError(f"{reason}, so it has no perplexity; `compare` compares its outputs")
        encoder = tokenizer.tokenizer_of(request.model)
        return language.evaluate(model, encoder, request.text, request.window, request.generate)

    return _answer(work, request.blocks, descriptors)


def compare(request: Compare, descriptors: Sequence[int]) -> Comparison:
    def work(blocks: Blocks) -> Comparison:
        models = [loader.load(spec, blocks) for spec in (request.before, request.after)]
        if request.text is None or request.files:
            return outputs.compare(request, models)
        if reason := next(filter(None, map(language.why_not_causal, models)), None):
            progress.notice(f"{reason}, so outputs are compared, and not predictions")
            return outputs.compare(request, models)
        encoder = tokenizer.shared_tokenizer(request.before, request.after, request.text)
        return language.compare(models, encoder, request.text, request.window, request.scoring)

    return _answer(work, request.blocks, descriptors)
