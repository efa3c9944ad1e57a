"""A save without collectives, in which each rank wrote an index of its own chunks."""

import os
from math import prod

from graftd_daemon.formats import signatures
from graftd_daemon.formats.api import Candidate
from graftd_daemon.formats.torch.dcp import index
from graftd_daemon.formats.torch.dcp.index import Item, Piece
from graftd_daemon.formats.torch.ranks import files
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import FormatError

Spares = dict[str, list[Piece]]  # by item: further ranks' copies of pieces that it has already


def _ranks(folder: Candidate) -> tuple[set[int], set[int]]:
    """The ranks that have an index, and those that have chunks."""
    indexed = (signatures.DCP_RANK_INDEX.fullmatch(name) for name in folder.names)
    written = (name[2:].partition("_")[0] for name in folder.names if name.endswith(".distcp"))
    chunked = {int(rank) for rank in written if rank.isdecimal()}
    return {int(found[1]) for found in indexed if found}, chunked


def read(folder: Candidate) -> tuple[list[Item], Spares, list[SourceFile]]:
    """Merge the ranks' indexes. Of pieces that several ranks wrote, the lowest rank's counts."""
    indexed, chunked = _ranks(folder)
    last = min(max(indexed | chunked), files.MOST_RANKS)
    items: dict[str, Item] = {}
    boxes: dict[str, set[object]] = {}
    spares, faults, sources = Spares(), files.Faults(), []
    for rank in range(last + 1):
        name = f"__{rank}{index.NAME}"
        if rank not in indexed:
            faults[name] = files.MISSING
            continue
        sources.append(folder.beside(os.path.join(folder.path, name)).file)
        try:
            own = index.read(sources[-1].extent())[0]
        except FormatError as error:
            faults[name] = f"is damaged ({error})"
            continue
        for item in own:
            known = items.setdefault(item.name, item._replace(pieces=[]))
            if (known.dtype, known.shape) != (item.dtype, item.shape):
                faults[name] = f"gives {item.name} another dtype or shape than the ranks before it"
                continue
            held = boxes.setdefault(item.name, set())
            for piece in item.pieces:
                is_spare = piece[:2] in held
                (spares.setdefault(item.name, []) if is_spare else known.pieces).append(piece)
                held.add(piece[:2])
    short = [
        item.name
        for item in items.values()
        if sum(prod(piece.sizes) for piece in item.pieces) < prod(item.shape)
    ]
    if faults or short:
        raise files.refusal(faults or {f"__{last + 1}{index.NAME}": files.MISSING}, short)
    return list(items.values()), spares, sources
