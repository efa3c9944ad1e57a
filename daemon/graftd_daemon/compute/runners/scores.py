"""How two models' outputs differ, and which classes each ranks first."""

import json
from typing import Any

import numpy as np

from graftd_daemon.compute.runners.engines import Array, Arrays
from graftd_daemon.compute.runners.messages import ComparedOutput, Produced, RankedClass, Scoring
from graftd_daemon.compute.runners.text_file import read_text
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import printable


def _json_labels(text: str, file: str) -> list[str]:
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from None
    if isinstance(table, dict):
        table = table.get("id2label", table)
    if isinstance(table, dict):
        indices = [str(index) for index in range(len(table))]
        if strays := sorted(table.keys() - set(indices)):
            raise UsageError(
                f"{file} must map each of 0 to {len(table) - 1} to a label, "
                f"and has the key {strays[0]!r}"
            )
        table = [table[index] for index in indices]
    if not isinstance(table, list):
        raise UsageError(f"{file} is neither a list of labels nor a map from 0, 1, ...")
    labels = [entry[-1] if isinstance(entry, list) and entry else entry for entry in table]
    for index, label in enumerate(labels):
        if not isinstance(label, str | int | float):
            raise UsageError(f"{file}: label {index} is {json.dumps(label)[:40]}, and not a name")
    return list(map(str, labels))


def read_labels(file: str) -> list[str]:
    """Read class names: one on each line, or a JSON list, map from index, or config."""
    text = read_text(file, "replace")
    if not text.strip():
        raise UsageError(f"{file} is empty, and should name the classes")
    if file.lower().endswith(".json"):
        return _json_labels(text, file)
    return [line.strip() for line in text.rstrip().split("\n")]


def dtype_of(values: Array) -> str:
    return "string" if values.dtype.kind in "OSU" else values.dtype.name


def _is_real(values: Array) -> bool:
    return values.dtype.kind == "f" or values.dtype.name.startswith(("bfloat", "float"))


def _produced(name: str, values: Array, labels: list[str], count: int) -> Produced:
    top = []
    first = values[0] if values.ndim > 1 and len(values) else values
    if _is_real(values) and first.size > 1 and first.size == max(first.shape):
        scores = first.ravel().astype(np.float64)
        if labels and len(labels) != len(scores):
            labels = []  # labels that are off by one would name the wrong classes
        for index in np.argsort(-scores, kind="stable")[:count].tolist():
            if np.isfinite(scores[index]):
                label = printable(labels[index]) if labels else None
                top.append(RankedClass(index, label, float(scores[index])))
    nans = int(np.isnan(values).sum()) if _is_real(values) else 0
    return Produced(printable(name), dtype_of(values), list(values.shape), top, nans)


def _finite(number: Any) -> float | None:
    return float(number) if np.isfinite(number) else None


def _measure(result: ComparedOutput, ours: Array, theirs: Array, scoring: Scoring) -> None:
    if "string" in (dtype_of(ours), dtype_of(theirs)):
        result.equal = result.identical = ours.tolist() == theirs.tolist()
        return
    wide = np.complex128 if "c" in (ours.dtype.kind, theirs.dtype.kind) else np.float64
    a, b = ours.astype(wide).ravel(), theirs.astype(wide).ravel()
    same = (ours.ravel() == theirs.ravel()) | (np.isnan(a) & np.isnan(b))
    finite = np.isfinite(a) & np.isfinite(b)
    result.identical = bool(same.all()) and ours.dtype == theirs.dtype
    result.non_finite = int((~finite & ~same).sum())
    a, b = a[finite], b[finite]
    with np.errstate(all="ignore"):
        gap, sizes = np.abs(a - b), (np.linalg.norm(a), np.linalg.norm(b))
        is_close = bool((gap <= scoring.atol + scoring.rtol * np.abs(b)).all())
        is_exact = ours.dtype.kind in "iub"
        result.equal = bool(same.all()) or (is_close and not is_exact and not result.non_finite)
        if finite.size and not finite.any():
            return
        result.max_difference = _finite(gap.max(initial=0))
        result.relative_norm = _finite(np.linalg.norm(gap) / sizes[1])
        result.cosine = _finite(np.vdot(a, b).real / (sizes[0] * sizes[1]))


def compare(
    names: tuple[str | None, str | None],
    ours: Arrays,
    theirs: Arrays,
    labels: tuple[list[str], list[str]],
    scoring: Scoring,
) -> ComparedOutput:
    edited, other = (
        _produced(name, arrays[name], classes, scoring.top) if name else None
        for name, arrays, classes in zip(names, (ours, theirs), labels, strict=True)
    )
    result = ComparedOutput(printable(str(names[0] or names[1])), edited, other)
    if names[0] and names[1] and ours[names[0]].shape == theirs[names[1]].shape:
        _measure(result, ours[names[0]], theirs[names[1]], scoring)
    return result
