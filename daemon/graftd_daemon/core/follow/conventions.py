"""Rules that belong to one format, which its reader leaves on the root."""

from collections.abc import Iterable

from graftd_daemon.core.changes import Change
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tree import Node
from graftd_daemon.core.values import Container


class Conventions(Stored, frozen=True):
    """As the root container's recipe, this sees every change."""

    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        """The changes that keep the file valid. Raising an `Error` refuses the edit."""
        return ()


def follow(before: Node, after: Node, change: Change) -> Iterable[Change]:
    recipe = before.value.recipe if isinstance(before.value, Container) else None
    return recipe.follow(before, after, change) if isinstance(recipe, Conventions) else ()
