"""Findings in the other files of a model's folder: training state, settings and the tokenizer."""

import os
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import empty_pb2, message

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.hf import companions
from graftd_daemon.formats.hf.reader import Folder, read_json
from graftd_daemon.formats.open import read_candidate
from graftd_daemon.health import structure, training_state, values
from graftd_daemon.health.findings import Finding, Severity
from graftd_daemon.models import anatomy
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import paths, urls
from graftd_protocol.errors import CancelledError, Error, FormatError, UnreadFormatError
from graftd_protocol.units import counted, listed

_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors", ".gguf", ".npz", ".npy")
_SETTINGS = re.compile(r"(\w*config|tokenizer|vocab|\w*tokens\w*|trainer_state|modules)\.json")
_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
# DeepSpeed's state, and the further modules of a sentence-transformers model.
_PARTS = re.compile(r"global_step\d+|\d+_[A-Z]\w+")


def _names(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if _PARTS.fullmatch(name) and os.path.isdir(part := os.path.join(folder, name)):
            yield from (os.path.join(name, inner) for inner in sorted(os.listdir(part)))
        else:
            yield name


def _in_checkpoint(path: str, is_copy: bool, context: ReadContext) -> list[Finding]:
    """Of a further copy of the weights, which the loader passes over, only the headers are read."""
    checkpoint = read_candidate(Candidate(path))
    findings = list(structure.problems(checkpoint))
    if not is_copy:
        nodes = list(tree.walk(checkpoint.root, hidden=True))
        findings += values.examine(checkpoint.root, nodes, context).findings
    return [finding for finding in findings if finding.severity == "damage"]


def _parse_sentencepiece(file: SourceFile) -> None:
    content = bytes(file.extent().read())
    try:
        if content.startswith(b"\n"):  # some files of this name are lines of text
            empty_pb2.Empty.FromString(content)
    except message.DecodeError:
        raise FormatError("it is truncated or damaged") from None


def _in_file(folder: str, name: str, context: ReadContext) -> Iterator[Finding]:
    path, is_copy = os.path.join(folder, name), companions.is_weights(name)
    severity: Severity = "warning" if is_copy else "damage"
    try:
        if name.endswith(_CHECKPOINTS):
            if found := _in_checkpoint(path, is_copy, context):
                first = ": ".join(filter(None, (found[0].path, found[0].message)))
                more = f"; and {counted(len(found) - 1, 'more problem')}" if found[1:] else ""
                yield Finding(severity, found[0].kind, f"{name}: {first}{more}")
        elif _SETTINGS.fullmatch(os.path.basename(name)):
            read_json(SourceFile(path))
        elif name in _SENTENCEPIECE:
            _parse_sentencepiece(SourceFile(path))
    except CancelledError:
        raise
    except Error as error:
        reason = str(error).removeprefix(f"{path}: ")
        if isinstance(error, FormatError) and not isinstance(error, UnreadFormatError):
            yield Finding(severity, "file", reason if name in reason else f"{name}: {reason}")
        else:
            progress.notice(paths.printable(f"{name} was not checked: {reason}"))


def _table_rows(root: Node, config: dict[str, Any]) -> int | None:
    """The most tokens that any table of the model can have a row for."""
    rows = [
        t.shape[0] for at, t in tree.tensors(root) if anatomy.is_token_table(at) and t.shape[1:]
    ]
    if len(rows) > 1 or not config.get("architectures"):
        sections = [config, *(part for part in config.values() if isinstance(part, dict))]
        stated = [size for part in sections for name, size in part.items() if "vocab_size" in name]
        rows += [size for size in stated if rows and type(size) is int]
    return max(rows, default=None)


def _tokens(folder: str) -> tuple[str, dict[int, str], set[int]]:
    """The tokenizer's file, its tokens by id, and the ids of the special ones."""
    if os.path.isfile(path := os.path.join(folder, "tokenizer.json")):
        fields = read_json(SourceFile(path))
        added, vocabulary = fields.get("added_tokens", []), fields["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram has pairs of a token and its score
            vocabulary = {pair[0]: number for number, pair in enumerate(vocabulary)}
        tokens = {int(number): token for token, number in vocabulary.items()}
        tokens |= {int(token["id"]): token["content"] for token in added}
        return "tokenizer.json", tokens, {token["id"] for token in added if token.get("special")}
    if os.path.isfile(path := os.path.join(folder, "vocab.json")):
        return "vocab.json", {int(n): t for t, n in read_json(SourceFile(path)).items()}, set()
    if os.path.isfile(path := os.path.join(folder, "vocab.txt")):
        lines = bytes(SourceFile(path).extent().read()).decode().rstrip("\n").split("\n")
        return "vocab.txt", dict(enumerate(lines)), set()
    return "", {}, set()


def _tokenizer(folder: str, rows: int) -> Iterator[Finding]:
    try:
        name, tokens, special = _tokens(folder)
    except (FormatError, AttributeError, LookupError, TypeError, ValueError):
        progress.notice("the tokenizer's size was not checked, as its file has an unusual form")
        return
    if beyond := sorted(number for number in tokens if number >= rows):
        text = (
            f"{name} has ids up to {beyond[-1]:,}, and the token table has {rows:,} rows: "
            f"no row for {listed([repr(tokens[number]) for number in beyond])}"
        )
        # Healthy models have placeholders there, such as an image's, which never reach the table.
        yield Finding("warning" if special.issuperset(beyond) else "damage", "tokenizer", text)


def examine(
    root: Node, checkpoint: Checkpoint, config: dict[str, Any], context: ReadContext
) -> Iterator[Finding]:
    if not isinstance(checkpoint.details, Folder):
        return
    if urls.is_url(folder := checkpoint.details.path):
        progress.notice("the folder is remote, so its other files were not checked")
        return
    own = {source.path for source in checkpoint.sources}
    for name in _names(folder):
        path = os.path.join(folder, name)
        if path not in own and os.path.isfile(path) and not os.path.basename(name).startswith("."):
            yield from _in_file(folder, name, context)
    yield from training_state.examine(root)
    if config and (rows := _table_rows(root, config)):
        yield from _tokenizer(folder, rows)
