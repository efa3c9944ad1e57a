"""How a command is declared: by its handler's signature and docstring.

    @edit("rm", "Edit")
    def remove(call: Call, paths: Annotated[list[str], Arg("PATH", "path", "what to remove")]):
        '''Remove nodes.'''

Parameters are camelCase on the wire. Signatures only grow, and `since` records when each came.
"""

import inspect
import os
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from graftd_daemon.core.limits import MAX_FILE_NAME_BYTES
from graftd_protocol import paths, wire
from graftd_protocol.errors import UsageError

# How the command line treats a word, and what completion offers for it:
#   path        a node or pattern, made absolute; FILE::PATH is passed on
#   file        a path on the client's disk
#   named file  the same, or NAME=FILE
#   checkpoint  FILE or FILE::PATH
#   raw         kept with its backslashes, as a regular expression needs
#   code        the rest of the line, as typed
Word = Literal[
    "path", "file", "named file", "checkpoint", "text", "raw", "code", "dtype", "device", "format"
]

# query    reads the tree, at once, whatever else is going on
# edit     one undo step, made in its turn; takes `-n` and `ifRevision`
# control  changes the session in another way, in its turn
# service  needs no session
Kind = Literal["query", "edit", "control", "service"]


@dataclass(frozen=True)
class Param:
    """A parameter that only programs pass."""

    help: str


@dataclass(frozen=True)
class Arg:
    metavar: str
    word: Word
    help: str


@dataclass(frozen=True)
class Flag:
    names: str  # such as "-f --force"
    help: str
    metavar: str = ""  # empty for a switch
    word: Word = "text"


class Record(msgspec.Struct, kw_only=True, rename="camel"):
    """Part of a result."""


class Result(Record, kw_only=True):
    notices: list[str] = msgspec.field(default_factory=list)
    warnings: list[str] = msgspec.field(default_factory=list)  # the notices that tell of harm


class Edited(Result, kw_only=True):
    """`effects` is filled by a dry run. `moves` are groups of simultaneous moves, in order."""

    revision: int = 0
    unsaved: int = 0
    dry_run: bool = False
    effects: list[str] = msgspec.field(default_factory=list)
    moves: list[list[tuple[str, str]]] = msgspec.field(default_factory=list)


Here = Annotated[str, Arg("PATH", "path", "a node or a pattern; the current directory by default")]
Force = Annotated[bool, Flag("-f --force", "replace what is in the way")]

_SESSION = "session", Annotated[str, Param("the id that `open` returned")], inspect.Parameter.empty
_IF_REVISION = (
    "if_revision",
    Annotated[int | None, Param("refuse if the session is no longer at this revision")],
    None,
)
_DRY_RUN = (
    "dry_run",
    Annotated[bool, Flag("-n --dry-run", "show the effect without making it")],
    False,
)
_NO_FOLLOW = (
    "no_follow",
    Annotated[bool, Flag("--no-follow", "leave optimizer state, masks and the config as they are")],
    False,
)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    default: Any
    usage: Param | Arg | Flag

    @property
    def wire_name(self) -> str:
        first, *rest = self.name.split("_")
        return first + "".join(map(str.capitalize, rest))

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    def check(self, value: object) -> None:
        """Refuse what the type lets through: a name that nothing could have, or no literal."""
        if self.type is Any and value is not msgspec.UNSET:
            wire.encode(wire.decode(value))  # msgpack has extension types and timestamps
        word = "file" if self.name in ("file", "run") else getattr(self.usage, "word", None)
        if word not in ("file", "named file", "checkpoint", "device"):
            return
        for text in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(text, str):
                continue
            name = text.partition("::")[0] if word == "checkpoint" else text
            try:
                size = len(name.encode() if word == "device" else os.fsencode(name))
            except UnicodeError:
                shown = paths.printable(name[:200])
                raise UsageError(f"{self.wire_name} is not valid Unicode: {shown}") from None
            if "\0" in name:
                raise UsageError(f"{self.wire_name} has a NUL character, which no name can have")
            if size > MAX_FILE_NAME_BYTES:
                raise UsageError(f"{self.wire_name} is longer than {MAX_FILE_NAME_BYTES:,} bytes")


def _bounded(hint: Any) -> Any:
    """A parameter's type with its bounds, which `Annotated` flattens in beside its usage."""
    bounds = [each for each in hint.__metadata__ if isinstance(each, msgspec.Meta)]
    return Annotated[hint.__origin__, *bounds] if bounds else hint.__origin__


@dataclass(frozen=True)
class Command:
    name: str
    kind: Kind
    handler: Callable[..., Result | None]
    group: str | None  # its heading in `help`; None for a method that only programs call
    examples: tuple[str, ...] = ()
    since: str = "0.1.0"
    edits_with: str | None = None  # an edit that only reads, unless this parameter is given
    takes_file: bool = False  # a service that is given the checkpoint's path, even if it won't open
    ordered: bool = False  # later requests on its connection wait for it, as they do for an edit
    follows: bool = False  # an edit that optimizer state, masks and the config follow

    @cached_property
    def parameters(self) -> list[Parameter]:
        hints = typing.get_type_hints(self.handler, include_extras=True)
        own = list(inspect.signature(self.handler).parameters.values())[1:]
        declared: list[tuple[str, Any, Any]] = [] if self.kind == "service" else [_SESSION]
        declared += [
            (parameter.name, hints[parameter.name], parameter.default) for parameter in own
        ]
        if self.follows:
            declared.append(_NO_FOLLOW)
        if self.kind == "edit":
            declared.append(_DRY_RUN)
        if self.kind in ("edit", "control"):
            declared.append(_IF_REVISION)
        return [
            Parameter(name, _bounded(hint), default, hint.__metadata__[-1])
            for name, hint, default in declared
        ]

    @cached_property
    def result(self) -> type[Result]:
        declared = typing.get_type_hints(self.handler)["return"]
        return declared if issubclass(declared, Result) else Edited

    @cached_property
    def schema(self) -> type[msgspec.Struct]:
        fields = [
            (p.name, p.type) if p.required else (p.name, p.type, p.default) for p in self.parameters
        ]
        return msgspec.defstruct(
            self.name, fields, kw_only=True, rename="camel", forbid_unknown_fields=True
        )


COMMANDS: dict[str, Command] = {}

Handler = TypeVar("Handler", bound=Callable[..., Result | None])


class _Declarer:
    def __init__(self, kind: Kind) -> None:
        self._kind: Kind = kind

    def __call__(
        self, name: str, group: str | None, *examples: str, **options: Any
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            assert name not in COMMANDS, f"{name} is declared twice"
            COMMANDS[name] = Command(name, self._kind, handler, group, examples, **options)
            return handler

        return register


query, edit = _Declarer("query"), _Declarer("edit")
control, service = _Declarer("control"), _Declarer("service")
