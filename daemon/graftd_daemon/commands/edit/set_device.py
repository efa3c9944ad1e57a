"""Commands that change values and tags."""

import re
from typing import Annotated, Any

from msgspec import UNSET

from graftd_daemon.commands.framework import weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.command_line import command_line
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Record, edit
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import literals
from graftd_daemon.core.edits.change import Put, Retag
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.models import typed_values
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import paths, wire
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import format_size

_MAX_TEXT_BYTES = 64 << 20
_DEVICE = re.compile(r"(cpu|(cuda|mps|xpu|xla|hpu|npu|mtia)(:(0|[1-9][0-9]{0,2}))?)\Z")


def _targets(root: Node, text: str) -> list[tuple[Path, Node | None]]:
    """What matches; or one new entry, if its directory exists."""
    try:
        return list(select.outermost(weights.stored(root, text)))
    except NotFoundError:
        if select.is_pattern(text):
            raise
        path = select.destination(root, text)
        parent = tree.find(root, path[:-1])
        if parent is None or not parent.is_directory:
            raise
        progress.notice(f"{paths.spell(path)} is a new entry")
        return [(path, None)]


def _a(type_label: str) -> str:
    return {"None": "None", "int": "an int"}.get(type_label, f"a {type_label}")


def _read_text(file: str) -> str:
    source = SourceFile(file)
    if source.size > _MAX_TEXT_BYTES:
        raise UsageError(
            f"{file} is {format_size(source.size)}, and --from takes at most "
            f"{format_size(_MAX_TEXT_BYTES)} of text"
        )
    try:
        text = str(source.extent().read(0, source.size), "utf-8")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{file} is not UTF-8 ({error.reason} at byte {error.start:,}); save it as UTF-8"
        ) from None
    if text.startswith("\ufeff"):
        progress.warn(f"{file} starts with a byte order mark, which is now part of the string")
    return text


@edit(
    "set",
    "Edit",
    "set optimizer/param_groups/*/weight_decay 0.1",
    "set __metadata__/note 'pruned by 30%'",
    "set __metadata__/tokenizer.chat_template --from template.jinja",
)
def set_value(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a node, a pattern, or a new name in a directory")],
    value: Annotated[
        Any, Arg("VALUE", "text", "a number, a string, or a Python or JSON literal")
    ] = UNSET,
    string: Annotated[
        bool, Flag("-s --string", "take VALUE as a string, whatever it looks like")
    ] = False,
    from_: Annotated[
        str | None, Flag("--from", "take a string from a UTF-8 file, untouched", "FILE", "file")
    ] = None,
) -> None:
    """Set every match to a literal, or to the text of a file.

    The old type is kept where it can hold the value: a float stays a float, a string a string and
    a NumPy scalar a NumPy scalar. A tensor keeps its dtype and shape, and is filled.
    """
    if (value is UNSET) == (from_ is None):
        raise UsageError("set needs VALUE or --from FILE, and only one of them")
    if from_ is not None:
        value, string = _read_text(from_), True
        # The script holds the text itself, since the file may change or go.
        call.script = (command_line(call.command, {"path": path, "value": value, "string": True}),)
    given = wire.decode(value)
    parsed = literals.parse(given) if isinstance(given, str) and not string else given
    summary = paths.printable(brief(from_python(parsed), 80))
    tensors, values, replaced = [], [], []
    for at, old in _targets(call.root, path):
        holder = tree.owner(call.root, at)[1].value
        if old and isinstance(old.value, Tensor | Encoded):
            tensors.append(at)
            continue
        if old and old.is_directory and tree.tensors(old):
            raise UsageError(
                f"{paths.spell(at)} is a directory of tensors; `rm` it first to replace it"
            )
        if isinstance(holder, Container) and holder.text_only:
            new: object = str(given)
        elif literals.holds_text(old) and not isinstance(parsed, str | None):
            new = given if isinstance(given, str) else parsed
        else:
            new = parsed
        values.append((at, node := typed_values.like(old, new)))
        if old and old.value and node.value:
            was, now = old.value.type_label(), node.value.type_label()
            if was not in (now, "None"):
                progress.warn(f"{paths.spell(at)} was {_a(was)}, and is now {_a(now)}")
        replaced += [at] if old else []
    if tensors:
        call.edit.apply(literals.Fill(tuple(tensors), from_python(parsed), summary))
    if values:
        call.edit.apply(Put(tuple(values), summary, tuple(replaced)))


class Tagged(Record, kw_only=True):
    path: str
    device: str


class Devices(Edited, kw_only=True):
    tensors: list[Tagged]


@edit("device", "Edit", "device model", "device / cpu", edits_with="device")
def tag_device(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor, a directory or a pattern")] = "/",
    device: Annotated[str | None, Arg("DEVICE", "device", "such as cpu or cuda:0")] = None,
) -> Devices:
    """Show or set the device that tensors are saved with.

    It needs no GPU and allocates nothing. To put tensors on a GPU, see `load`.
    """
    found = select.select_tensors(call.root, path)
    if device is not None:
        if not _DEVICE.match(device):
            raise UsageError(f"{device!r} is not a device; try cpu, cuda or cuda:1")
        device = "cuda:0" if device == "cuda" else device
        found = [(at, t) for at, t in found if t.parts and t.traits.family != "numpy"]
    if not found:
        raise UsageError(f"there is no torch tensor at or below {path}")
    if changing := tuple(at for at, tensor in found if device not in (None, tensor.device)):
        call.edit.apply(Retag(changing, str(device)))
    tags = [
        Tagged(path=paths.spell(at), device=device or paths.printable(t.device)) for at, t in found
    ]
    return Devices(tensors=tags)
