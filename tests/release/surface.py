"""The public surface of the graftd that this interpreter imports, as promises."""

import argparse
import contextlib
import importlib
import inspect
import json
import pkgutil
import re
import typing
from pathlib import Path
from unittest import mock

import numpy as np

import graftd
from graftd import compat
from release.promises import line

PACKAGES = ("graftd.api", "graftd.compat")

# In order, on a daemon that is not running at first.
CALLS = (
    "",
    "-h",
    "--help",
    "help",
    "help mv",
    "-V",
    "--version",
    "--no-such-option",
    "completion bash",
    "completion zsh",
    "compat",
    "daemon",
    "daemon status",
    "daemon start",
    "daemon status --json",
    "--json daemon status",
    "daemon stdio",
    "daemon run",
    "demo",
    "fine.npz",
    "fine.npz ls",
    "fine.npz -c ls;pwd",
    "--json --private fine.npz ls",
    "fine.npz --private --json ls",
    "fine.npz check",
    "nan.npz check",
    "fine.npz diff fine.npz",
    "fine.npz diff nan.npz",
    "fine.npz ls missing",
    "fine.npz ls --no-such-flag",
    "missing.npz ls",
    "fine.npz rm a",
    "daemon stop",
    "daemon stop -f",
    "daemon stop --force",
    "daemon stop",
)


def _options(schema, records):
    """The alternatives of a schema, each with the lists and mappings that lead to it."""
    if "$ref" in schema:
        yield from _options(records[schema["$ref"].rpartition("/")[2]], records)
    elif "anyOf" in schema:
        for option in schema["anyOf"]:
            yield from _options(option, records)
    elif schema.get("type") == "array":
        for item in schema.get("prefixItems") or [schema.get("items", {})]:
            yield from (("[]" + way, inner) for way, inner in _options(item, records))
    elif values := schema.get("additionalProperties"):
        yield from (("{}" + way, inner) for way, inner in _options(values, records))
    else:
        yield "", schema


def _type(option):
    return option.get("type", "string" if "enum" in option else "any")


def _accepted(schema, records):
    forms = set()
    for way, option in _options(schema, records):
        kinds = map(repr, option["enum"]) if "enum" in option else [_type(option)]
        forms |= {way + kind for kind in kinds}
    if "default" in schema:
        forms.add(f"default:{json.dumps(schema['default'])}")
    return forms


def _fields(subject, schema, records, within=()):
    """By place rather than by record, since a result may become a larger record."""
    for way, record in _options(schema, records):
        if "enum" in record:
            yield line(subject + way, "has", map(str, record["enum"]))
        if "properties" not in record or record in within:
            continue
        fields = {}
        for name, field in record["properties"].items():
            fields[name] = {way + _type(option) for way, option in _options(field, records)}
            if record.get("x-omits-defaults") and name not in record.get("required", ()):
                fields[name].add("absent")
        yield line(subject + way, "gives", fields)
        for name, field in record["properties"].items():
            yield from _fields(f"{subject}{way}.{name}", field, records, (*within, record))


def methods(document):
    records = document["components"]["schemas"]
    for method in document["methods"]:
        name = method["name"]
        params = {param["name"]: _accepted(param["schema"], records) for param in method["params"]}
        yield line(name, "takes", params)
        yield line(name, "lists", list(params))
        yield from _fields(f"{name} result", method["result"]["schema"], records)
    yield from _fields("graftd/didChange", records["Change"], records)
    for kind, words in document["x-words"].items():
        yield line(f"word {kind}", "has", words)


def commands(document):
    records = document["components"]["schemas"]
    for method in document["methods"]:
        if not method["x-group"]:
            continue
        name, positionals, words = method["name"].replace("/", " FILE "), [], {}
        for param in method["params"]:
            if usage := param.get("x-cli"):
                forms = _accepted(param["schema"], records)
                words |= dict.fromkeys(usage["flags"] or [param["name"]], forms)
                if not usage["flags"]:
                    positionals.append(param["name"])
        yield line(name, "takes", words)
        yield line(name, "starts", positionals)


def events(daemon):
    """The handshake and the notifications, which the OpenRPC document does not describe."""
    np.savez("events.npz", a=np.ones(2), b=np.ones(2))
    client = daemon.connect()
    yield line("initialize result", "has", sorted(client.call("initialize", {})))
    client.call("graftd/subscribe")
    client.open(Path("events.npz").resolve())
    client.do("rm", paths=["/a"])
    np.savez("events.npz", a=np.ones(3))
    heard = {"didChangeFile": client.event("graftd/didChangeFile")}
    client.do("close", force=True)
    for name in ("didChange", "didClose", "didChangeSessions"):
        heard[name] = client.event(f"graftd/{name}")
    yield from (line(f"graftd/{name}", "has", sorted(heard[name])) for name in heard)
    client.close()


def errors():
    for name, kind in vars(importlib.import_module("graftd_protocol.errors")).items():
        if isinstance(kind, type) and issubclass(kind, graftd.Error):
            yield line(f"error {name}", "gives", {"code": [str(kind.code)]})


def inspectors():
    for tool in compat.TOOLS:
        with (
            mock.patch.object(
                argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
            ) as parse,
            contextlib.suppress(SystemExit),
        ):
            compat.run([tool])
        words = {}
        for action in parse.call_args.args[0]._actions:
            forms = {f"values:{1 if action.nargs is None else action.nargs}"}
            if not action.required:
                forms.add(f"default:{action.default!r}")
            words |= dict.fromkeys(action.option_strings or [action.dest], forms)
        yield line(f"graftd compat {tool}", "takes", words)


def settings():
    """The variables that the source names. Each has a test of its effect elsewhere."""
    names = set()
    for package in ("graftd", "graftd_daemon", "graftd_protocol"):
        for file in Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"):
            names.update(re.findall(r'"((?:GRAFTD|XDG)_[A-Z_]+|NO_COLOR)"', file.read_text()))
    yield line("environment", "has", sorted(names))


def calls(daemon):
    np.savez("fine.npz", a=np.ones(2), b=np.ones(2))
    np.savez("nan.npz", a=np.full(2, np.nan), b=np.ones(2))
    for number, call in enumerate(CALLS):
        status = daemon.run(*call.split(), status=None).returncode
        yield line(f"call {number} `graftd {call}`", "gives", {"status": [str(status)]})


def signature(subject, function):
    forms, positions = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name = "*" if parameter.kind == parameter.VAR_POSITIONAL else "**"
            forms[name] = {"default:none"}
        else:
            forms[name] = set() if parameter.kind == parameter.POSITIONAL_ONLY else {"name"}
            if parameter.default is not parameter.empty:
                forms[name].add(f"default:{parameter.default!r}")
        if parameter.kind <= parameter.VAR_POSITIONAL:
            positions.append(name)
    yield line(subject, "takes", forms)
    yield line(subject, "starts", positions)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("graftd")


def _class(subject, kind, inherited):
    if typing.is_typeddict(kind):
        yield line(subject, "has", list(kind.__annotations__))
        return
    members = {
        name: member
        for base in reversed(kind.__mro__)
        if _is_ours(base)
        for name, member in vars(base).items()
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member))
    }
    yield line(subject, "has", [*(f"({base.__name__})" for base in kind.__mro__[1:-1]), *members])
    for name, member in members.items():
        if inspect.isfunction(member) and (inherited or name in vars(kind)):
            yield from signature(f"{subject}.{name}", member)


def python(imported=True):
    """A release is frozen without what its modules import or inherit, but either keeps a name."""
    yield line("graftd", "has", [name for name in graftd.__all__ if hasattr(graftd, name)])
    names = ["graftd_protocol.errors"]
    for package in PACKAGES:
        found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
        names += [package, *(module.name for module in found)]
    for module in map(importlib.import_module, names):
        for name, value in vars(module).items():
            if name.startswith("_") or not _is_ours(value):
                continue
            if not imported and value.__module__ != module.__name__:
                continue
            if inspect.isclass(value):
                yield from _class(f"{module.__name__}.{name}", value, imported)
            elif inspect.isfunction(value):
                yield from signature(f"{module.__name__}.{name}", value)


def document(daemon):
    with contextlib.closing(daemon.connect()) as client:
        return client.call("rpc.discover")


def protocol(daemon):
    return [*methods(document(daemon)), *events(daemon), *errors()]


def command_line(daemon):
    return [*calls(daemon), *settings(), *inspectors(), *commands(document(daemon))]
