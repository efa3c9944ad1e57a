"""`tie` and `untie`: several names for one tensor."""

from collections import Counter
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, edit
from graftd_daemon.commands.tensors.targets import tensors_named
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Copy, tensor_at
from graftd_daemon.core.edits.tie import Tie, Untie
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf import tied_heads, vocabulary
from graftd_daemon.models.hf.config import config_in
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


@edit("tie", "Tensors", "tie embed/weight head/weight", follows=True)
def tie(
    call: Call,
    source: Annotated[str, Arg("SRC", "path", "the tensor whose values are kept")],
    destinations: Annotated[list[str], Arg("DEST", "path", "names to share it; made if missing")],
) -> None:
    """Make several names one tensor, stored once and edited together."""
    at, _ = select.select_one(call.root, source)
    tensor, targets = tensor_at(call.root, at), dict[Path, None]()
    for text in destinations:
        if select.has_wildcard(text):
            targets |= {path: None for path, _ in tensors_named(call.root, text)}
        else:
            names = select.expand_braces(text)
            targets |= {select.destination(call.root, name): None for name in names}
    existing = [path for path in targets if tree.find(call.root, path)]
    replaced = [path for path in existing if tensor_at(call.root, path).tie != tensor.tie]
    if changing := tuple(path for path in targets if path in replaced or path not in existing):
        call.edit.apply(Tie(at, changing))
    if replaced:
        names_replaced = listed(list(map(paths.spell, replaced)))
        progress.notice(f"{names_replaced} now has the values of {paths.spell(at)}")


def _omitted_head(root: Node, text: str) -> Copy | None:
    """The file of a tied Hugging Face model stores its token table, and no head."""
    target = select.destination(root, text)
    if target[-1:] != ("weight",):
        target += ("weight",)
    tables = [path for path, _ in tree.tensors(root) if anatomy.is_token_table(path)]
    config = config_in(root)
    if config is None or not tables or not vocabulary.looks_like_head(target):
        return None
    if not tied_heads.ties_only_the_head(config, root):
        raise UsageError(
            "in this model the config may tie more than the head, and only its code says what; "
            "untie it in transformers"
        )
    if target[-2:-1] != (name := tied_heads.head_name(config),):
        raise UsageError(f"in this kind of model the head is called {name}, so `untie` that")
    return Copy(((tables[0], target),))


@edit("untie", "Tensors", "untie lm_head/weight", follows=True)
def untie(
    call: Call, path: Annotated[str, Arg("PATH", "path", "a tensor, a directory or a pattern")]
) -> None:
    """Give tied tensors values of their own.

    In a Hugging Face folder it also takes the name of a tied head that the file leaves out.
    """
    try:
        found = select.select_tensors(call.root, path)
    except NotFoundError:
        if select.is_pattern(path) or (head := _omitted_head(call.root, path)) is None:
            raise
        call.edit.apply(head)
        return
    names = Counter(tensor.tie for _, tensor in tree.tensors(call.root, hidden=True))
    targets = []
    for at, tensor in reversed(found):  # the first name of each keeps the original
        if names[tensor.tie] > 1:
            names[tensor.tie] -= 1
            targets.append(at)
    if not targets:
        hint = ""
        if anatomy.CONFIG in call.root.children and not any(anatomy.is_head(at) for at, _ in found):
            hint = "; name the head, as in `untie lm_head/weight`"
        raise UsageError(f"nothing at or below {path} is tied{hint}")
    call.edit.apply(Untie(tuple(reversed(targets))))
