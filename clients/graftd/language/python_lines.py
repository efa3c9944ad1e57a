"""`py CODE`: Python over a directory's entries, run here in the client."""

import ast
import builtins
import contextlib
import io
import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any

from graftd.api import values
from graftd.language.python_variables import Variables as Variables
from graftd.transport.attachment import Attachment
from graftd_protocol import paths, wire
from graftd_protocol.errors import Error, NotFoundError, UsageError

_MODULES = {"torch": "torch", "np": "numpy"}
_HERE = "here"
_REMOVED = object()


class Line:
    """What the running line has fetched, and what it has assigned."""

    def __init__(self, attachment: Attachment, with_grad_flags: bool = False) -> None:
        self.attachment = attachment
        self.start(with_grad_flags)

    def start(self, with_grad_flags: bool) -> None:
        """Begin a line. `requires_grad` hinders edits, so only a line that names it gets it."""
        self._with_grad_flags = with_grad_flags
        self.fetched: dict[str, tuple[Any, object]] = {}  # with a digest, to see changes in place
        self.assigned: dict[str, Any] = {}
        self.modes = contextlib.ExitStack()  # torch's, for as long as the line runs
        self._required_grad: set[str] = set()

    def entry(self, path: str) -> dict[str, Any] | None:
        try:
            listing = self.attachment.peek("ls", {"path": path, "itself": True})
        except NotFoundError:
            return None
        return dict(listing["entries"][0])

    def value(self, entry: dict[str, Any]) -> Any:
        path = entry["path"]
        if path in self.assigned and self.assigned[path] is not _REMOVED:
            return self.assigned[path]
        if entry["kind"] == "directory" and "preview" not in entry:
            return Directory(self, path)
        if path not in self.fetched:
            value = values.fetch(self.attachment, path)
            if self._with_grad_flags and entry.get("requiresGrad"):
                import torch

                self._required_grad.add(path)
                value.requires_grad_()
                if torch.is_grad_enabled():
                    self.modes.enter_context(torch.no_grad())
            self.fetched[path] = value, values.digest(value)
        return self.fetched[path][0]

    def changes(self) -> tuple[dict[str, Any], list[str]]:
        final = {path: value for path, (value, _) in self.fetched.items()} | self.assigned
        changed = {}
        for path, value in final.items():
            if isinstance(value, Directory):
                if value.__dict__["_path"] != path:
                    changed[path] = values.fetch(self.attachment, value.__dict__["_path"])
            elif value is not _REMOVED and (
                path not in self.fetched or values.digest(value) != self.fetched[path][1]
            ):
                changed[path] = value
        return changed, [path for path, value in final.items() if value is _REMOVED]

    def grad_changes(self) -> dict[str, bool]:
        """The `requires_grad` flags that changed. Of new values, only a Parameter brings one."""
        given = {
            path: value.requires_grad
            for path, value in self.assigned.items()
            if type(value).__name__ == "Parameter"
            if (entry := self.entry(path)) and entry["kind"] == "tensor"
            if value.requires_grad != entry.get("requiresGrad", False)
        }
        return given | {
            path: value.requires_grad
            for path, (value, _) in self.fetched.items()
            if self.assigned.get(path, value) is value
            if getattr(value, "requires_grad", False) != (path in self._required_grad)
        }


def _dotted(path: str, directory: str) -> str:
    return ".".join(paths.parse(path)[len(paths.parse(directory)) :])


class Directory(values.Reference):
    """A directory in a Python line. Its entries are attributes and items, fetched when used."""

    def __init__(self, line: Line, path: str) -> None:
        self.__dict__.update(_line=line, _path=path)

    def _child(self, name: object) -> str:
        if isinstance(name, int) and name < 0:
            name += len(self)
        return paths.child(self.__dict__["_path"], str(name))

    def __getitem__(self, name: object) -> Any:
        line: Line = self.__dict__["_line"]
        if entry := line.entry(self._child(name)):
            return line.value(entry)
        if line.assigned.get(self._child(name), _REMOVED) is not _REMOVED:
            return line.assigned[self._child(name)]
        raise KeyError(f"{self._child(name)} does not exist")

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            if method := self._dict_method(name):
                return method
            raise AttributeError(*error.args) from None

    def __setitem__(self, name: object, value: object) -> None:
        line: Line = self.__dict__["_line"]
        entry = line.entry(self._child(name))
        line.assigned[entry["path"] if entry else self._child(name)] = value

    def __delitem__(self, name: object) -> None:
        self[name] = _REMOVED

    __setattr__ = __setitem__
    __delattr__ = __delitem__

    def _keys(self) -> list[Any]:
        path = self.__dict__["_path"]
        listing = self.__dict__["_line"].attachment.peek("storedItems", {"path": path})
        return [
            key if isinstance(key := wire.decode(item["key"]), int) else _dotted(item["path"], path)
            for item in listing["items"]
            if not item.get("hidden")
        ]

    def _dict_method(self, name: str) -> Callable[..., Any] | None:
        """The dict method of this name. Entries come first, since one may be called `keys`."""
        methods: dict[str, Callable[..., Any]] = {
            "keys": self._keys,
            "values": lambda: [self[key] for key in self._keys()],
            "items": lambda: [(key, self[key]) for key in self._keys()],
            "get": lambda key, default=None: self[key] if key in self else default,  # noqa: SIM401
        }
        return methods.get(name)

    def __contains__(self, name: object) -> bool:
        return self.__dict__["_line"].entry(self._child(name)) is not None

    def __iter__(self) -> Iterator[Any]:
        entry = self.__dict__["_line"].entry(self.__dict__["_path"])
        is_sequence = entry.get("type") in ("list", "tuple")
        return (self[key] if is_sequence else key for key in self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __repr__(self) -> str:
        shown = self.__dict__["_line"].attachment.peek("cat", {"path": self.__dict__["_path"]})
        return str(shown["nodes"][0]["text"])


def mistyped_command(attachment: Attachment, code: str, variables: Variables) -> str | None:
    """The first word, if the line looks like a command and that word means nothing in Python."""
    found = re.match(r"([^\W\d][\w-]*)(?:$|;|\s+(?![\s,]|[-+*/@%&|:]*=))", code)
    if found is None or keyword.iskeyword(word := found[1]):
        return None
    if word in variables.values or word in (*_MODULES, _HERE):
        return None
    attachment.open()
    is_known = Line(attachment).entry(paths.child(attachment.directory, word)) is not None
    return None if is_known else word


def _execute(tree: ast.Module, scope: dict[str, Any]) -> None:
    """Run a line, and print its final expression as Python's own prompt does."""
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        exec(compile(tree, "<py>", "exec"), scope)
        return
    exec(compile(ast.Module(tree.body[:-1], []), "<py>", "exec"), scope)
    result = eval(compile(ast.Expression(last.value), "<py>", "eval"), scope)
    if result is not None:
        print(repr(result))


def run(
    attachment: Attachment,
    code: str,
    variables: Variables,
    before_change: Callable[[], None],
    capture: bool,
) -> dict[str, Any]:
    try:
        tree = ast.parse(code, "<py>")
    except (SyntaxError, ValueError) as error:
        raise UsageError(
            f"this is neither a command nor Python ({error}); `help` lists the commands"
        ) from None
    attachment.open()
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    line = variables.line = variables.line or Line(attachment)
    line.start(bool(attributes & {"requires_grad", "requires_grad_"}))
    scope, reachable = variables.scope, variables.snapshot(tree)
    here = Directory(line, attachment.directory)
    scope.clear()
    scope.update({_HERE: here} | variables.values)
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    entries = {node.id: line.entry(paths.child(attachment.directory, node.id)) for node in names}
    # A name that is only assigned is not fetched.
    augmented = {node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    read = {node.id for node in names if isinstance(node.ctx, ast.Load) or node in augmented}
    untouched = object()
    with line.modes:
        for name, entry in entries.items():
            if entry is not None:
                scope[name] = line.value(entry) if name in read else untouched
            elif name in _MODULES and name not in scope:
                scope[name] = builtins.__import__(_MODULES[name])
        before, output = dict(scope), io.StringIO()
        try:
            with contextlib.redirect_stdout(output) if capture else contextlib.nullcontext():
                _execute(tree, scope)
        except (Error, BrokenPipeError):
            raise
        except (Exception, SystemExit) as error:
            raise Error(f"{type(error).__name__}: {error}") from None
    for name, entry in entries.items():
        if entry is not None and (value := scope.pop(name, _REMOVED)) is not before[name]:
            line.assigned[entry["path"]] = value
    (changed, removed), flags = line.changes(), line.grad_changes()
    # A variable remembers what it was computed from, for the edit that later uses it.
    inherited = {path for name in read for path in variables.origins.get(name, ())}
    variables.values = {name: v for name, v in scope.items() if name != _HERE or v is not here}
    for name in entries.keys() & variables.values.keys() - _MODULES.keys():
        variables.origins[name] = inherited | set(line.fetched)
    result: dict[str, Any] = {"notices": [], "warnings": []}
    if edited := [*(changed | flags), *removed]:
        before_change()
        sources, script = [*inherited, *line.fetched], f"py {code}".split("\n")
        label = " ".join(filter(None, map(str.strip, script)))
        if attachment.directory != "/":
            script = [f"cd {attachment.directory}", *script, "cd /"]
        result = values.put(
            attachment, changed, removed, sources, list(line.fetched), label, script, flags
        )
    line.start(with_grad_flags=False)  # lets go of what was fetched
    unstored = variables.unstored(tree, reachable, bool(edited))
    for text in unstored:
        attachment.on_notice(text)
        attachment.on_warning(text)
    return {
        "output": output.getvalue(),
        "changed": edited,
        "notices": result["notices"] + unstored,
        "warnings": result["warnings"] + unstored,
    }
