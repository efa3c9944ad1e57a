"""The command table as an OpenRPC document, from which every client is made."""

import inspect
from typing import Any

import msgspec

import graftd_protocol
from graftd_daemon.commands.framework.declare import Arg, Command, Flag, Parameter, Record, Result
from graftd_daemon.core import dtypes
from graftd_daemon.formats.registry import FORMATS

_REFERENCE = "#/components/schemas/{name}"


class Change(Record, kw_only=True):
    """`graftd/didChange`. `client` is the id of the connection that made it, if one did."""

    session: str
    revision: int
    author: str
    paths: list[str]
    action: str
    command: str
    moves: list[list[tuple[str, str]]]
    unsaved: int
    client: int | None


def _describe_parameter(parameter: Parameter, schema: dict[str, Any]) -> dict[str, Any]:
    usage = parameter.usage
    if not parameter.required and parameter.default is not msgspec.UNSET:
        schema = schema | {"default": msgspec.json.decode(msgspec.json.encode(parameter.default))}
    described = {
        "name": parameter.wire_name,
        "description": usage.help,
        "required": parameter.required,
        "schema": schema,
    }
    if isinstance(usage, Arg | Flag):
        flags = usage.names.split() if isinstance(usage, Flag) else []
        described["x-cli"] = {"flags": flags, "metavar": usage.metavar, "word": usage.word}
    return described


def document(commands: dict[str, Command]) -> dict[str, Any]:
    ordered = sorted(commands.values(), key=lambda command: command.name)
    types = [kind for c in ordered for kind in (c.result, *(p.type for p in c.parameters))]
    # A result keeps its name when a method moves on to a subclass of it, since programs use it.
    bases = [b for c in ordered for b in c.result.__bases__ if issubclass(b, Result)]
    found, components = msgspec.json.schema_components(
        [*types, *bases, Change], ref_template=_REFERENCE
    )
    schemas = iter(found)
    methods = []
    for command in ordered:
        summary, _, description = inspect.cleandoc(command.handler.__doc__ or "").partition("\n\n")
        result = {"name": "result", "schema": next(schemas)}
        methods.append(
            {
                "name": f"graftd/{command.name}",
                "summary": " ".join(summary.split()),
                "description": description,
                "paramStructure": "by-name",
                "params": [_describe_parameter(p, next(schemas)) for p in command.parameters],
                "result": result,
                "x-kind": command.kind,
                "x-group": command.group,
                "x-examples": list(command.examples),
                "x-since": command.since,
                "x-edits-with": command.edits_with,
                "x-takes-file": command.takes_file,
            }
        )
    records: list[type[Record]] = [Record]
    for record in records:
        records += record.__subclasses__()
        if record.__struct_config__.omit_defaults and record.__name__ in components:
            components[record.__name__]["x-omits-defaults"] = True
    for component in components.values():
        if "description" in component:
            component["description"] = inspect.cleandoc(component["description"])
    return {
        "openrpc": "1.3.2",
        "info": {"title": "graftd", "version": graftd_protocol.__version__},
        "methods": methods,
        "components": {"schemas": dict(sorted(components.items()))},
        "x-words": {
            "dtype": sorted(dtypes.FLOATS | dtypes.INTEGERS | {"bool", "complex64", "complex128"}),
            "format": [known.name for known in FORMATS],
            "device": ["cpu", "cuda", "cuda:0", "cuda:1"],
        },
    }
