"""What `fit` and `export --like` share: finding the model, and the user's word on its names."""

import os
from functools import partial
from typing import Annotated, Any

from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.compute.runners.text_file import read_text
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.formats.open import candidate_at
from graftd_daemon.formats.write import require_absolute
from graftd_daemon.models import anatomy
from graftd_daemon.models.key_match import Shapes
from graftd_daemon.models.layouts import name_pairs, plan
from graftd_protocol import paths
from graftd_protocol.errors import from_os_error
from graftd_protocol.paths import Path

Pairs = Annotated[
    str | None, Flag("--pairs", "a file with an old and a new name on each line", "FILE", "file")
]
Accept = Annotated[bool, Flag("--accept", "also make the renames that it is not sure of")]


def state_dict_at(path: Path, node: Node, whose: str) -> Located:
    """Find the one model in a training checkpoint. Any other node is returned as it is."""
    homes = anatomy.without_shadows(list(anatomy.models_in(node)))
    homes = [home for home in homes if home] if len(homes) == 2 and () in homes else homes
    if len(homes) != 1 or not homes[0] or len(anatomy.weights_of((), node)) > 3:
        return path, node
    progress.notice(f"{whose} weights are taken from {paths.spell(path + homes[0])}")
    return path + homes[0], tree.get(node, homes[0])


def _settings(call: Call) -> dict[str, Any]:
    """Meta's `params.json`, or Megatron's `args` from the checkpoint or its `common.pt`."""
    own, roots = candidate_at(call.session.path), [call.root]
    folder = own.path if own.is_folder else os.path.dirname(own.path)
    params, common = (own.beside(os.path.join(folder, n)) for n in ("params.json", "common.pt"))
    if own.is_folder and common.is_optional_file:
        roots.insert(0, other_checkpoint.on_disk(call, common.path).root)
    found = plan.arguments(roots)
    if params.is_optional_file:
        found |= call.session.checkpoint.json_beside("params.json", "the settings", folder)
    return found


def request(
    call: Call, top: Path, wanted: Shapes, config: dict[str, Any], pairs: str | None
) -> plan.Request:
    return plan.Request(partial(_settings, call), top, wanted, config, _read_pairs(pairs))


def _read_pairs(file: str | None) -> list[name_pairs.Line] | None:
    if file is None:
        return None
    require_absolute(file)
    try:
        return name_pairs.parse(read_text(file), paths.printable(file))
    except OSError as error:
        raise from_os_error(error, file) from None
