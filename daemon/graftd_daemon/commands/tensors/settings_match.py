"""What the configs of two models say differently, though their keys and shapes agree."""

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.tensors.merge_source import Keyed
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.models import gguf
from graftd_daemon.models.hf.config import config_in
from graftd_daemon.models.hf.config_differences import Settings, differences
from graftd_daemon.models.quantized.settings import METADATA
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed


def _configs(source: Checkpoint, root: Node) -> Settings:
    """A model's config or a GGUF file's settings, and those of a pipeline's components."""
    if (kind := gguf.setting(root, "general.architecture")) is not None:
        names = tree.get(root, (METADATA,)).children
        return {name: gguf.setting(root, name) for name in names if name.startswith(f"{kind}.")}
    parts = {name: config for name, node in root.children.items() if (config := config_in(node))}
    return (config_in(root) or source.stored_config() or {}) | parts


def _moved_labels(mine: object, theirs: object) -> list[str]:
    """The labels that both classifiers have, in different rows."""
    if not isinstance(mine, dict) or not isinstance(theirs, dict):
        return []
    known = set(map(str, theirs.values()))
    return [repr(v) for row, v in mine.items() if str(v) in known and theirs.get(row) != v]


def compare_settings(
    call: Call,
    own: Keyed,
    others: list[Checkpoint],
    outcome: str,
    refuses: bool = False,
    ignored: tuple[str, ...] = (),
) -> None:
    """Warn of the settings that both configs state, and differently.

    Those whose names end in one of `ignored` do not count. With `refuses`, classes in
    another order are an error, if `own` has a row for each class.
    """
    mine, told = _configs(call.session.checkpoint, call.root), set[str]()
    for other in others if mine else ():
        found = differences(mine, _configs(other, other.root))
        moved = _moved_labels(*found["id2label"]) if refuses and "id2label" in found else []
        if moved and any(t.shape[:1] == (len(mine["id2label"]),) for _, t in own.values()):
            raise UsageError(
                f"{other.path} has {paths.printable(listed(moved, 3))} in other rows of its "
                "classifier. `slice` reorders them, and `-f` merges the rows as they are"
            )
        unlike = [
            f"{name} = {theirs!r:.60} (here {value!r:.60})"
            for name, (value, theirs) in found.items()
            if not name.endswith(ignored)
            if "_token_id" not in name  # a tuned model often stops at another token than its base
        ]
        if unlike and (text := paths.printable(listed(unlike))) not in told:
            told.add(text)
            progress.warn(f"the config of {other.path} has {text}; {outcome}")
