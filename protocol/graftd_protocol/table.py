"""The command table, read from openrpc.json: what the command line, help and completion need."""

import json
import os

from graftd_protocol.errors import UsageError

TYPE_CHECKING = False  # importing typing would add a tenth to a one-shot call
if TYPE_CHECKING:
    from typing import Any

_GROUPS = (
    "Browse",
    "Measure",
    "Inspect",
    "Runs",
    "Edit",
    "Tensors",
    "Graphs",
    "History",
    "Files",
    "Session",
)

PATHS_HELP = """\
Paths are like a file system's, and dotted keys work too: model/conv1.weight. Patterns are *, **, ?,
{a,b} and {8..11}. PATH[2:4, 0] is part of a tensor. A backslash makes a character literal."""


class Parameter:
    def __init__(self, described: "dict[str, Any]") -> None:
        usage = described.get("x-cli")
        self.name: str = described["name"]
        self.help: str = described["description"]
        self.required: bool = described["required"]
        self.flags: list[str] = usage["flags"] if usage else []
        self.metavar: str = usage["metavar"] if usage else ""
        self.word: str = usage["word"] if usage else ""
        self.is_positional = bool(usage) and not self.flags
        self.default: object = described["schema"].get("default")
        options = described["schema"].get("anyOf", [described["schema"]])
        lists = [option for option in options if option.get("type") == "array"]
        self.is_list = bool(lists)
        if lists:
            options = lists[0].get("items", {}).get("anyOf", [lists[0].get("items", {})])
        self.types: set[str] = {option.get("type", "string") for option in options} - {"null"}
        self.minimum: float | None = next((o["minimum"] for o in options if "minimum" in o), None)
        self.choices: list[str] = [
            choice for option in options for choice in option.get("enum", ())
        ]

    @property
    def usage(self) -> str:
        text = " ".join(filter(None, [*self.flags[:1], self.metavar]))
        text += "..." if self.is_list and self.is_positional else ""
        return text if self.required else f"[{text}]"


class Command:
    def __init__(self, described: "dict[str, Any]") -> None:
        self.method: str = described["name"]
        self.name = self.method.removeprefix("graftd/")
        self.summary: str = described["summary"]
        self.description: str = described["description"]
        self.kind: str = described["x-kind"]
        self.group: str | None = described["x-group"]
        self.examples: list[str] = described["x-examples"]
        self.edits_with: str | None = described["x-edits-with"]
        self.takes_file: bool = described["x-takes-file"]
        self._described = described

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(described) for described in self._described["params"]]

    @property
    def takes_run(self) -> bool:
        return any(described["name"] == "run" for described in self._described["params"])

    @property
    def usage(self) -> str:
        typed = [p for p in self.parameters if p.is_positional] + [
            p for p in self.parameters if p.flags
        ]
        return " ".join([self.name, *(parameter.usage for parameter in typed)])

    def options(self) -> list[tuple[str, str]]:
        """Each argument and flag as it is written, with its help."""
        rows = []
        for parameter in sorted(self.parameters, key=lambda parameter: not parameter.is_positional):
            if parameter.word:
                choices = f" ({', '.join(parameter.choices)})" if parameter.choices else ""
                written = f"{', '.join(parameter.flags)} {parameter.metavar}".strip()
                rows.append((written, parameter.help + choices))
        return rows

    def help(self) -> str:
        rows = self.options()
        width = max((len(written) for written, _ in rows), default=0)
        sections = [
            f"usage: {self.usage}",
            self.summary,
            # A paragraph is one line, so that a terminal of any width wraps it evenly.
            "\n\n".join(part.replace("\n", " ") for part in self.description.split("\n\n")),
            "\n".join(f"  {written:{width}}  {text}" for written, text in rows),
            "\n  ".join(["examples:", *self.examples]) if self.examples else "",
        ]
        return "\n\n".join(filter(None, sections))


class Table:
    def __init__(self, document: "dict[str, Any]") -> None:
        self.document = document
        commands = (Command(method) for method in document["methods"] if method["x-group"])
        self.commands = {command.name: command for command in commands}
        self.words: dict[str, list[str]] = document["x-words"]

    @staticmethod
    def load() -> "Table":
        with open(os.path.join(os.path.dirname(__file__), "openrpc.json"), "rb") as file:
            return Table(json.load(file))

    def nearest(self, name: str) -> str | None:
        import difflib

        name = name[:100]  # the search is quadratic
        swaps = (name[:n] + name[n + 1] + name[n] + name[n + 2 :] for n in range(len(name) - 1))
        swapped = [word for word in swaps if word in self.commands]
        return next(iter(swapped or difflib.get_close_matches(name, self.commands, 1)), None)

    def unknown(self, name: str) -> UsageError:
        nearest = self.nearest(name)
        advice = f"did you mean `{nearest}`?" if nearest else "`help` lists the commands"
        return UsageError(f"unknown command {name!r}; {advice}")

    def grouped(self) -> dict[str, list[Command]]:
        groups = {
            group: [c for c in self.commands.values() if c.group == group] for group in _GROUPS
        }
        return {group: commands for group, commands in groups.items() if commands}

    def help(self, name: str | None = None) -> str:
        if name is not None:
            if name not in self.commands:
                raise self.unknown(name)
            return self.commands[name].help()
        width = max(map(len, self.commands))
        sections = [
            "\n".join([group, *(f"  {c.name:{width}}  {c.summary}" for c in commands)])
            for group, commands in self.grouped().items()
        ]
        return "\n\n".join([*sections, PATHS_HELP, "`help COMMAND` explains one."])
