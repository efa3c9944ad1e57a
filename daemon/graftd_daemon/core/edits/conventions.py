"""Rules that belong to one format, which its reader leaves on the root."""

from collections.abc import Callable, Iterable

from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container


class Conventions(Stored, frozen=True, tag="Conventions"):
    """A format's rules for edits. They are the root container's recipe, and see every change."""

    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        """The changes that keep the file valid. Raising an `Error` refuses the edit."""
        return ()

    def follow_command(self, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
        """Apply the changes that keep the model usable, once the whole command is done."""

    def stored_keys(self, keys: list[object]) -> list[object]:
        """A tensor's keys as its file spells them, where the tree shows shorter ones."""
        return keys

    def moves_on_save(self) -> bool:
        """Whether a path of the saved file may hold another tensor than it did in the tree."""
        return False


def of(root: Node) -> Conventions:
    recipe = root.value.recipe if isinstance(root.value, Container) else None
    return recipe if isinstance(recipe, Conventions) else Conventions()


def follow(before: Node, after: Node, change: Change) -> Iterable[Change]:
    return of(before).follow(before, after, change)


def follow_command(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    of(trail.before).follow_command(trail, root, apply)
