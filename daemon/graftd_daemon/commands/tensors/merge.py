"""The command that merges models, by mergekit's methods."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, NamedTuple

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Edited, Flag, edit
from graftd_daemon.commands.tensors import counterparts
from graftd_daemon.commands.tensors.counterparts import Counterparts, Files, Scope
from graftd_daemon.commands.tensors.gradient import Gradient, Setting, depths
from graftd_daemon.commands.tensors.quantize_dequantize import warn_of_side_files
from graftd_daemon.commands.tensors.settings_match import compare_settings
from graftd_daemon.commands.tensors.tokenizer_match import has_token_rows, require_same_tokens
from graftd_daemon.compute.executor import by_size
from graftd_daemon.compute.expression import Expression
from graftd_daemon.compute.merges.inputs import Inputs, Plan
from graftd_daemon.compute.merges.merge import Merge, Planned
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import Tensor, dense
from graftd_daemon.models import gguf, norm_statistics, quantized
from graftd_daemon.models.quantized import guard, quantization_config
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

Name = Literal["linear", "slerp", "task", "ties", "dare", "dare-ties"]


class _Method(NamedTuple):
    plan: Callable[[Inputs, ReadContext], Plan]
    flags: tuple[str, ...]  # those that it takes


def _method(name: Name) -> _Method:
    from graftd_daemon.compute.merges import dare, linear, slerp, task, ties  # they import NumPy

    sparse = "--base", "--weights", "--density"
    return {
        "linear": _Method(linear.plan, ("--weights",)),
        "slerp": _Method(slerp.plan, ("--t",)),
        "task": _Method(task.plan, ("--base", "--weights")),
        "ties": _Method(ties.plan, sparse),
        "dare": _Method(dare.plan, (*sparse, "--seed")),
        "dare-ties": _Method(partial(dare.plan, elects_signs=True), (*sparse, "--seed")),
    }[name]


class MergedModels(Edited, kw_only=True):
    """`files` are the other models, in order. `kept` tensors are not floats.

    Each setting that the method has is a list of its values from the first layer to the last.
    """

    method: str
    merged: int
    kept: int
    files: list[str]
    weights: list[list[float]] | None
    density: list[float] | None
    t: list[float] | None
    seed: int | None


class _Settings:
    def __init__(
        self,
        models: int,
        weights: list[Setting] | None,
        density: Setting | list[Setting] | None,
        t: Setting | list[Setting] | None,
    ) -> None:
        self.weights = [Gradient("--weights", weight) for weight in weights or [1] * models]
        self.density = Gradient("--density", 1 if density is None else density)
        self.t = Gradient("--t", 0.5 if t is None else t)
        if len(self.weights) != models:
            raise UsageError(
                f"--weights needs {models} numbers: this checkpoint's comes first, "
                "and the base has none"
            )
        if not all(0 <= value <= 1 for value in self.density.values):
            raise UsageError("--density is the share that is kept, from 0 to 1")

    @property
    def varies(self) -> bool:
        return any(each.values[1:] for each in (*self.weights, self.density, self.t))


def _decode_own(call: Call, scope: Scope) -> None:
    guard.require_plain(call.root, ())  # refuses a scheme that graftd cannot decode
    own = scope.tensors(quantized.logical(call.root), scope.top)
    if decoded := counterparts.decode(call.edit, [at for at, _ in own.values()]):
        progress.notice(f"the merge dequantizes {counted(len(decoded), 'weight')} of this model")
        if gguf.setting(call.root, "general.architecture") is not None:
            quantization_config.follow_file_type(call.edit)
        else:
            warn_of_side_files(call)


def _inputs(
    call: Call, pairing: Counterparts, rows: list[tuple[Tensor, ...]], given: _Settings, seed: int
) -> list[Inputs]:
    """What the method needs for each tensor. A row has the other models' and then the base's."""
    own = [pairing.own[names[0]] for names in pairing.groups]
    layers = depths(call.edit.root, [at for at, _ in own]) if given.varies else {}
    if given.varies and not layers:
        raise UsageError("a setting varies by layer, and no tensor here is in a numbered layer")
    found, others = [], len(given.weights) - 1
    for (at, tensor), row in zip(own, rows, strict=True):
        depth = layers.get(at, 0)  # as in mergekit, which gives the head the first value too
        inputs = Inputs(
            key=".".join(at),
            models=(require_dense(tensor, at), *row[:others]),
            base=row[others] if row[others:] else None,
            weights=tuple(weight.at(depth) for weight in given.weights),
            density=given.density.at(depth),
            t=given.t.at(depth),
            seed=seed,
        )
        found.append(inputs)
    return found


def _as_mean(inputs: Inputs) -> Inputs:
    """The inputs of a mean with no negative share. A base takes what the models leave of 1."""
    scale = 1 if inputs.base else sum(inputs.weights)
    shares = [max(weight / scale, 0) for weight in inputs.weights]
    rest = [max(1 - sum(shares), 0)] if inputs.base else []
    return inputs._replace(models=inputs.operands, base=None, weights=(*shares, *rest))


def _check(method: Name, inputs: Inputs) -> None:
    is_complex = [tensor.dtype in dtypes.COMPLEX_PARTS for tensor in inputs.operands]
    if any(is_complex) and (method != "linear" or not is_complex[0]):
        raise UsageError(f"{inputs.key} is complex, and {method} cannot merge it; narrow --path")
    if method == "linear" and abs(sum(inputs.weights)) <= 1e-12 * max(map(abs, inputs.weights)):
        raise UsageError(f"the weights add up to zero at {inputs.key}")


@edit(
    "merge",
    "Tensors",
    "merge chat/ --method slerp --t 0:0.5:1",
    "merge code/ maths/ --method ties --base base/ --density 0.5",
    since="0.2.0",
    follows=True,
)
def merge(
    call: Call,
    files: Files,
    method: Annotated[
        Name, Flag("--method", "linear, slerp, task, ties, dare or dare-ties", "M")
    ] = "linear",
    base: Annotated[
        str | None, Flag("--base", "the model that all were tuned from", "B", "checkpoint")
    ] = None,
    weights: Annotated[
        list[Setting] | None, Flag("--weights", "for this model and each FILE; 1 each", "W,...")
    ] = None,
    density: Annotated[
        Setting | list[Setting] | None,
        Flag("--density", "the share of each difference that is kept; 1 by default", "D"),
    ] = None,
    t: Annotated[
        Setting | list[Setting] | None,
        Flag("--t", "for slerp, 0 is this model and 1 is FILE; 0.5 by default", "T"),
    ] = None,
    seed: Annotated[int | None, Flag("--seed", "for DARE's draw; 0 by default", "N")] = None,
    path: Annotated[str, Flag("--path", "merge only what this matches", "PATTERN", "path")] = "/",
    force: Annotated[
        bool, Flag("-f --force", "go ahead with unlike tokens or labels, or LoRA factors")
    ] = False,
) -> MergedModels:
    """Merge other models into this one, which is the first. Results are mergekit's.

    A weight, the density and `--t` can vary from the first layer to the last, as in 0:0.5:1.
    Quantized weights are decoded. Integers and optimizer state stay as they are.
    """
    plan, flags = _method(method)
    given = {"--base": base, "--weights": weights, "--density": density, "--t": t, "--seed": seed}
    if odd := [flag for flag, value in given.items() if value is not None and flag not in flags]:
        raise UsageError(f"{method} does not take {odd[0]}; it takes {', '.join(flags)}")
    if "--base" in flags and base is None:
        raise UsageError(f"{method} needs --base, the model that these were tuned from")

    files = counterparts.expanded(call, files, base)
    if method == "slerp" and files[1:]:
        raise UsageError(f"slerp takes one other model, not {len(files)}")
    settings = _Settings(len(files) + 1, weights, density, t)

    scope = Scope(quantized.logical(call.root), path)
    _decode_own(call, scope)
    pairing = Counterparts(call, scope, force)
    columns = [pairing.take(text, is_strict=True) for text in (*files, *filter(None, [base]))]
    if path == "/" or any(has_token_rows(at) for at, _ in pairing.own.values()):
        require_same_tokens(call.session.checkpoint, call.root, pairing.sources, force)
    compare_settings(call, pairing.own, pairing.sources, "this one's is kept", refuses=not force)
    guard.warn_of_rescaling([call.root, *(source.root for source in pairing.sources)])
    work = _inputs(call, pairing, list(zip(*columns, strict=True)), settings, seed or 0)
    for inputs in work:
        _check(method, inputs)

    is_mean = method == "linear" and all(min(weight.values) >= 0 for weight in settings.weights)
    planners = [plan] * len(work)
    for number, names in enumerate(pairing.groups if not is_mean and method != "slerp" else ()):
        if norm_statistics.is_statistic(pairing.own[names[0]][0]):
            work[number], planners[number] = _as_mean(work[number]), _method("linear").plan
            progress.notice(
                "the norms' running statistics are averaged, so no variance is negative"
            )

    is_measured = method == "slerp" or min(settings.density.values) < 1
    sizes = [inputs.nbytes_measured if is_measured else 0 for inputs in work]
    progress.current().begin("measuring the models", sum(sizes))
    works = [(size, partial(planners[n], work[n])) for n, size in enumerate(sizes)]
    plans = by_size(works, call.context)

    operands: list[tuple[Path, tuple[Tensor, ...]]] = []
    expressions: dict[Path, Expression] = {}
    for names, inputs, (expression, masks) in zip(pairing.groups, work, plans, strict=True):
        drawn = (dense(mask, "bool", inputs.models[0].shape) for mask in masks)
        others = (*inputs.operands[1:], *drawn)
        for at in (pairing.own[key][0] for key in names):
            operands.append((at, others))
            expressions[at] = expression
    call.edit.apply(Merge(tuple(operands), Planned(method, expressions, is_measured, not is_mean)))
    return MergedModels(
        method=method,
        merged=len(work),
        kept=pairing.kept,
        files=[source.path for source in pairing.sources[: len(files)]],
        weights=[weight.values for weight in settings.weights] if "--weights" in flags else None,
        density=settings.density.values if "--density" in flags else None,
        t=settings.t.values if "--t" in flags else None,
        seed=(seed or 0) if "--seed" in flags else None,
    )
