"""A language model has a row for each token in several tensors, which are resized together."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_TABLE = re.compile(r"emb|tok|wte|shared|vocab")
_NOT_OF_TOKENS = re.compile(r"pos|wpe|type|segment|patch|norm|(?<![a-z])ln|time")
_HEAD = re.compile(
    r"head|decoder|predictions|generator|logits|vocab|^(fc|out|output|classifier|proj)$"
)


def _looks_like_token_table(path: Path, tensor: AnyTensor) -> bool:
    name = "/".join(path[-2:]).lower()
    return len(tensor.shape) == 2 and bool(_TABLE.search(name)) and not _NOT_OF_TOKENS.search(name)


def looks_like_head(path: Path) -> bool:
    is_in_a_layer = any(name in anatomy.STACKS for name in path)
    module = "".join(path[-2:-1] or path)
    is_named = module in anatomy.HEADS or bool(_HEAD.search(module.lower()))
    return is_named and not is_in_a_layer


def table_of(root: Node, config: dict[str, Any]) -> tuple[Path, int]:
    """The model's embedding of tokens, and its number of rows, which the config must give."""
    text = section if isinstance(section := config.get("text_config"), dict) else config
    size = text.get("vocab_size", config.get("vocab_size"))
    tables = [(at, t.shape[0]) for at, t in tree.tensors(root) if _looks_like_token_table(at, t)]
    tables.sort(key=lambda table: not anatomy.is_token_table(table[0]))
    if found := next((table for table in tables if table[1] == size), None):
        return found
    if not tables:
        raise UsageError(
            "the model embeds no tokens, so graftd cannot add any; `resize` lengthens its head"
        )
    seen = listed([f"{paths.spell(at)} has {rows:,}" for at, rows in tables], 3)
    raise UsageError(f"no table of tokens has the config's vocab_size of {size!r} rows: {seen}")


def companions(root: Node, change: Resize) -> Iterator[Resize]:
    """The same resize for the bias, and for the other tensors with a row for each token."""
    [path] = change.targets
    home = anatomy.home_of(root, path)
    weights = anatomy.weights_of(home, tree.get(root, home))
    if path not in weights:
        return
    weights = {  # what lies below a tensor is its slot, which follows by itself
        at: tensor
        for at, tensor in weights.items()
        if at == path or not any(at[:depth] in weights for depth in range(len(at)))
    }
    rows = weights[path].shape[0]
    alike = {at: tensor for at, tensor in weights.items() if tensor.shape[:1] == (rows,)}
    own = [at for at, tensor in alike.items() if tensor.tie == weights[path].tie]
    tables = [at for at, tensor in alike.items() if _looks_like_token_table(at, tensor)]
    is_vocabulary = any(at in tables or (tables and looks_like_head(at)) for at in own)
    chosen = own + (
        [at for at in alike if at in tables or looks_like_head(at)] if is_vocabulary else []
    )
    chosen += [bias for at in chosen if (bias := (*at[:-1], "bias")) in alike]
    ties = {weights[at].tie for at in chosen}
    followers = [at for at in alike if at not in own and weights[at].tie in ties]
    wide = [
        at
        for at, tensor in weights.items()
        if is_vocabulary and len(tensor.shape) == 2 and tensor.shape[1] == rows != tensor.shape[0]
        if "logits" in at[-1] or (at[-1].startswith("kernel") and looks_like_head(at))
    ]
    if followers:
        yield replace(change, targets=tuple(followers))
    if wide:
        yield replace(change, targets=tuple(wide), axis=1)
    if names := list(map(paths.spell, followers + wide)):
        progress.notice(f"{listed(names)} follows: {change.rows:,} rows")
    if others := [paths.spell(at) for at in alike if weights[at].tie not in ties]:
        progress.warn(f"left with {rows:,} rows, since the names do not say more: {listed(others)}")
