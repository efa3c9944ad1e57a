"""The loader's conversions, followed on boxes instead of values."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from graftd_daemon.models.hf.architecture import Shapes
from graftd_daemon.models.hf.loaded_weights import Kind, LoadedWeights, Piece, Span, Weight


class _Patchwork(NamedTuple):
    """A tensor on its way through the loader."""

    shape: list[int]
    pieces: list[tuple[str, list[Span]]]


class _UnfollowedError(Exception):
    pass


def _stored(key: str, shape: tuple[int, ...]) -> _Patchwork:
    return _Patchwork(list(shape), [(key, [Span(0, n, axis) for axis, n in enumerate(shape)])])


def _unsqueezed(tensor: _Patchwork, axis: int) -> _Patchwork:
    pieces = [(key, [*s[:axis], Span(0, 1, None), *s[axis:]]) for key, s in tensor.pieces]
    return _Patchwork([*tensor.shape[:axis], 1, *tensor.shape[axis:]], pieces)


def _with(items: list[Any], axis: int, item: object) -> list[Any]:
    changed = list(items)
    changed[axis] = item
    return changed


def _concatenated(tensors: Iterable[_Patchwork], axis: int) -> _Patchwork:
    pieces, size = [], 0
    for tensor in tensors:
        for key, spans in tensor.pieces:
            moved = replace(spans[axis], start=spans[axis].start + size)
            pieces.append((key, _with(spans, axis, moved)))
        size += tensor.shape[axis]
    return _Patchwork(_with(tensor.shape, axis, size), pieces)


def _split(tensor: _Patchwork, axis: int, sizes: list[int]) -> list[_Patchwork]:
    if sum(sizes) != tensor.shape[axis]:
        raise _UnfollowedError("a split into sizes that the stored tensor does not have")
    parts, first = [], 0
    for size in sizes:
        pieces = []
        for key, spans in tensor.pieces:
            span = spans[axis]
            start, stop = max(span.start, first), min(span.loaded.stop, first + size)
            if start < stop:
                stored_start = span.stored_start + start - span.start
                cut = Span(start - first, stop - start, span.axis, stored_start)
                pieces.append((key, _with(spans, axis, cut)))
        parts.append(_Patchwork(_with(tensor.shape, axis, size), pieces))
        first += size
    return parts


def _transposed(tensor: _Patchwork, one: int, other: int) -> _Patchwork:
    def swapped(items: list[Any]) -> list[Any]:
        return _with(_with(items, one, items[other]), other, items[one])

    return _Patchwork(swapped(tensor.shape), [(key, swapped(s)) for key, s in tensor.pieces])


def _convert(
    steps: list[Any], groups: list[list[_Patchwork]], shapes: list[list[int]]
) -> list[_Patchwork]:
    """Take the tensors that match each source pattern to tensors of these shapes."""
    for step in steps:
        kind, tensors = type(step), [tensor for group in groups for tensor in group]
        if kind is loading.MergeModulelist:
            stacks = ([_unsqueezed(tensor, step.dim) for tensor in group] for group in groups)
            tensors = [_concatenated(stack, step.dim) for stack in stacks]
        elif kind is loading.Concatenate:
            tensors = [_concatenated(tensors, step.dim)]
        elif kind in (loading.Chunk, loading.Split) and len(tensors) == 1:
            tensors = _split(tensors[0], step.dim, [shape[step.dim] for shape in shapes])
        elif kind is loading.Transpose and len(tensors) == 1:
            if not (step.check_dims and tensors[0].shape == shapes[0]):
                tensors = [_transposed(tensors[0], step.dim0, step.dim1)]
        else:
            raise _UnfollowedError(kind.__name__)
        groups = [[tensor] for tensor in tensors]
    if [tensor.shape for group in groups for tensor in group] != shapes:
        raise _UnfollowedError("a conversion of tensors whose shapes are not the config's")
    return [tensor for [tensor] in groups]


def _kind(module: Any, parameter: str) -> Kind:
    # Attention modules use their projection's weight without calling it, so no LoRA would act.
    is_bypassed = isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
    if parameter != "weight" or is_bypassed:
        return "parameter"
    if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
        return "linear"
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return "convolution" if module.groups == 1 else "parameter"
    return "embedding" if isinstance(module, torch.nn.Embedding) else "parameter"


def _described(model: Any, name: str, weight: Weight) -> Weight:
    home, _, parameter = name.rpartition(".")
    module, tied = model.get_submodule(home), model.all_tied_weights_keys
    is_stack = len(weight.shape) == 3 and getattr(module, "is_transposed", False)
    return replace(
        weight,
        kind=_kind(module, parameter),
        is_transposed=type(module).__name__ == "Conv1D" or bool(is_stack),
        is_tied=name in tied or name in tied.values(),
    )


def trace(model: Any, shapes: Shapes, names: list[str]) -> LoadedWeights:
    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_source = {source: step for step in converters for source in step.source_patterns}

    def route(key: str) -> tuple[str, str | None]:
        prefix = model.base_model_prefix
        name, source = loading.rename_source_key(key, renamings, converters, prefix, state)
        return (key, None) if name not in state and key in state else (name, source)

    found: dict[str, Weight] = {}
    gathered: dict[str, dict[str, list[str]]] = {}
    for key in sorted(shapes, key=loading.dot_natural_key):  # as the loader numbers experts
        name, source = route(key)
        if source is None:
            found[name] = Weight(shapes[key], (Piece(key),))
        else:
            gathered.setdefault(name, {}).setdefault(source, []).append(key)
    for name, sources in gathered.items():
        step = by_source[next(iter(sources))]
        targets = [name.replace(step.target_patterns[0], each) for each in step.target_patterns]
        if not all(target in state for target in targets):
            continue
        keys = [sources[source] for source in step.source_patterns if source in sources]
        groups = [[_stored(key, shapes[key]) for key in group] for group in keys]
        try:
            made = _convert(step.operations, groups, [list(state[t].shape) for t in targets])
        except (_UnfollowedError, IndexError) as error:
            pieces = tuple(Piece(key) for group in keys for key in group)
            for target in targets:
                found[target] = Weight(tuple(state[target].shape), pieces, obstacle=str(error))
            continue
        for target, tensor in zip(targets, made, strict=True):
            pieces = tuple(Piece(key, tuple(spans)) for key, spans in tensor.pieces)
            found[target] = Weight(tuple(tensor.shape), pieces)
    routes = {key: route(key) for key in sorted(names, key=loading.dot_natural_key)}
    return LoadedWeights(
        {name: _described(model, name, found[name]) for name in state if name in found},
        {key: name for key, (name, source) in routes.items() if source is None and name in found},
    )
