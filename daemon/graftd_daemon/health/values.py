"""Findings that take reading the data: checksums, NaN, Inf and weights of only zeros."""

import re
from math import isnan
from typing import NamedTuple

from graftd_daemon.compute.scans import byte_survey, statistics
from graftd_daemon.compute.scans.byte_survey import Condition
from graftd_daemon.compute.scans.numbers import kind_of, numeric
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.geometry import fills_storage
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.core.values import Blob, Container, NumpyScalar, Scalar
from graftd_daemon.encodings import sparse
from graftd_daemon.graph.model import CONSTANT, Operation
from graftd_daemon.health import attachments
from graftd_daemon.health.findings import Finding
from graftd_daemon.models import anatomy, norm_statistics
from graftd_protocol import paths
from graftd_protocol.errors import FormatError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

# Attention masks, quantization observers and best-so-far scores hold infinities on purpose.
_MEANT_TO_BE_INFINITE = re.compile(
    r"mask(s|ed_bias|s?/[0-9]+)?$|(min|max)_val|(?<![a-z])(min|max)$|logit_bias",
    re.I,
)
_SCORE = re.compile("best|kth_value", re.I)
_ATTENTION_BIAS = re.compile(r"att(entio)?n[_/]bias$")
_ARRAY_BUILDER = re.compile(r"numpy\..*\.(_reconstruct|_mareconstruct|_frombuffer)$")
_FLOAT_CODE = re.compile("[fc][0-9]+$")
_WEIGHT_NAMES = ("weight", "weights", "kernel", "kernel:0", "embeddings", "embedding")


class Survey(NamedTuple):
    findings: list[Finding]
    checksums: int


def stored_data(node: Node) -> list[Data]:
    if isinstance(node.value, Tensor | Encoded):
        return [part.storage.data for part in node.value.parts]
    return [node.value.data] if isinstance(node.value, Blob) else []


def conditions_of(nodes: list[Located], context: ReadContext) -> dict[Data, Condition]:
    stored: dict[Data, str | None] = {}
    for _, node in nodes:
        dtype = node.value.dtype if isinstance(node.value, Tensor) else None
        for data in stored_data(node):
            stored[data] = dtype if stored.get(data, dtype) == dtype else None
    return byte_survey.survey(stored, context)


def damage_in(node: Node, conditions: dict[Data, Condition]) -> str | None:
    return next(filter(None, (conditions[data].damage for data in stored_data(node))), None)


def _is_weight(path: Path, tensor: AnyTensor) -> bool:
    names = [name for name in path if name not in (".ATTRIBUTES", "VARIABLE_VALUE")]
    is_matrix = len(tensor.shape) > 1 and tensor.count > 1
    return is_matrix and bool(names) and names[-1].rpartition(".")[2] in _WEIGHT_NAMES


def is_meant_to_be_infinite(path: Path, tensor: AnyTensor) -> bool:
    name = "/".join(path[-2:])
    is_mask = len(tensor.shape) > 1 and _ATTENTION_BIAS.search(name)
    is_score = tensor.count == 1 and _SCORE.search(name)
    return bool(is_mask or is_score or _MEANT_TO_BE_INFINITE.search(name)) and not _is_weight(
        path, tensor
    )


def _zeros(path: Path) -> Finding:
    return Finding("warning", "zeros", "every value of this weight is zero", paths.spell(path))


def _to_count(tensor: AnyTensor, context: ReadContext) -> Tensor | None:
    """Return the values to scan. A sparse tensor is made dense only if it stores NaN or Inf."""
    values = numeric(tensor)
    has_floats = values is not None and kind_of(values.dtype) != "integer"
    if isinstance(tensor, Encoded) and tensor.encoding.startswith("sparse"):
        sparse.stored_cells(tensor, context)
        if has_floats:
            [stored] = statistics.computed([tensor.parts[-1]], "counting", context)
            return values if stored.nan or stored.inf else None
    return values if has_floats else None


def _counted(suspects: list[tuple[Path, AnyTensor]], context: ReadContext) -> list[Finding]:
    chosen = {
        tensor.tie: values for _, tensor in suspects if (values := _to_count(tensor, context))
    }
    moments = dict(
        zip(chosen, statistics.computed(list(chosen.values()), "counting", context), strict=True)
    )
    findings, searches = [], []
    for path, tensor in suspects:
        if (found := moments.get(tensor.tie)) is None:
            continue
        values, at = chosen[tensor.tie], paths.spell(path)
        if found.zeros == values.count and _is_weight(path, tensor):
            findings.append(_zeros(path))
        if found.nan:
            searches.append((Finding("damage", "nan", "NaN", at, found.nan), values))
        if found.inf and not is_meant_to_be_infinite(path, tensor):
            searches.append((Finding("damage", "inf", "Inf", at, found.inf), values))
    indices = byte_survey.first_indices(
        [(values, finding.kind) for finding, values in searches], context
    )
    for (finding, values), index in zip(searches, indices, strict=True):
        where = f", the first at {index}" if index else ""
        finding.message = (
            f"{finding.count:,} {finding.message} among {values.count:,} values{where}"
        )
        finding.index = index
        findings.append(finding)
    return findings


def _counted_or_blamed(
    suspects: list[tuple[Path, AnyTensor]], context: ReadContext
) -> list[Finding]:
    """Count NaN and Inf. If a tensor does not decode, halve the list until it stands alone."""
    try:
        return _counted(suspects, context)
    except FormatError as error:
        if len(suspects) == 1:
            return [Finding("damage", "file", str(error), paths.spell(suspects[0][0]))]
    middle = len(suspects) // 2
    return _counted_or_blamed(suspects[:middle], context) + _counted_or_blamed(
        suspects[middle:], context
    )


def undecodable(node: Node, context: ReadContext) -> str | None:
    """Why a sparse tensor's bytes, though they can be read, make no tensor."""
    if not isinstance(node.value, Encoded) or not node.value.encoding.startswith("sparse"):
        return None
    findings = _counted_or_blamed([((), node.value)], context)
    return next((finding.message for finding in findings if finding.kind == "file"), None)


def _is_unread(node: Node) -> bool:
    """Whether it may hold floats that graftd cannot decode, or does not show as tensors."""
    value = node.value
    if isinstance(value, Container) and _ARRAY_BUILDER.match(value.type_name):
        return any(
            isinstance(part.value, Scalar)
            and isinstance(part.value.value, str)
            and _FLOAT_CODE.match(part.value.value)
            for _, part in tree.walk(node, hidden=True)
        )
    if isinstance(value, Operation):
        return value.kind == CONSTANT or bool(value.inner_names)
    if not isinstance(value, Encoded) or value.encoding == strings.STRING:
        return False
    return value.nbytes > 0 and numeric(value) is None


def _negative_variances(
    nodes: list[Located], conditions: dict[Data, Condition], context: ReadContext
) -> list[Finding]:
    found = [
        (path, node.value)
        for path, node in nodes
        if norm_statistics.is_variance(path) and not damage_in(node, conditions)
        if isinstance(node.value, Tensor) and node.value.dtype in dtypes.FLOATS
    ]
    moments = statistics.computed([t for _, t in found], "counting", context) if found else []
    text = "a running variance is negative, so the norm can give NaN"
    return [
        Finding("warning", "variance", text, paths.spell(path))
        for (path, _), own in zip(found, moments, strict=True)
        if own.low < 0
    ]


def _examine(root: Node, nodes: list[Located], context: ReadContext) -> Survey:
    conditions = conditions_of(nodes, context)
    findings, suspects = [], list[tuple[Path, AnyTensor]]()
    for path, node in nodes:
        value = node.value
        if damage := damage_in(node, conditions):
            if damage.endswith("mismatch"):
                name = (tree.find(root, path) and keys.dotted(root, path)) or "the tensor"
                text = f"{damage} in {name}: its bytes differ from those that were saved"
                findings.append(Finding("damage", "checksum", text, paths.spell(path)))
            else:
                findings.append(Finding("damage", "file", damage, paths.spell(path)))
        elif isinstance(value, Tensor) and (own := conditions[value.storage.data]).finite:
            if _is_weight(path, value) and own.zero:
                findings.append(_zeros(path))
            elif _is_weight(path, value) and not fills_storage(value):
                suspects.append((path, value))
        elif isinstance(value, Tensor | Encoded):
            suspects.append((path, value))
        elif isinstance(value, Scalar | NumpyScalar) and not node.slot.hidden:
            number = keys.to_python(node)
            # A healthy run in float16 logs a NaN gradient norm for each step that it skips.
            is_logged = path[:2] == (anatomy.TRAINER_STATE, "log_history")
            if isinstance(number, float) and isnan(number) and not is_logged:
                findings.append(Finding("warning", "nan", "it is NaN", paths.spell(path), 1))
    if unread := [paths.spell(path) for path, node in nodes if _is_unread(node)]:
        progress.notice(
            f"not searched for NaN or Inf, as they are not plain tensors: {listed(unread)}"
        )
    findings += _negative_variances(nodes, conditions, context)
    verified = sum(condition.checksums for condition in conditions.values() if not condition.damage)
    return Survey(findings + _counted_or_blamed(suspects, context), verified)


def examine(root: Node, nodes: list[Located], context: ReadContext) -> Survey:
    """Scan the nodes' data. A fault in an attached tensor is reported at the one that holds it."""
    attached = [(path, inner) for path, node in nodes for inner in attachments.below(path, node)]
    survey = _examine(root, nodes + [inner for _, inner in attached], context)
    holders = {paths.spell(at): (path, at[len(path) + 1 :]) for path, (at, _) in attached}
    for finding in survey.findings:
        if finding.path in holders:
            path, name = holders[finding.path]
            finding.path, finding.index = paths.spell(path), None
            finding.message = f"in its attribute {'.'.join(name)}: {finding.message}"
    return survey
