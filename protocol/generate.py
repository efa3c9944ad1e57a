"""Write everything that is made from the daemon's command table: `make generate`.

With --check it writes nothing, and fails if a file is out of date.
"""

import json
import keyword
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from graftd_daemon import commands
from graftd_daemon.commands.framework import openrpc
from graftd_protocol.table import Table

ROOT = Path(__file__).parent.parent
NOTICE = "Generated from the command table by `make generate`. Do not edit."

Schema = dict[str, Any]

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_WRITTEN_BY_HAND = ("browse", "py", "exit")
_TAKE_WEIGHTS = ("diff", "fit")


def python_type(schema: Schema, prefix: str = "", sequence: str = "list") -> str:
    if "$ref" in schema:
        return prefix + str(schema["$ref"]).rpartition("/")[2]
    if "anyOf" in schema:
        options = dict.fromkeys(python_type(option, prefix, sequence) for option in schema["anyOf"])
        return " | ".join(sorted(options, key=lambda option: option == "None"))
    if "enum" in schema:
        return f"Literal[{', '.join(map(json.dumps, schema['enum']))}]"
    if schema.get("type") == "array":
        items = {
            python_type(item, prefix)
            for item in schema.get("prefixItems") or [schema.get("items") or {}]
        }
        return f"{sequence}[{items.pop() if len(items) == 1 else 'Any'}]"
    if schema.get("type") == "object":
        return f"dict[str, {python_type(schema.get('additionalProperties') or {}, prefix)}]"
    return "bytes" if "contentEncoding" in schema else _SCALARS.get(schema.get("type", ""), "Any")


def python_results(document: Schema) -> str:
    blocks = [
        f'"""The results of commands. {NOTICE}"""',
        "from typing import Any, Literal, NotRequired, TypedDict",
    ]
    schemas = document["components"]["schemas"]
    for name, schema in schemas.items():
        assert name.isidentifier(), f"two results have one class name: {name}"
        if schema["type"] != "object":
            blocks.append(f"{name} = list[Any]")
            continue
        lines = [f"class {name}(TypedDict):"]
        lines += [f'    """{schema["description"]}"""\n'] if "description" in schema else []
        for field, described in schema["properties"].items():
            kind = python_type(described).replace("bytes", "builtins.bytes")
            is_sparse = schema.get("x-omits-defaults") and field not in schema["required"]
            kind = f"NotRequired[{kind.removesuffix(' | None')}]" if is_sparse else kind
            lines.append(f"    {field}: {kind}")
        blocks.append("\n".join(lines))
    return "\n\n".join(
        [blocks[0], "from __future__ import annotations", "import builtins", *blocks[1:]]
    )


def _python_parameter(described: Schema, is_last_positional: bool) -> tuple[str, str]:
    """How a method declares a parameter, and the expression that it sends."""
    name = re.sub("[A-Z]", lambda m: "_" + m[0].lower(), described["name"])
    if keyword.iskeyword(name):
        name += "_"
    schema, usage = described["schema"], described.get("x-cli", {})
    kind, value = python_type(schema, "results.", "Sequence"), name
    if usage.get("word") in ("file", "named file", "checkpoint"):
        kind, value = kind.replace("str", "DiskPath"), f"_text({name})"
    if kind.startswith("Sequence"):
        item = kind.removeprefix("Sequence[").rpartition("]")[0]
        value = f"_many({name})"
        if is_last_positional:
            return f"*{name}: {item} | Sequence[{item}]", value
        kind = f"{item} | {kind}"
    if kind == "Any" and not described["required"] and "default" not in schema:
        # None is a value here, so `...` stands for leaving it out.
        return f"{name}: object = ...", f"{name} if {name} is ... else wire.encode({name})"
    if kind == "Any":
        kind, value = "object", f"wire.encode({name})"
    if described["required"]:
        return f"{name}: {kind}", value
    default = schema.get("default")
    if described["name"] == "path" and default == "/":
        return f"{name}: {kind} | None = None", value
    return f"{name}: {kind} = {tuple(default) if isinstance(default, list) else default!r}", value


def _python_method(method: Schema) -> str:
    name = method["name"].removeprefix("graftd/")
    hidden = ("session", "file") if method["x-takes-file"] else ("session", "run")
    params = [p for p in method["params"] if p["name"] not in hidden]
    positional = [p for p in params if "x-cli" in p and not p["x-cli"]["flags"]]
    declared, sent = ["self"], []
    for described in positional + [p for p in params if p not in positional]:
        if described not in positional and not any(text.startswith("*") for text in declared):
            declared.append("*")
        declaration, value = _python_parameter(described, positional[-1:] == [described])
        declared.append(declaration)
        sent.append(f'"{described["name"]}": {value}')
    result = python_type(method["result"]["schema"], "results.")
    if name in _TAKE_WEIGHTS:
        declared[1] = declared[1].replace("DiskPath", "DiskPath | Weights")
    paragraphs = [method["summary"], *filter(None, method["description"].split("\n\n"))]
    text = "\n\n".join(textwrap.fill(part, 88) for part in paragraphs).replace("\\", "\\\\")
    docstring = textwrap.indent(f'"""{text}\n"""' if "\n" in text else f'"""{text}"""', " " * 8)
    return (
        f"    def {name.replace('-', '_')}({', '.join(declared)}) -> {result}:\n{docstring}\n"
        f'        return cast("{result}", self._call("{name}", {{{", ".join(sent)}}}))\n'
    )


_METHODS_HEAD = f'''"""Every command as a method. {NOTICE}"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, cast

from graftd.api import results
from graftd_protocol import wire

DiskPath = str | os.PathLike[str]


class HasStateDict(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Weights = Mapping[str, Any] | HasStateDict


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _many(value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return None if value is None else [_text(value)]
    return [item for part in value for item in _many(part)]


class RunMethods:
    def _call(self, name: str, params: dict[str, Any]) -> Any:
        raise NotImplementedError
'''


def python_methods(document: Schema) -> str:
    methods = [m for m in document["methods"] if m["x-group"]]
    wanted = [m for m in methods if m["name"].removeprefix("graftd/") not in _WRITTEN_BY_HAND]
    for_runs = [_python_method(m) for m in wanted if m["x-group"] == "Runs"]
    others = [_python_method(m) for m in wanted if m["x-group"] != "Runs"]
    return "\n".join([_METHODS_HEAD, *for_runs, "class Methods(RunMethods):", *others])


def reference(table: Table) -> str:
    lines = [
        "# Commands",
        f"<!-- {NOTICE} -->",
        "`help COMMAND` prints the same text. "
        "[The command line](command-line.md) explains quoting, paths and scripts.",
    ]
    lines.append("Every edit is one undo step, and is made whole or not at all.")
    for group, members in table.grouped().items():
        lines.append(f"## {group}")
        for command in members:
            lines += (
                f"### {command.name}",
                f"    {command.usage}",
                command.summary,
                command.description,
            )
            rows = [f"| `{written}` | {text} |" for written, text in command.options()]
            lines.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]) if rows else "")
            lines.append("\n".join(["```", *command.examples, "```"]) if command.examples else "")
    return "\n\n".join(filter(None, lines)) + "\n"


def _formatted(name: str, source: str) -> str:
    for action in (["check", "--fix-only", "--quiet"], ["format"]):
        command = [sys.executable, "-m", "ruff", *action, "--stdin-filename", name, "-"]
        source = subprocess.run(
            command, input=source, capture_output=True, text=True, check=True, cwd=ROOT
        ).stdout
    return source


def generated() -> dict[str, str]:
    document = openrpc.document(commands.table())
    sources = {
        "clients/graftd/api/results.py": python_results(document),
        "clients/graftd/api/methods.py": python_methods(document),
    }
    return {
        "protocol/graftd_protocol/openrpc.json": json.dumps(document, indent=1) + "\n",
        "docs/commands.md": reference(Table(document)),
        **{name: _formatted(name, source) for name, source in sources.items()},
    }


def main() -> int:
    stale = {
        name: text
        for name, text in generated().items()
        if not (ROOT / name).exists() or (ROOT / name).read_text("utf-8") != text
    }
    if "--check" in sys.argv and stale:
        print(f"out of date; run `make generate`: {', '.join(stale)}")
        return 1
    for name, text in stale.items():
        (ROOT / name).write_text(text, "utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
