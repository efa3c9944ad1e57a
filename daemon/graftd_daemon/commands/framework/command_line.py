"""A call as the line that would make it, for the log."""

import re
from typing import Any

from msgspec import UNSET

from graftd_daemon.commands.framework.declare import Arg, Command, Flag, Word
from graftd_protocol import paths, urls, wire

UNREPEATABLE = "# not repeated, as its values came from a program: "

_BARE = re.compile(r"(?:[^\s'\";#\\\[]|\\.)(?:[^\s'\";\\\[]|\\.)*+\Z")


def _word(value: object, word: Word) -> str:
    value = wire.decode(value)
    text = value if isinstance(value, str) else repr(value)
    if word in ("path", "checkpoint", "file"):
        text = urls.without_credentials(text)
    if word not in ("path", "checkpoint", "raw"):
        text = text.replace("\\", "\\\\")
    text = paths.printable(text)
    if _BARE.match(text):
        return text
    return "'" + "'\"'\"'".join(paths.split(text, "'")) + "'"


def command_line(command: Command, arguments: dict[str, Any]) -> str:
    flags: list[str] = []
    positionals: list[str] = []
    for parameter in command.parameters:
        usage, value = parameter.usage, arguments.get(parameter.name, parameter.default)
        if parameter.name not in arguments or value is UNSET or not isinstance(usage, Arg | Flag):
            continue
        many = isinstance(value, list | tuple) and parameter.type is not Any
        words = [_word(item, usage.word) for item in (value if many else [value])]
        if isinstance(usage, Arg):
            positionals += words if value is not None or parameter.default is not None else []
        elif value != parameter.default:
            flags += [usage.names.split()[0], *([",".join(words)] if usage.metavar else [])]
    if any(re.match(r"'?-[^0-9.]", word) for word in positionals):
        flags.append("--")
    return " ".join([command.name, *flags, *positionals])
