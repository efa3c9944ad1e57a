"""`add-tokens`: new tokens in the tokenizer, with their rows in the model."""

import json
from typing import Annotated, Any, Literal

from graftd_daemon.commands.framework import model_run
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Record, edit
from graftd_daemon.compute.runners.models.new_tokens import AddTokens, NewToken
from graftd_daemon.core import progress
from graftd_daemon.core.edits.change import Put
from graftd_daemon.core.edits.mean_rows import SetMeanRows
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.display import brief
from graftd_daemon.models import quantized
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import architecture, settings, vocabulary
from graftd_daemon.models.hf import tokens as token_lists
from graftd_daemon.models.hf.layer_settings import leaves
from graftd_daemon.models.hf.settings import TOKENIZER_CONFIG
from graftd_daemon.models.quantized import guard
from graftd_protocol import urls
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_MOST_TOKENS = 100_000
_LONGEST_TOKEN = 1000


class AddedToken(Record):
    """`pieces` are the ids that the tokenizer made of it before."""

    content: str
    id: int
    pieces: list[int]


class AddedTokens(Edited, kw_only=True):
    """`rows` is the token table's size now. `known` has the ids of tokens that were not new."""

    added: list[AddedToken]
    known: dict[str, int]
    rows: int


def _check(tokens: list[str]) -> None:
    if not 0 < len(tokens) <= _MOST_TOKENS:
        raise UsageError(f"add-tokens takes from 1 to {_MOST_TOKENS:,} tokens")
    for token in tokens:
        if not 0 < len(token) <= _LONGEST_TOKEN:
            raise UsageError(f"a token has from 1 to {_LONGEST_TOKEN:,} characters")
        try:
            token.encode()
        except UnicodeError:
            raise UsageError(f"the token {token!a} is not valid Unicode") from None


def _settings(call: Call) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The model's folder, its config and its tokenizer's config."""
    source = call.session.checkpoint
    folder = source.model_folder()
    if not folder or CONFIG not in call.root.children:
        raise UsageError("add-tokens needs a model folder, with its config.json and tokenizer")
    if urls.is_url(folder):
        raise UsageError(f"{source.path} is on a server; `save` it to this machine to add tokens")
    if TOKENIZER_CONFIG not in call.root.children:
        raise UsageError(
            f"{folder} has no usable {settings.FILES[TOKENIZER_CONFIG]}; "
            "the tokenizer's `save_pretrained` writes one"
        )
    config, own = (
        model_run.settings_of(source, call.root, entry) or {}
        for entry in (CONFIG, TOKENIZER_CONFIG)
    )
    saved = token_lists.ours(source.stored_settings(TOKENIZER_CONFIG) or {})
    if not saved.items() <= token_lists.ours(own).items():
        raise UsageError("the tokenizer's files still have tokens that were undone; `save` first")
    return folder, config, own


def _refuse_reserved(config: dict[str, Any], added: list[NewToken]) -> None:
    """A row beyond the tokenizer is usually padding, but the model may have a use for it."""
    ids = {token.id for token in added}
    for path, value in leaves(config):
        if path[-1].endswith(("_token_id", "_token_index")) and type(value) is int and value in ids:
            raise UsageError(f"a new token would get id {value}, which is the config's {path[-1]}")


def _grow(call: Call, table: Path, rows: int, needed: int) -> list[Path]:
    """Make room for the tokens, and return all the tensors with a row for each."""
    change = Resize((table,), max(rows, needed), "mean")
    if needed > rows:
        changes = [change, *vocabulary.companions(call.root, change)]
        for each in changes:
            call.edit.apply(each)
    else:
        with progress.Task().running():  # its notices would tell of a resize
            changes = [change, *vocabulary.companions(call.root, change)]
        progress.notice(f"the table has {rows:,} rows already, so the new tokens take spare ones")
    return [path for each in changes if not each.axis for path in each.targets]


@edit(
    "add-tokens",
    "Tensors",
    "add-tokens '<tool>' '</tool>' --special",
    "add-tokens graftd safetensors --init pieces",
    since="0.2.0",
    follows=True,
)
def add_tokens(
    call: Call,
    tokens: Annotated[list[str], Arg("TOKEN", "text", "the text of each new token")],
    special: Annotated[
        bool, Flag("--special", "as control tokens, which decoding can skip")
    ] = False,
    init: Annotated[
        Literal["mean", "pieces"],
        Flag("--init", "a new row is the mean of all tokens (the default) or of its pieces", "HOW"),
    ] = "mean",
) -> AddedTokens:
    """Add tokens to the tokenizer, the embedding, the head and the config, as one edit.

    Old tokens keep their ids and their rows. A table that is padded grows only when it is full.
    """
    _check(tokens)
    folder, config, own = _settings(call)
    table, rows = vocabulary.table_of(quantized.logical(call.root), config)
    guard.require_plain(call.root, [table])
    request = AddTokens(folder, json.dumps(config), json.dumps(own), tokens, special)
    addition = architecture.ask(request)
    if addition.known:
        names = [f"{token!r} (id {number})" for token, number in addition.known.items()]
        progress.warn(f"the tokenizer has {listed(names)} already, which is left as it is")
    if added := addition.added:
        _refuse_reserved(config, added)
        text = config.get("text_config") or config
        if str(config.get("model_type")).startswith("clip") and text.get("eos_token_id") == 2:
            progress.warn(
                "with eos_token_id = 2, CLIP pools a text at its highest id, which will be a new "
                "token's; `set` it to the tokenizer's own"
            )
        for warning in addition.warnings:
            progress.warn(warning)
        first, needed = added[0].id, added[-1].id + 1
        known, targets = min(first, rows), _grow(call, table, rows, needed)
        pieces = [tuple(n for n in token.pieces if n < known) for token in added]
        if init == "pieces" and (
            bare := [repr(token.content) for token, p in zip(added, pieces, strict=True) if not p]
        ):
            progress.notice(f"the tokenizer has no pieces for {listed(bare)}, so it gets the mean")
        sources = tuple(pieces) if init == "pieces" else ((),) * len(added)
        call.edit.apply(SetMeanRows(tuple(targets), first, sources, known))
        for name, value in json.loads(addition.settings).items():
            node = from_python(value, separator=None)
            call.edit.apply(Put((((TOKENIZER_CONFIG, name), node),), brief(node, 60)))
        rows = max(rows, needed)
    found = [AddedToken(content=each.content, id=each.id, pieces=each.pieces) for each in added]
    return AddedTokens(added=found, known=addition.known, rows=rows)
