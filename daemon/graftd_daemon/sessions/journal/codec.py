"""`Stored` records as plain data, for the journal.

Records are listed children first, each as `[tag, {field: value}]`, so that sharing
survives and depth costs no nesting. Within a field, a list is a tagged value:

    ["@", n]        record n of this list        ["t", ...]   a tuple
    ["m", k, v ..]  a mapping                    ["l"]        a list: a cache, stored empty
    ["x", ...]      something kept outside, as the `External` spells it
    ["i", hex], ["c", real, imaginary], ["s", bytes]   what msgpack cannot hold
"""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import graftd_daemon
from graftd_daemon.core.stored import Stored
from graftd_daemon.sessions.journal.migrations import MIGRATIONS
from graftd_protocol.errors import Error


class External(Protocol):
    """Decides what is not written into the journal itself, such as the bytes of a tensor."""

    def locate(self, value: object) -> list[Any] | None: ...

    def fetch(self, location: list[Any]) -> object: ...


def encode(value: object, external: External) -> list[Any]:
    records: list[Any] = []
    seen: dict[int, list[Any]] = {}

    def visit(value: object) -> object:
        if isinstance(value, tuple):
            # Most are paths, and an edit may have a million: spare each name a call.
            if value and type(value[0]) is str:
                try:
                    if "".join(value).isascii():
                        return ["t", *value]
                except TypeError:
                    pass
            return ["t", *map(visit, value)]
        if value is None or isinstance(value, bool | float | bytes):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 63 else ["i", hex(value)]
        if isinstance(value, str):
            plain = value.isascii() or value.isprintable()
            return value if plain else ["s", value.encode("utf-8", "surrogatepass")]
        if isinstance(value, list):
            return ["l"]
        if isinstance(value, complex):
            return ["c", value.real, value.imag]
        if isinstance(value, Mapping):
            return ["m", *[visit(part) for pair in value.items() for part in pair]]
        if id(value) not in seen:
            location = external.locate(value)
            if location is not None:
                records.append(["", ["x", *[visit(part) for part in location]]])
            elif isinstance(value, Stored):
                fields = {name: visit(getattr(value, name)) for name in value.__struct_fields__}
                records.append([tag_of(type(value)), fields])
            else:
                raise TypeError(f"a {type(value).__name__} cannot be written to the journal")
            seen[id(value)] = ["@", len(records) - 1]
        return seen[id(value)]

    top = visit(value)
    return [records, top]


def tag_of(kind: type[Stored]) -> str:
    return str(kind.__struct_config__.tag)


def stored_classes() -> list[type[Stored]]:
    classes = [Stored]
    for kind in classes:
        classes += kind.__subclasses__()
    return classes


def import_all() -> None:
    """Import every module that declares a tag. Others may be programs of other processes."""
    home = Path(graftd_daemon.__file__).parent
    for file in sorted(home.rglob("*.py")):
        parts = file.relative_to(home).with_suffix("").parts
        if b' tag="' in file.read_bytes():
            with contextlib.suppress(ImportError, Error):  # it needs an extra that is missing
                importlib.import_module(".".join((home.name, *parts)).removesuffix(".__init__"))


def builders(tags: set[str]) -> dict[str, Callable[..., object]]:
    """What makes the record of each tag. A journal may name a class that is not imported yet."""
    if not tags <= {*MIGRATIONS, *map(tag_of, stored_classes())}:
        import_all()
    return {**{tag_of(kind): kind for kind in stored_classes()}, **MIGRATIONS}


def decode(encoded: list[Any], external: External) -> Any:
    records, top = encoded
    classes = builders({name for name, _ in records if name})
    made: list[object] = []

    def visit(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, *body = value
        match tag:
            case "@":
                return made[body[0]]
            case "i":
                return int(body[0], 16)
            case "s":
                return body[0].decode("utf-8", "surrogatepass")
            case "c":
                return complex(*body)
        items = [visit(item) for item in body]
        if tag == "m":
            return dict(zip(items[::2], items[1::2], strict=True))
        if tag == "x":
            return external.fetch(items)
        return tuple(items) if tag == "t" else items

    for name, fields in records:
        if name:
            made.append(classes[name](**{field: visit(item) for field, item in fields.items()}))
        else:
            made.append(visit(fields))
    return visit(top)
