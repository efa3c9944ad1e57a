"""Score a text under causal language models: perplexity, divergence and a greedy sample."""

import json
import math
from typing import Any

import torch
from transformers import GenerationConfig

from graftd_daemon.compute.runners.messages import Scoring
from graftd_daemon.compute.runners.models.helper.loader import Loaded, explained
from graftd_daemon.compute.runners.models.helper.tokenizer import check_range, encode
from graftd_daemon.compute.runners.models.requests import Comparison, Evaluation, Perplexities
from graftd_daemon.core import progress
from graftd_protocol.errors import UsageError
from graftd_protocol.units import counted

_USUAL_WINDOW = 4096  # a window's logits take its length times the vocabulary
_ROWS = 128  # of logits, widened at a time
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")

_is_causal: dict[str, bool] = {}


def _looks_ahead(model: Loaded) -> bool:
    """Whether a later token changes an earlier prediction, as in BERT with a causal head."""
    ids = torch.tensor([[3, 4, 5], [3, 6, 7]], device=model.module.device) % table_size(model)
    logits = model(input_ids=ids, use_cache=False).logits[:, 0]
    first, second = logits.float().nan_to_num(0, 0, 0)
    rounding = max(4 * torch.finfo(model.module.dtype).eps, 1e-5)
    return bool((first - second).abs().max() > rounding * first.abs().max())


def why_not_causal(model: Loaded) -> str | None:
    """Say why a model does not predict each token from those before it, or None if it does."""
    module, name = model.module, type(model.module).__name__
    if module.config.is_encoder_decoder:
        return f"{name} is an encoder-decoder"
    if not module.can_generate() or module.main_input_name != "input_ids":
        return f"{name} does not predict the next token of a text"
    # Sizes do not bear on it, so cutting layers needs no new trial.
    settings = module.config.get_text_config().to_dict().items()
    key = repr([name, *((k, v) for k, v in settings if isinstance(v, bool | str))])
    if key not in _is_causal:
        _is_causal[key] = not _looks_ahead(model)
    return None if _is_causal[key] else f"{name} sees later tokens, as it is configured"


def table_size(model: Loaded) -> int:
    with explained(f"{model.spec.title} does not take text"):
        return len(model.module.get_input_embeddings().weight)


def context(model: Loaded) -> int | None:
    config = model.module.config.get_text_config()
    sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((size for size in sizes if isinstance(size, int) and size > 1), None)


def _window(models: list[Loaded], asked: int | None) -> int:
    longest = min(filter(None, map(context, models)), default=None)
    if asked and longest and asked > longest:
        raise UsageError(f"--window {asked} is longer than the model's context of {longest:,}")
    return asked or min(longest or _USUAL_WINDOW, _USUAL_WINDOW)


def _cut(ids: list[int], size: int, tokenizer: Any) -> list[list[int]]:
    """Cut a text into windows that overlap by one token, so each but the first is scored once."""
    windows = [ids[start : start + size] for start in range(0, len(ids) - 1, size - 1)]
    if ids[0] == tokenizer.bos_token_id:  # such a model has never seen a text without it
        return [[ids[0], *window[1:]] for window in windows]
    return windows


def _windows(
    models: list[Loaded], tokenizer: Any, ids: list[int], asked: int | None
) -> list[list[int]]:
    if len(ids) < 2:
        raise UsageError(f"the text is {counted(len(ids), 'token')}, and a prediction needs two")
    for model in models:
        check_range(model, tokenizer, ids, table_size(model))
    size = _window(models, asked)
    windows = _cut(ids, size, tokenizer)
    if len(windows) > 1:
        progress.notice(
            f"the text is scored in {len(windows):,} separate windows of up to {size:,} tokens"
        )
    return windows


class _Scorer:
    """One model's predictions, and the loss that they add up to."""

    def __init__(self, model: Loaded, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._total, self._count = 0.0, 0

    def score(self, window: list[int]) -> tuple[torch.Tensor, ...]:
        """Add a window's loss, and return its logits in runs of rows."""
        ids = torch.tensor(window, device=self._model.module.device)
        logits = self._model(input_ids=ids[None], use_cache=False).logits[0, -len(window) : -1]
        check_range(self._model, self._tokenizer, window, logits.shape[-1])
        runs: tuple[torch.Tensor, ...] = logits.split(_ROWS)
        for rows, targets in zip(runs, torch.split(ids[1:], _ROWS), strict=True):
            loss = torch.nn.functional.cross_entropy(rows.float(), targets, reduction="sum").item()
            if not math.isfinite(loss):
                raise UsageError(
                    f"{self._model.spec.title} gives NaN or infinite logits in {logits.dtype}, so "
                    "it has no perplexity; `check` finds such weights, and `stats` very large ones"
                )
            self._total += loss
            self._count += len(targets)
        return runs

    @property
    def loss(self) -> float:
        return self._total / self._count

    @property
    def perplexity(self) -> float:
        try:
            return math.exp(self.loss)
        except OverflowError:
            raise UsageError(
                f"the perplexity of {self._model.spec.title} overflows: its loss is {self.loss:.6g}"
            ) from None


def _continue(model: Loaded, tokenizer: Any, ids: list[int], count: int, window: int) -> str:
    """The likeliest token, `count` times or until one that ends a text."""
    room = min(window, (context(model) or window + count) - count)
    if room < 2:
        raise UsageError(f"--generate {count} leaves no room in a context of {context(model):,}")
    if len(ids) > room:
        progress.notice(f"the sample continues the text's last {room:,} tokens")
        ids = [ids[0] if ids[0] == tokenizer.bos_token_id else ids[-room], *ids[1 - room :]]
    prompt = torch.tensor([ids], device=model.module.device)
    with explained(f"{model.spec.title} does not generate"):
        usual = model.module.generation_config.eos_token_id
        ends = json.loads(model.spec.generation_config).get("eos_token_id", usual)
        greedy = GenerationConfig(eos_token_id=ends)  # type: ignore[no-untyped-call]
        model.module.generation_config = greedy
        tokens = model.module.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
        )[0].tolist()
        # Decoded alone, the new tokens could lose a leading space.
        whole, start = tokenizer.decode(tokens), tokenizer.decode(ids)
        new = (
            whole[len(start) :] if whole.startswith(start) else tokenizer.decode(tokens[len(ids) :])
        )
    return str(new)


def evaluate(
    model: Loaded, tokenizer: Any, text: str, window: int | None, generate: int
) -> Evaluation:
    ids, scorer = encode(tokenizer, text), _Scorer(model, tokenizer)
    windows = _windows([model], tokenizer, ids, window)
    for each in windows:
        scorer.score(each)
    size = _window([model], window)
    return Evaluation(
        perplexity=scorer.perplexity,
        loss=scorer.loss,
        tokens=len(ids),
        windows=len(windows),
        generated=_continue(model, tokenizer, ids, generate, size) if generate else None,
        dtype=str(model.module.dtype).removeprefix("torch."),
        copied_bytes=model.copied_bytes,
    )


def _divergence(before: torch.Tensor, after: torch.Tensor) -> float:
    """The sum over rows of KL(before, after)."""
    old, new = before.shape[1], after.shape[1]
    if new < old:
        progress.warn(
            f"the vocabulary shrank from {old:,} to {new:,} tokens, so KL is over those that remain"
        )
    elif new > old:
        progress.notice(f"the vocabulary grew from {old:,} to {new:,} tokens")
    log_p = before[:, :new].double().log_softmax(-1)
    log_q = after.double().log_softmax(-1)[:, :old]
    total = torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum().item()
    if not math.isfinite(total):
        raise UsageError("KL is infinite: the edited model rules out tokens that the other allows")
    return total


def compare(
    models: list[Loaded], tokenizer: Any, text: str, window: int | None, scoring: Scoring
) -> Comparison:
    ids = encode(tokenizer, text)
    before, after = (_Scorer(model, tokenizer) for model in models)
    divergence, agreed, is_equal = 0.0, 0, True
    for each in _windows(models, tokenizer, ids, window):
        for old, new in zip(before.score(each), after.score(each), strict=True):
            divergence += _divergence(old, new)
            agreed += int((old.argmax(-1) == new.argmax(-1)).sum())
            is_equal &= old.shape == new.shape and torch.allclose(
                new.float(), old.float(), scoring.rtol, scoring.atol
            )
    return Comparison(
        equal=is_equal,
        kl=max(divergence / (len(ids) - 1), 0.0),
        agreement=agreed / (len(ids) - 1),
        perplexity=Perplexities(before.perplexity, after.perplexity),
        tokens=len(ids),
    )
