"""What running a language model gives."""

from __future__ import annotations

from graftd_protocol.paths import printable
from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_PROMPT_TAIL = 60


def _figure(number: float) -> str:
    return f"{number:,.2f}" if number < 1e9 else f"{number:.3g}"


def show_eval(console: Console, params: Json, result: Json) -> None:
    tokens = counted(result["tokens"], "token")
    facts = f"loss {result['loss']:.4f}, {tokens}, {result['dtype']} on {result['device']}"
    perplexity = console.paint(_figure(result["perplexity"]), "bold")
    console.write(f"perplexity {perplexity}  {console.paint(facts, 'dim')}")
    if result["generated"] is not None:
        prompt = params.get("text") or ""
        if len(prompt) > _PROMPT_TAIL or not prompt:
            prompt = "..." + prompt[-_PROMPT_TAIL:]
        start, rest = (
            "\n".join(map(printable, text.split("\n"))) for text in (prompt, result["generated"])
        )
        console.write(console.paint(start, "dim") + rest)


def show_predictions(console: Console, params: Json, result: Json) -> None:
    """Print how the predictions of two language models differ."""
    before, after = result["perplexity"]["before"], result["perplexity"]["after"]
    ratio = after / before
    change: Cell = (
        f"{ratio - 1:+.1%}" if ratio < 2 else f"{ratio:,.1f}x" if ratio < 1e6 else f"{ratio:.2g}x",
        "red" if ratio > 1 else "green",
    )
    if result["equal"]:
        change = "the same predictions", "green"
    title = "other" if params.get("other") else "saved"
    predictions = counted(result["tokens"] - 1, "prediction")
    rows: list[list[Cell]] = [
        [("perplexity", "dim"), f"{_figure(before)} {title}, {_figure(after)} edited", change],
        [("KL", "dim"), f"{result['kl']:.4g} nats a token"],
        [("agreement", "dim"), f"{result['agreement']:.1%} of {predictions}"],
    ]
    console.table(rows)
