"""`compare`: run the edited model or graph and another on the same input."""

import os
from typing import Annotated, Literal

from msgspec import Meta

from graftd_daemon.commands.framework import model_run, other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Result, query
from graftd_daemon.commands.graphs import graph_trial
from graftd_daemon.compute.runners import text_file
from graftd_daemon.compute.runners.messages import ComparedOutput, Fed, Scoring
from graftd_daemon.compute.runners.models.requests import Compare, Perplexities
from graftd_daemon.core import progress
from graftd_daemon.graph.view import dialect_of
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

Count = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
Tolerance = Annotated[float, Meta(ge=0)]


class Outcomes(Result, kw_only=True):
    """`equal` says that both sides have every output, and agree within the tolerances.

    Causal language models give the last four fields in place of `inputs` and `outputs`. `kl` is
    the mean over tokens of KL(before, after), and `agreement` the share of equal top tokens.
    """

    inputs: list[Fed]
    outputs: list[ComparedOutput]
    equal: bool
    kl: float | None = None
    agreement: float | None = None
    perplexity: Perplexities | None = None
    tokens: int | None = None


def _named_file(text: str) -> tuple[str | None, str]:
    name, equals, rest = text.partition("=/")
    return (name, f"/{rest}") if equals and not os.path.exists(text) else (None, text)


def _refuse_flags(kind: str, **given: object) -> None:
    if flags := [f"--{name}" for name, value in given.items() if value]:
        raise UsageError(f"compare does not take {listed(flags)} for {kind}")


def _compare_models(
    call: Call,
    other: str | None,
    text: str | None,
    files: list[tuple[str | None, str]],
    window: int | None,
    tokenizer: str | None,
    scoring: Scoring,
) -> Outcomes:
    source = call.session.checkpoint
    after = model_run.subject("the edited model", source, call.root, tokenizer)
    if text is None and not files:
        raise UsageError("say what to run the models on: --text, --file or --input")
    for _, file in files:
        text_file.require_regular(file)
    if other:
        found = other_checkpoint.resolve(call, other)
        if [path for path, _ in found.matches] != [()]:
            raise UsageError("compare runs a whole model, so OTHER takes no ::PATH")
        reference = found.checkpoint
        before = model_run.subject(reference.path, reference, reference.root, tokenizer, False)
    else:
        before = model_run.subject("the saved model", source, call.history.saved.root, tokenizer)
    answer, _ = model_run.run(
        call,
        [after, before],
        lambda blocks, models: Compare(blocks, models[1], models[0], text, window, files, scoring),
    )
    return Outcomes(
        inputs=answer.inputs,
        outputs=answer.outputs,
        equal=answer.equal,
        kl=answer.kl,
        agreement=answer.agreement,
        perplexity=answer.perplexity,
        tokens=answer.tokens,
    )


def _remark_on(outputs: list[ComparedOutput], scoring: Scoring) -> None:
    """Tell of outputs that hold NaN, and of labels that fit no output."""
    tops = [c for each in outputs for s in (each.edited, each.other) if s for c in s.top]
    if scoring.labels and scoring.top and not any(ranked.label is not None for ranked in tops):
        progress.notice(
            f"no output has as many classes as {scoring.labels} has labels, so they are not used"
        )
    if names := [each.name for each in outputs if each.edited and each.edited.nans]:
        progress.warn(f"the edited model gives NaN in {listed(names)}")


@query(
    "compare",
    "Graphs",
    "compare",
    "compare --file sample.txt",
    "compare --input cat.jpg --pixels caffe --labels classes.txt",
    "compare old.onnx --input input_ids=ids.npy --value attention_mask=1",
)
def compare(
    call: Call,
    other: Annotated[
        str | None, Arg("OTHER", "checkpoint", "another model or graph; the saved one by default")
    ] = None,
    input: Annotated[
        tuple[str, ...], Flag("--input", "an image, .npy, .npz or WAV", "[NAME=]FILE", "named file")
    ] = (),
    value: Annotated[
        tuple[str, ...], Flag("--value", "fill an input with one value", "NAME=VALUE")
    ] = (),
    output: Annotated[
        tuple[str, ...], Flag("--output", "in place of the graph's own outputs", "NODE", "path")
    ] = (),
    seed: Annotated[Count, Flag("--seed", "for inputs that are not given", "N")] = 0,
    pixels: Annotated[
        Literal["unit", "byte", "signed", "imagenet", "caffe"],
        Flag("--pixels", "how an image is scaled", "HOW"),
    ] = "unit",
    labels: Annotated[str | None, Flag("--labels", "class names", "FILE", "file")] = None,
    top: Annotated[Count, Flag("--top", "how many classes to show", "N")] = 5,
    atol: Annotated[Tolerance, Flag("--atol", "absolute tolerance", "X")] = 1e-6,
    rtol: Annotated[Tolerance, Flag("--rtol", "relative tolerance", "X")] = 1e-5,
    text: model_run.Text = None,
    file: model_run.TextFile = None,
    window: model_run.Window = None,
    tokenizer: model_run.Tokenizer = None,
) -> Outcomes:
    """Run the edited model or graph and the saved one, or another, on the same input.

    A model folder runs in transformers, as for `eval`: on a text, or on an image, a recording or
    arrays. A graph runs on the CPU in TensorFlow or onnxruntime, and its inputs that are not given
    are random, from the seed.
    """
    files, scoring = [_named_file(each) for each in input], Scoring(labels, top, atol, rtol)
    has_text = text is not None or file is not None
    if dialect_of(call.root) is None and (has_text or call.session.checkpoint.model_folder()):
        _refuse_flags("a model", value=value, output=output, seed=seed, pixels=pixels != "unit")
        content = model_run.text_from(text, file)
        outcomes = _compare_models(call, other, content, files, window, tokenizer, scoring)
    else:
        _refuse_flags("a graph", text=text, file=file, window=window, tokenizer=tokenizer)
        reply = graph_trial.run(call, other, files, value, output, seed, pixels, scoring)
        equal = all(each.equal for each in reply.outputs)
        outcomes = Outcomes(inputs=reply.inputs, outputs=reply.outputs, equal=equal)
    _remark_on(outcomes.outputs, scoring)
    return outcomes
