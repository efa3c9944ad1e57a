"""How saving one file of a larger model, opened by itself, would break that model."""

import dataclasses
import os

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Job
from graftd_daemon.formats.open import whole_of
from graftd_protocol.units import listed


def _shapes(job: Job) -> dict[str, Shape]:
    with progress.Task().running():  # the save's own plan gives the notices
        table = flat_table.flatten(dataclasses.replace(job, lost=[]), lambda _: True)
    return {entry.key: entry.tensor.shape for entry in table}


def _split_gguf_breakage(job: Job) -> tuple[str, str] | None:
    from graftd_daemon.formats.gguf import metadata

    table = job.source.root.children[metadata.NAME]
    if (metadata.integer(dict(table.children), "split.count") or 1) == 1:
        return None
    old, new = (len(list(tree.tensors(root))) for root in (job.source.root, job.root))
    if old == new:
        return None
    return (
        f"{os.path.basename(job.destination)} is one file of a split model, whose count of tensors "
        f"expects {old:,} here and would find {new:,}",
        "Join the files with `llama-gguf-split --merge` and edit the result",
    )


def breakage(job: Job, format: str) -> tuple[str, str] | None:
    """Say how a save in place would break the model that the file is a part of, and what to do."""
    if job.source.format == "gguf":
        return _split_gguf_breakage(job)
    whole = whole_of(job.source)
    if whole is None:
        return None
    old, new = _shapes(dataclasses.replace(job, root=job.source.root)), _shapes(job)
    if (format == "safetensors") != (job.source.format == "safetensors"):
        harm = f"loaders would not expect it to be {format}"
    elif gone := [key for key in whole.keys if key in old and key not in new]:
        harm = f"its index would still list {listed(gone, 3)}"
    elif added := sorted(new.keys() - old.keys() - set(whole.keys)):
        harm = f"its index would not list {listed(added, 3)}"
    elif reshaped := [key for key in old if new.get(key, old[key]) != old[key]]:
        harm = f"its index and config would not follow the new shape of {listed(reshaped, 3)}"
    else:
        return None
    return (
        f"{os.path.basename(job.destination)} is part of the model {whole.path}, and {harm}",
        f"Open {whole.path} and make the edit there",
    )
