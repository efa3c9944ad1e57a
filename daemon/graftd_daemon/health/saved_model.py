"""The warning that a save gives if transformers would not load what it wrote."""

from graftd_daemon.core import progress, tree
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.health import architecture
from graftd_daemon.models.hf.layer_settings import leaves


def _outline(checkpoint: Checkpoint) -> tuple[object, object]:
    """Collect what decides whether a model loads: its settings, and its keys with their shapes."""
    config = architecture.config_of(checkpoint.root, checkpoint)
    settings = {at: repr(value) for at, value in leaves(config) if not at[-1].endswith("dtype")}
    return settings, {path: tensor.shape for path, tensor in tree.tensors(checkpoint.root)}


def warn_if_unloadable(source: Checkpoint, saved: Checkpoint) -> None:
    """Hold a saved model against its architecture, unless its outline is that of its source."""
    for path, member in saved.innermost.items():
        if path in source.innermost:
            warn_if_unloadable(source.innermost[path], member)
    if "model_type" not in architecture.config_of(saved.root, saved):
        return
    if _outline(saved) == _outline(source):
        return
    if harm := architecture.loader_warning(saved.root, saved):
        progress.warn(harm)
    elif unchecked := architecture.examine(saved.root, saved).unchecked:
        progress.notice(unchecked)
