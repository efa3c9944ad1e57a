"""`eval`: the perplexity of the session's language model on a text, and a sample."""

from typing import Annotated

from msgspec import Meta

from graftd_daemon.commands.framework import model_run
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Result, query
from graftd_daemon.compute.runners.models.requests import Evaluate
from graftd_protocol.errors import UsageError


class Evaluated(Result, kw_only=True):
    """`loss` is the mean over all `tokens` but the first, in nats. `perplexity` is its exponential.

    `copiedBytes` counts the weights that transformers converted, and so did not use in place.
    """

    perplexity: float
    loss: float
    tokens: int
    windows: int
    generated: str | None
    device: str
    dtype: str
    copied_bytes: int


@query(
    "eval",
    "Inspect",
    "eval --file sample.txt",
    "eval --text 'The capital of France is' --generate 20",
    since="0.2.0",
)
def evaluate(
    call: Call,
    text: model_run.Text = None,
    file: model_run.TextFile = None,
    generate: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        Flag("--generate", "continue the text with up to N likeliest tokens", "N"),
    ] = 0,
    window: model_run.Window = None,
    tokenizer: model_run.Tokenizer = None,
) -> Evaluated:
    """Run the language model on a text, unsaved edits included, and give its perplexity.

    It runs in transformers, on the device where its tensors are resident. Those that are not
    resident are loaded, and stay for the next run.
    """
    content = model_run.text_from(text, file)
    if content is None:
        raise UsageError("eval needs --text TEXT or --file FILE")
    subject = model_run.subject("the model", call.session.checkpoint, call.root, tokenizer)
    found, device = model_run.run(
        call,
        [subject],
        lambda blocks, models: Evaluate(blocks, models[0], content, window, generate),
    )
    return Evaluated(
        perplexity=found.perplexity,
        loss=found.loss,
        tokens=found.tokens,
        windows=found.windows,
        generated=found.generated,
        device=device,
        dtype=found.dtype,
        copied_bytes=found.copied_bytes,
    )
