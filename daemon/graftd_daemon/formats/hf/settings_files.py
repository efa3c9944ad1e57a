"""Write a folder's settings back: the config, and those of generation, tokenizer and adapter."""

import json
from typing import Any

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.equality import is_identical
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint, Job, PlannedFile
from graftd_daemon.formats.hf import token_files
from graftd_daemon.formats.hf.reader import candidate_in, read_json
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import settings
from graftd_protocol.errors import Error

_TEMPLATE = (settings.TOKENIZER_CONFIG, "chat_template")
_TEMPLATE_FILE = "chat_template.jinja"


def json_file(value: object) -> PlannedFile:
    # Half of a surrogate pair has no UTF-8, and its Python escape is also JSON's.
    text = (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )
    return PlannedFile(0, lambda output: output.write(text))


def stored(source: Checkpoint, entry: str) -> dict[str, Any] | None:
    """The settings as their file now has them, if it is there and can be read."""
    try:
        file = candidate_in(source, settings.FILES[entry])
        value = read_json(file.file) if file and file.is_optional_file else None
    except Error:
        return None
    return value if isinstance(value, dict) else None


def to_save(job: Job, entry: str) -> dict[str, Any] | None:
    """The settings with the session's edits, and for the config the dtype of the weights."""
    node = job.root.children.get(entry)
    if node is not None and node.slot.role == "annotation":
        try:
            value = settings.value_of(job.root, entry)
            json.dumps(value)
        except (keys.NotLiteralError, TypeError) as error:
            raise Error(f"/{entry} holds something that JSON cannot: {error}") from None
        if value is None:
            raise Error(f"/{entry} must be a dict, since {settings.FILES[entry]} is a JSON object")
    else:
        value = None if job.origin else stored(job.source, entry)
    if value and entry == CONFIG and job.dtype in ("float16", "bfloat16", "float32", "float64"):
        for section in (value, *(part for part in value.values() if isinstance(part, dict))):
            section.update(
                {name: job.dtype for name in ("dtype", "torch_dtype") if name in section}
            )
    return value


def plan(job: Job) -> dict[str, PlannedFile]:
    """The files whose settings have changed. The others stay, or are copied, byte for byte."""
    files = {}
    for entry, name in settings.FILES.items():
        if (value := to_save(job, entry)) is None:
            continue
        on_disk = None if job.origin else stored(job.source, entry)
        opened = settings.value_of(job.source.root, entry) or on_disk
        if not json.dumps(value) == json.dumps(on_disk) == json.dumps(opened):
            files[name] = json_file(value)
            if entry == settings.TOKENIZER_CONFIG and not job.origin:
                lists = token_files.updates(job.source, on_disk or {}, value)
                files |= {name: json_file(content) for name, content in lists.items()}
        elif entry in job.source.root.children and entry not in job.root.children:
            progress.warn(f"{name} is kept as it was: removing /{entry} does not delete the file")
    notice_ignored_template(job.source, job.source.root, job.root)
    return files


def notice_ignored_template(source: Checkpoint, before: Node, after: Node) -> None:
    """Warn of an edit to the tokenizer config's chat template, where a file overrides it."""
    if settings.TOKENIZER_CONFIG not in after.children:
        return
    if is_identical(tree.find(before, _TEMPLATE), tree.find(after, _TEMPLATE)):
        return
    file = candidate_in(source, _TEMPLATE_FILE)
    if file and file.is_optional_file:
        progress.warn(
            f"transformers ignores the chat_template of /{_TEMPLATE[0]} while {_TEMPLATE_FILE} is "
            f"in the folder; edit or delete {file.path}"
        )
