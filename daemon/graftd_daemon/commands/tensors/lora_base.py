"""What `merge-lora` and `extract-lora` need to know of the session's model."""

from contextlib import suppress
from typing import Any

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.tensors.merge_source import Keyed
from graftd_daemon.core import tree
from graftd_daemon.core.tree import keys
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import settings
from graftd_daemon.models.hf.architecture import Shapes
from graftd_protocol.paths import Path


def config_at(call: Call, top: Path) -> dict[str, Any] | None:
    """The config of the model at a path: the tree's, or the one beside a file opened alone."""
    with suppress(keys.NotLiteralError):
        if config := settings.value_of(tree.get(call.root, top), CONFIG):
            return config
    return None if top else call.session.checkpoint.stored_config()


def shapes_of(tensors: Keyed) -> Shapes:
    return {key: tensor.shape for key, (_, tensor) in tensors.items()}
