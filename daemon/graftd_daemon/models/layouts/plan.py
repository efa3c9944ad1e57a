"""What each tensor of a checkpoint becomes in a reference model: its name and its layout."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.stored_names import stored_names
from graftd_daemon.models.key_match import Pairing, Shapes, pair_up
from graftd_daemon.models.layouts import experts, kernels, megatron, meta, name_pairs
from graftd_daemon.models.layouts.table import Table, key_of, spell
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class Request(NamedTuple):
    settings: Callable[[], dict[str, Any]]  # gives those that the checkpoint was trained with
    top: Path  # where its model is
    wanted: Shapes
    config: dict[str, Any]  # the reference's, if it has one
    pairs: list[name_pairs.Line] | None = None


def arguments(roots: list[Node]) -> dict[str, Any]:
    """The plain settings of a Megatron run, which it saves as `args`."""
    found = {}
    for _, part in (part for root in roots for part in anatomy.parts_of(root)):
        for name, child in (
            part.children["args"].children.items() if "args" in part.children else ()
        ):
            with suppress(keys.NotLiteralError):
                found[name] = keys.to_python(child)
    return found


def converted(table: Table, request: Request) -> Table:
    """Apply the known layouts and the user's pairs. A key that none of them reaches stays."""
    wanted = request.wanted
    if megatron.prefixes(table):
        table = megatron.convert(table, wanted, request.config, request.settings())
    elif meta.prefixes(table):
        table = meta.convert(table, wanted, request.config, request.settings())
    table = kernels.convert(table, wanted)
    if request.pairs is not None:
        table = name_pairs.apply(table, request.pairs, wanted, request.top)
    return experts.convert(table, wanted)


def _respellings(unexpected: Shapes, missing: Shapes, config: dict[str, Any]) -> list[Pairing]:
    """Pair the names of a loaded model, under any prefix, with its stored ones, or the reverse."""
    try:
        names = {key_of(loaded): key_of(stored) for loaded, stored in stored_names(config).items()}
    except UnknownArchitectureError:
        return []  # the usual matching must do
    names |= {stored: loaded for loaded, stored in names.items() if loaded in missing}
    found = {}
    for key in unexpected:
        ends = (names.get(key[n:], key[n:]) for n in range(len(key)))
        if (new := next((end for end in ends if end in missing), None)) and new != key[-len(new) :]:
            found[key] = new
    rivals, reason = Counter(found.values()), "as transformers renames it"
    return [Pairing(old, new, True, reason) for old, new in found.items() if rivals[new] == 1]


def pairings(table: Table, request: Request) -> list[Pairing]:
    """Propose a name for each key that the reference does not have."""
    unexpected = {key: weight.shape for key, weight in table.items() if key not in request.wanted}
    missing = {key: shape for key, shape in request.wanted.items() if key not in table}
    found = pair_up(unexpected, missing)
    is_plain = all(pairing.new == pairing.old[-len(pairing.new) :] for pairing in found)
    is_settled = is_plain and len(found) in (len(unexpected), len(missing))
    if is_settled or "model_type" not in request.config:
        return found  # without starting transformers
    known = _respellings(unexpected, missing, request.config)
    for pairing in known:
        del unexpected[pairing.old], missing[pairing.new]
    return known + pair_up(unexpected, missing) if known else found


def matched(table: Table, request: Request) -> Table:
    """The converted table under the proposed names. A weak proposal is not `sure`."""
    proposed = {pairing.old: pairing for pairing in pairings(table, request)}
    result: Table = {}
    for key, weight in table.items():
        if pairing := proposed.get(key):
            key, weight = pairing.new, weight.because(pairing.reason, pairing.sure)
        result[key] = weight
    return kernels.reviewed(result, request.wanted)


def warn_of_guesses(table: Table, request: Request) -> None:
    meta.warn_of_rotary_order(table, request.config)
    if weak := [spell(key) for key, weight in table.items() if not weight.sure]:
        progress.warn(f"accepted on shape and order alone, so check the model: {listed(weak, 3)}")
