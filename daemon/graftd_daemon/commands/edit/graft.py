"""Make nodes of another checkpoint, of any format, fit for a place in this one."""

from collections.abc import Iterator

from msgspec.structs import replace

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.tensors.settings_match import compare_settings
from graftd_daemon.commands.tensors.tokenizer_match import has_token_rows, warn_of_tokens
from graftd_daemon.core import tree
from graftd_daemon.core.construction import Construction
from graftd_daemon.core.edits.change import Pairs
from graftd_daemon.core.edits.convert import for_torch
from graftd_daemon.core.edits.graft import Graft
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.tree.node import ITEM, Node
from graftd_daemon.core.tree.rewrite import Renewer, map_tensors
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf import config
from graftd_daemon.models.torch import module_metadata
from graftd_daemon.sessions.journal.loans import Borrowing, Loan
from graftd_protocol import paths
from graftd_protocol.errors import ExistsError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

# Settings that follow a graft, or that it leaves true.
_FOLLOWING = (
    *anatomy.LAYER_COUNTS,
    "_layers",
    "layer_types",
    "id2label",
    "num_labels",
    "vocab_size",
    "block_count",
)


def _is_flat(holder: Node) -> bool:
    """Whether it is a state dict, or any other table of tensors under joined keys."""
    if not isinstance(holder.value, Container) or holder.value.separator is None:
        return False
    values = [node.value for _, node in tree.entries(holder) if not node.slot.hidden]
    has_tensors = any(isinstance(value, Tensor | Encoded) for value in values)
    return has_tensors and not any(isinstance(v, Container) and v.kind == "dict" for v in values)


def _leaves(node: Node, prefix: Path) -> Iterator[tuple[Path, Node]]:
    transient = keys.transient_buffers(node)
    for relative, child in tree.entries(node):
        if not child.slot.hidden and relative[0] not in transient:
            path = (*prefix, *relative[:-1], keys.key_text(relative[-1:], child))
            if isinstance(child.value, Container) and child.is_directory:
                yield from _leaves(child, path)
            else:
                yield path, child


def _dissolved(node: Node, separator: str) -> Node:
    """Turn containers that hold only tensors into a virtual directory of joined keys."""
    leaves = [] if node.is_leaf else list(_leaves(node, ()))
    tensors = [(at, n.value) for at, n in leaves if isinstance(n.value, Tensor | Encoded)]
    if not leaves or len(tensors) < len(leaves):
        return node
    table = {separator.join(path): tensor for path, tensor in tensors}
    if len(table) < len(tensors):
        lost = [paths.spell(at) for at, t in tensors if table[separator.join(at)] is not t]
        raise ExistsError(
            f"{listed(lost) or 'two tensors'} would share a key; copy them one by one"
        )
    return Node(None, build(new_dict(separator), (leaf(*item) for item in table.items())).children)


def _naturalised(node: Node, separator: str, is_foreign: bool) -> Node:
    """Drop what has meaning only in a node's own file: annotations, and its format's recipes."""
    value = node.value
    if isinstance(value, Container) and not isinstance(value.recipe, Construction):
        joiner = value.separator and separator
        irregular = value.irregular or joiner != value.separator
        value = replace(value, separator=joiner, irregular=irregular, recipe=None, type_name="")
    children = {
        name: _naturalised(child, separator, True) if is_foreign else child
        for name, child in node.children.items()
        if child.slot.role != "annotation"
    }
    children = {name: c for name, c in children.items() if c.value is not None or c.children}
    return replace(node, value=value, children=children or tree.NO_CHILDREN)


def _holds_torch(holder: Node) -> bool:
    families = (tensor.traits.family for _, tensor in tree.tensors(holder))
    return next(families, "") == "torch"


def _warn_of_meaning(call: Call, other: Checkpoint, values: list[tuple[Path, Node]]) -> None:
    """Warn if the copied weights had other settings or tokens than they will have here."""
    places = [at for target, node in values for at, _ in tree.tensors(node, target)]
    if places:
        outcome = "this one's is kept, so the copies may compute something else"
        compare_settings(call, {}, [other], outcome, ignored=_FOLLOWING)
    if any(map(has_token_rows, places)):
        warn_of_tokens(call.session.checkpoint, call.root, [other])


def graft(
    call: Call, other: Checkpoint, nodes: dict[Path, Node], pairs: Pairs, overwrite: bool
) -> None:
    """Copy `nodes` of another checkpoint, each from its path there to its path here."""
    loan, renewer = Loan.of(other), Renewer()
    is_foreign = other.format != call.session.checkpoint.format
    tables: dict[Path, tuple[bool, bool]] = {}
    values = []
    for source, target in pairs:
        home, holder = tree.owner(call.edit.root, target)
        if home not in tables:
            tables[home] = _is_flat(holder), _holds_torch(holder)
        (is_flat, is_torch), separator = tables[home], keys.separator_of(holder)
        node = nodes[source]
        if is_foreign or not source:
            node = _naturalised(node, separator, is_foreign)
        node = map_tensors(node, lambda t, at: t if at is None else loan.borrow(t, at), source)
        if is_flat:
            keeps_annotations = not is_foreign and not isinstance(node.value, Container)
            node = node if keeps_annotations and separator == "/" else _dissolved(node, separator)
            # `load_state_dict` takes no NumPy array.
            node = map_tensors(node, lambda tensor, _: for_torch(tensor)) if is_torch else node
        slot = ITEM if node.slot.hidden else node.slot
        values.append((target, replace(renewer.copy(node), slot=slot)))
    virtual = {target for target, node in values if node.value is None}
    versions = module_metadata.carried(other.root, [pair for pair in pairs if pair[1] in virtual])
    origin = paths.printable(other.path)
    if call.follows:
        _warn_of_meaning(call, other, values)
    labels = config.labels_in(config.config_in(other.root) or other.stored_config() or {})
    call.edit.apply(Graft(tuple(values), origin, (), overwrite, versions, labels))
    if loan.places:
        call.edit.remark(Borrowing(loan))
