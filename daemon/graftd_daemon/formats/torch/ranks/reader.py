"""Open a set of ranks' files, by the reader of its kind."""

from graftd_daemon.core import progress
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec
from graftd_daemon.formats.torch.ranks import dtensor, names, shard_files, tensor_parallel, writer
from graftd_daemon.formats.torch.ranks.layout import copies
from graftd_protocol.errors import UnreadFormatError
from graftd_protocol.units import listed

_READERS = {
    "dtensor": dtensor.read,
    "safetensors": shard_files.read,
    "tensor-parallel": tensor_parallel.read,
}


def read(candidate: Candidate) -> Checkpoint:
    sets = names.sets_at(candidate)
    is_staged = all(files.pattern.startswith("mp_rank_*_0") for files in sets)
    chosen = sets[0] if is_staged else names.main_set(sets)
    others = listed([files.pattern for files in sets if files is not chosen])
    if chosen is None:
        raise UnreadFormatError(
            f"the folder holds several sets of ranks, {others}; open a file of one with --whole"
        )
    folder = names.folder_of(candidate)
    is_placed = chosen.kind == "tensor-parallel" and names.holds(folder, chosen, b"DTensor")
    layout, root = _READERS["dtensor" if is_placed else chosen.kind](folder, chosen)
    if others:
        progress.notice(f"this is {chosen.pattern}; for {others}, open one of them with --whole")
    return layout.checkpoint(root, "ranks", candidate.path)


CODEC = Codec(read, writer.plan, writer.convert, copies=copies)
