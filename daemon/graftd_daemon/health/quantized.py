"""Findings about quantized weights: scales that are missing, misshapen or not finite."""

import re
from typing import Any

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.health import values
from graftd_daemon.health.findings import Finding
from graftd_daemon.health.values import Survey
from graftd_daemon.models import quantized
from graftd_daemon.models.hf.layer_settings import leaves
from graftd_daemon.models.quantized.settings import config_of
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_PICKS_LAYERS = re.compile(r"\.\(?\[?\d|\d\\?\.\D")


def _plain_strays(root: Node, nodes: list[Located]) -> list[Finding]:
    """Find plain weights, such as grafts, where a loader will expect codes as in other layers."""
    found, groups = config_of(root), quantized.groups(root)
    if not found or any(_PICKS_LAYERS.search(f"{at}{value}") for at, value in _lists(found[1])):
        return []
    kinds = {_NUMBER.sub("*", ".".join(path)) for path, each in groups.items() if not each.problem}
    text = "is not quantized, unlike that of other layers, and the config excepts no layer"
    return [
        Finding("warning", "layers", text, paths.spell(at))
        for at, _ in nodes
        if _NUMBER.sub("*", ".".join(at)) in kinds and not quantized.group_at(root, at)
    ]


def _lists(config: dict[str, Any]) -> list[tuple[Path, object]]:
    """The settings that could name modules, which a version or a threshold cannot."""
    return [(at, value if isinstance(value, list | dict) else "") for at, value in leaves(config)]


def examine(root: Node, nodes: list[Located], context: ReadContext) -> Survey:
    """Examine values as `values.examine` does, with each quantized weight decoded.

    A scale at fault is named, and not the weight that it spoils.
    """
    chosen = {at for at, _ in nodes} if quantized.groups(root) else set()
    groups = [group for group in quantized.groups(root).values() if group.stored[0] in chosen]
    owners = {path: group for group in groups for path in group.stored}
    others = [(at, node) for at, node in nodes if at not in owners]
    scales = [(path, tree.get(root, path)) for group in groups for path in group.scales]
    findings, _ = values.examine(root, scales, context) if scales else Survey([], 0)
    blamed = {finding.path for finding in findings if finding.severity == "damage"}
    for group in groups:
        if group.damaged is not None:
            text = str(group.refusal())
            findings.append(Finding("damage", "scale", text, paths.spell(group.damaged)))
        if not group.problem and blamed.isdisjoint(map(paths.spell, group.scales)):
            others.append((group.path, Node(group.tensor)))
        else:
            others += [(at, tree.get(root, at)) for at in group.stored if at not in group.scales]
    if unknown := [group for group in groups if group.problem and group.damaged is None]:
        names = listed([f"{paths.spell(group.path)} ({group.scheme})" for group in unknown])
        progress.notice(f"only the stored bytes of {names} are checked, as they cannot be decoded")
    findings += _plain_strays(root, nodes) if groups else []
    survey = values.examine(root, others, context)
    return Survey(findings + survey.findings, survey.checksums)
