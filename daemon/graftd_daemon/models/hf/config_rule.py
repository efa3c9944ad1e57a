"""The rule that keeps a model folder's settings true to its weights.

It says that the config follows only once transformers has built the new config and shown it. Edits
that change no layer and no shape never wait for that.
"""

import json
from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Put
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_daemon.models import layer_stacks, quantized, routers
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import architecture, module_names, settings
from graftd_daemon.models.hf import config as usual
from graftd_daemon.models.hf.architecture import Misfit, UnknownArchitectureError
from graftd_daemon.models.hf.config import Config, config_in
from graftd_daemon.models.hf.layer_settings import at, leaves, with_settings
from graftd_daemon.models.hf.restack import Moves, Outcome, Restack
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Apply = Callable[[Change], Node]
Reshaped = list[tuple[Path, AnyTensor, AnyTensor]]

_MOST_SIZES = 4  # that are tried, each with a build
_MOST_SPARE_POSITIONS = 2  # RoBERTa has 514 for 512 tokens


def _put(entry: str, values: dict[Path, object], apply: Apply) -> str:
    """Apply settings to one of the hidden entries, and spell them for a notice."""
    said = []
    for path, value in values.items():
        new = from_python(value, separator=None)
        apply(Put((((entry, *path), new),), brief(new, 60)))
        said.append(f"{'.'.join(path)} = {brief(new, 60)}")
    return paths.printable(", ".join(said))


def _storable(config: Config, values: dict[Path, object]) -> dict[Path, object]:
    """Drop what the config has already, and put a section that it lacks as a whole."""
    new, found = with_settings(config, values), {}
    for path in values:
        depth = next((n for n in range(1, len(path)) if not at(config, path[:n])), len(path))
        if at(config, path) != at(new, path):
            found[path[:depth]] = at(new, path[:depth])
    return found


def _require_known(config: Config) -> None:
    """Refuse what is known without starting the helper."""
    if not isinstance(config.get("model_type"), str):
        raise UnknownArchitectureError("it has no `model_type`")
    try:
        json.dumps(config)
    except TypeError:
        raise UnknownArchitectureError("it holds something that JSON cannot") from None


def _restacked(config: Config, trail: Trail, stacks: list[layer_stacks.Restack]) -> Outcome:
    moves = [
        Moves(".".join(s.stack), s.old_count, s.sources, s.strangers, s.saved_numbers)
        for s in stacks
    ]
    saved = config_in(trail.saved) or config
    return architecture.ask(Restack(json.dumps(config), json.dumps(saved, default=str), moves))


def _misfit(config: Config, root: Node) -> Misfit:
    found = quantized.groups(root).values()
    is_declared = any("quantization" in name for name in config)
    if (is_declared and not found) or any(group.problem for group in found):
        raise UnknownArchitectureError("the weights are quantized in a way that graftd cannot read")
    tensors = tree.tensors(quantized.logical(root))
    misfit = architecture.misfit(config, {".".join(at): t.shape for at, t in tensors})
    for key in (".".join(group.path) for group in found):
        wrong = misfit.misshapen.get(key)
        if wrong and wrong.stored[::-1] == wrong.expected:  # as a Conv1D's weight is
            raise UnknownArchitectureError("the quantizer stores them transposed")
    return misfit


def _problems(found: Misfit, old_config: Config, trail: Trail) -> list[str]:
    """Spell what the loader would object to. Keys that it missed before do not count."""
    problems = [
        f"{key} is {list(wrong.stored)}, and {found.name} needs {list(wrong.expected)}"
        for key, wrong in found.misshapen.items()
    ]
    if found.missing or found.extra:
        old = _misfit(old_config, trail.before)
        problems += [f"{key} is missing" for key in found.missing if key not in old.missing]
        problems += [f"{key} is not used" for key in found.extra if key not in old.extra]
    return problems


def _sizes(config: Config, reshaped: Reshaped) -> dict[Path, int]:
    """Find the settings that equal a size which a tensor has lost, with the size that it has."""
    _, old, new = reshaped[0]
    sizes = {was: now for was, now in zip(old.shape, new.shape, strict=False) if was != now}
    return {
        place: sizes[value]
        for place, value in leaves(config)
        if type(value) is int and value in sizes and not place[-1].endswith("_id")
        if "label2id" not in place
    }


def _fitted(
    config: Config, values: dict[Path, object], trail: Trail, root: Node, reshaped: Reshaped
) -> list[str]:
    """Hold the weights against the new config, and add a size to `values` if that mends it."""
    new = with_settings(config, values)
    problems = _problems(_misfit(new, root), config, trail)
    sizes = _sizes(new, reshaped) if problems and reshaped else {}
    for path, size in list(sizes.items())[:_MOST_SIZES]:
        try:
            if not _problems(_misfit(with_settings(new, {path: size}), root), config, trail):
                values[path] = size
                return []
        except UnknownArchitectureError:
            continue  # no model has that size
    return problems


def _advice(config: Config, reshaped: Reshaped) -> str:
    sizes = _sizes(config, reshaped) if reshaped else {}
    names = [f"{'.'.join(path)} = {at(config, path)}" for path in sizes]
    return f"; it has {listed(names, 4)}, which you may need to `set`" if names else ""


def _warn(said: str, rest: str) -> None:
    start = f"the config now has {said}, but" if said else "the config is left as it is, and"
    progress.warn(f"{start} {paths.printable(rest)}")


def _follow_config(
    config: Config, trail: Trail, root: Node, stacks: list[layer_stacks.Restack], apply: Apply
) -> None:
    values, reshaped = dict(usual.tensor_settings(config, trail, root)), trail.reshaped(root)
    if not stacks and not reshaped:
        if said := _put(CONFIG, _storable(config, values), apply):
            progress.notice(f"the config now has {said}")
        return
    outcome, problems, unknown = None, list[str](), ""
    has_gaps = any(stack.gaps for stack in stacks)
    try:
        _require_known(config)
        if stacks:
            outcome = _restacked(config, trail, stacks)
            values |= outcome.settings
        if not has_gaps and (reshaped or any(stack.strangers for stack in stacks)):
            problems = _fitted(config, values, trail, root, reshaped)
        if "auto_map" in config:
            unknown = "the model has code of its own, which graftd does not run"
    except UnknownArchitectureError as error:
        unknown = str(error)
    for stack in stacks if outcome is None else ():
        values |= usual.stack_settings(config, trail, root, stack)
    said, new = _put(CONFIG, _storable(config, values), apply), with_settings(config, values)
    if problems:
        _warn(said, f"the weights do not fit it: {listed(problems, 2)}{_advice(new, reshaped)}")
    elif outcome and outcome.differences:
        harm = "are not built as they were" if outcome.loads else "will not load"
        _warn(said, f"the layers {harm}: {listed(outcome.differences, 3)}")
    elif unknown:
        advice = "" if said else _advice(new, reshaped)
        _warn(said, f"it is not checked against the new weights: {unknown}{advice}")
    elif said:
        is_shown = not has_gaps and not (outcome and outcome.doubts)
        progress.notice(f"the config {'follows:' if is_shown else 'now has'} {said}")
    for doubt in outcome.doubts if outcome else ():
        progress.warn(f"the config names layers in a way that no build can confirm: {doubt}")


def _follow_names(
    root: Node, stack: layer_stacks.Restack, namesakes: list[Path], apply: Apply
) -> None:
    found: dict[str, dict[Path, object]] = {}
    for (entry, *path), value in module_names.updates(root, stack, namesakes):
        found.setdefault(entry, {})[tuple(path)] = value
    for entry, values in found.items():
        progress.notice(f"{settings.FILES[entry]} now has {_put(entry, values, apply)}")


def _follow_length(old: Config, root: Node, apply: Apply) -> None:
    """Keep the tokenizer from making more tokens than the model has positions for."""
    entry, new = settings.TOKENIZER_CONFIG, config_in(root) or {}
    stated = tree.find(root, (entry, "model_max_length"))
    limit = stated.value.value if stated and isinstance(stated.value, Scalar) else None
    counts = {(old.get(name), new.get(name)) for name in usual.POSITION_COUNTS}
    for was, now in counts:
        if type(was) is int and type(now) is int and type(limit) is int and now != was >= limit:
            spare = was - limit if was - limit <= _MOST_SPARE_POSITIONS else None
            length = min(limit, now) if spare is None else now - spare
            if length != limit:
                said = _put(entry, {("model_max_length",): length}, apply)
                progress.notice(f"{settings.FILES[entry]} now has {said}")
            return


def follow(trail: Trail, root: Node, apply: Apply) -> None:
    entries = [name for name in settings.FILES if name in root.children]
    old, new = (top.children.get(CONFIG) for top in (trail.before, root))
    if not entries or (old and old.children) is not (new and new.children):  # its rank may differ
        return

    def applied(change: Change) -> Node:
        nonlocal root
        root = apply(change)
        return root

    stacks = layer_stacks.restacked(trail, root)
    named = {name: layer_stacks.stacks_named(root, name) for name in {s.stack[-1] for s in stacks}}
    for stack in stacks:
        _follow_names(root, stack, named[stack.stack[-1]], applied)
    if settings.ADAPTER_CONFIG in entries and CONFIG not in entries:
        return  # an adapter need not have every layer
    for stack in stacks:
        stack.notice_gaps()
    if experts := [paths.spell(s.stack) for s in stacks if routers.has_router(root, s.stack)]:
        progress.warn(
            f"the router of {listed(experts, 2)} is as it was, and no longer suits these experts; "
            "it follows `slice`, `rm --renumber` and `cp --insert`"
        )
    if config := config_in(root):
        _follow_config(config, trail, root, stacks, applied)
        if root.children[CONFIG] is not new:
            _follow_length(config, root, apply)
