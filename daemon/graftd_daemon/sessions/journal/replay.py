"""Make recorded edits again: after a crash on the same file, or on a newer version of it."""

from msgspec.structs import replace

from graftd_daemon.core import progress
from graftd_daemon.core.edits.history import History, Record
from graftd_daemon.core.tree.node import Node
from graftd_protocol.errors import CancelledError, ConflictError, Error


def recovered(root: Node, revision: int, records: list[Record], apply: bool) -> History:
    """The history that the records describe. Without `apply`, only which of them are unsaved."""
    history = History.starting_at(root, revision)
    states = {revision: history.state}
    for record in records:
        step = history.next_step(record.action) if record.action in ("undo", "redo") else None
        if record.returns_to is not None:
            state = states[record.returns_to]
            is_next = step is not None and step.state is state
            history = history.crossed(record, state) if is_next else history.stepped(record, state)
        elif record.action == "revert":
            history = history.stepped(record, history.saved)
        else:
            root = history.root
            for change in record.changes if apply else ():
                root = change.apply(root)
            history = history.edited(record, root)
            states[record.revision] = history.state
    return history


def replayed(history: History, records: list[Record], skip_conflicts: bool) -> History:
    """Add edits that were made on another version of the file."""
    for record in records:
        root = history.root
        try:
            for change in record.changes:
                change.check_replay(root)
                root = change.apply(root)
        except CancelledError:
            raise
        except Error as error:
            conflict = f"`{record.command}` by {record.author} conflicts with the new file: {error}"
            if not skip_conflicts:
                raise ConflictError(
                    f"{conflict}. `reload -f` drops the edits that conflict, "
                    "and `revert` all of them"
                ) from None
            progress.warn(f"dropped {conflict}")
        else:
            history = history.edited(replace(record, revision=history.revision + 1), root)
    return history
