"""What must follow an edit, as one small rule for each convention.

A rule sees the tree before and after a command's own change, and returns further changes, which
become part of the same undo step. So no command knows a format, and every command gets it right.
"""

from collections.abc import Callable, Iterable

from graftd_daemon.core.changes import Change
from graftd_daemon.core.follow import conventions, module_metadata
from graftd_daemon.core.tree import Node

Rule = Callable[[Node, Node, Change], Iterable[Change]]

RULES: list[Rule] = [conventions.follow, module_metadata.follow]
