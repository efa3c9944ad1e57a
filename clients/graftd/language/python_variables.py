"""The variables of Python lines, and telling when a line changed one in place of an entry."""

import ast
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from graftd.api import values
from graftd_protocol.units import listed

_ASSIGNMENTS = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr

Snapshot = dict[str, tuple[object, object]]  # each variable's value, and its digest


def _names(tree: ast.AST, context: type[ast.expr_context]) -> list[ast.Name]:
    return [n for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


def _writes(node: ast.AST) -> bool:
    """Whether this is a write into something, such as `a[0] = 1`, `del a.b` or `a.zero_()`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr.endswith("_") and not node.func.attr.startswith("__")
    return isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)


def _assigned(tree: ast.AST) -> Iterator[tuple[str, bool]]:
    """The names that are assigned, loop targets aside, and whether the line goes on to use each."""
    loads = _names(tree, ast.Load)
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            loads.append(node.target)
    for node in ast.walk(tree):
        if isinstance(node, _ASSIGNMENTS):
            end = node.end_lineno or 0, node.end_col_offset or 0
            later = {name.id for name in loads if (name.lineno, name.col_offset) >= end}
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _names(target, ast.Store):
                    yield name.id, name.id in later or isinstance(node, ast.AugAssign)


def _digest(value: object) -> object:
    try:
        return values.digest(getattr(value, "__self__", value) if callable(value) else value)
    except Exception:  # a variable may hold anything, such as a list that holds itself
        return None


class Variables:
    """Names that lines have assigned and that are not entries. They last until the client exits."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.scope: dict[str, Any] = {}  # one dict for all lines, since functions hold on to it
        self.origins: dict[str, set[str]] = {}
        self.line: Any = None  # the one that directories in variables belong to

    def snapshot(self, tree: ast.AST) -> Snapshot:
        """The variables that a line can reach: all of them, if it names a function."""
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        named &= self.values.keys()
        if any(callable(self.values[name]) for name in named):
            named = self.values.keys() - {"__builtins__"}
        return {name: (self.values[name], _digest(self.values[name])) for name in named}

    def unstored(self, tree: ast.AST, before: Snapshot, has_edited: bool) -> list[str]:
        """Notes on what a line that has just run seemed to change, and the checkpoint lacks."""
        names = {name for name, (value, digest) in before.items() if _digest(value) != digest}
        assigned = list(_assigned(tree))
        names |= {
            name
            for name, is_used in assigned
            if name in self.values and not isinstance(self.values[name], ModuleType)
            if not (is_used and has_edited)
        }
        if names:
            first, *rest = ordered = sorted(names)
            subject = f"{listed(ordered)} are variables" if rest else f"{first} is a variable"
            outcome = (
                "only the line's other changes are edits" if has_edited else "nothing was edited"
            )
            return [f"{subject}, so {outcome}; `here.NAME = {first}` stores it as an entry"]
        if not has_edited and (assigned or any(map(_writes, ast.walk(tree)))):
            return ["nothing was edited: the line changed only a variable or a copy, or no value"]
        return []
