"""What `fit` and `export --like` share: finding the model, and the user's word on its names."""

import os
from typing import Annotated

from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.compute.runners.text_file import read_text
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.formats.write import require_absolute
from graftd_daemon.models import anatomy
from graftd_daemon.models.layouts import name_pairs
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


def roots(call: Call) -> list[Node]:
    """The session's tree, and the file in which Megatron keeps a distributed run's settings."""
    common = os.path.join(call.session.path, "common.pt")
    beside = [other_checkpoint.on_disk(call, common).root] if os.path.isfile(common) else []
    return [*beside, call.root]


def read_pairs(file: str | None) -> list[name_pairs.Line] | None:
    if file is None:
        return None
    require_absolute(file)
    try:
        return name_pairs.parse(read_text(file), paths.printable(file))
    except OSError as error:
        raise from_os_error(error, file) from None
