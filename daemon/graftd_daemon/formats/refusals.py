"""The reasons for which a save or an export is refused before it replaces anything."""

import dataclasses
import os
import re

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Checkpoint, Format, Harm, Job
from graftd_daemon.formats.open import whole_of
from graftd_daemon.storage import places
from graftd_daemon.storage.sources import stamp_at
from graftd_protocol import urls
from graftd_protocol.errors import ExistsError, SourceChangedError, UsageError
from graftd_protocol.units import listed

HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")


def _shapes(job: Job) -> dict[str, Shape]:
    with progress.Task().running():  # the save's own plan gives the notices
        table = flat_table.flatten(dataclasses.replace(job, lost=[]), lambda _: True)
    return {entry.key: entry.tensor.shape for entry in table}


def _split_gguf_breakage(job: Job) -> Harm | None:
    from graftd_daemon.formats.gguf import metadata

    table = job.source.root.children[metadata.NAME]
    if (metadata.integer(dict(table.children), "split.count") or 1) == 1:
        return None
    old, new = (len(list(tree.tensors(root))) for root in (job.source.root, job.root))
    if old == new:
        return None
    return Harm(
        f"{os.path.basename(job.destination)} is one file of a split model, whose count of tensors "
        f"expects {old:,} here and would find {new:,}",
        "Open them all with `graftd --whole FILE` and make the edit there",
    )


def _breakage(job: Job, format: str) -> Harm | None:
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
    return Harm(
        f"{os.path.basename(job.destination)} is part of the model {whole.path}, and {harm}",
        f"Open {whole.path} and make the edit there",
    )


def _rank_harms(job: Job) -> list[Harm]:
    """Refuse to pass one rank's placeholders off as weights, and warn of its slices."""
    part = job.source.rank_part()
    if part is None:
        return []
    if job.origin and any(t.identity in part.placeholders for _, t in tree.tensors(job.root)):
        text = "this would write one rank's empty placeholders in the place of the weights"
        return [Harm(text, "Open the file with --whole, and export /model", UsageError)]
    if job.is_in_place:
        progress.warn("the other ranks' files stay as they are, and a resume also reads those")
    elif part.is_partial:
        progress.warn("this writes only what one rank holds; --whole opens all the ranks")
    return []


def harms_of(job: Job, target: Format) -> list[Harm]:
    harms = _rank_harms(job)
    if HUB_CACHE.search(job.destination):
        text = (
            f"{job.destination} is in the Hugging Face cache, so writing there changes what "
            "every program loads for that revision"
        )
        harms.append(Harm(text, "Give a DEST outside the cache, such as ~/my-model/"))
    if job.is_in_place and not job.exporting and (broken := _breakage(job, target.name)):
        harms.append(broken)
    return harms


def _check_own_files(checkpoint: Checkpoint, replaced: list[str], force: bool) -> None:
    own = [source.path for source in checkpoint.sources]
    if urls.is_bucket(checkpoint.path):
        # A bucket keeps no replaced version to read from, so -f does not help.
        from graftd_daemon.storage.remote import files

        files.ask_versions(checkpoint.sources)
        for source in checkpoint.sources:
            source.check()
        return
    strangers = [os.path.basename(path) for path in replaced if path not in own]
    if strangers and not force and not all(map(os.path.exists, own)):
        raise SourceChangedError(
            f"{checkpoint.path} changed on disk after it was opened, and now has "
            f"{listed(strangers)}; `reload` replays your edits on it, `save DEST` keeps both, "
            "and `save -f` replaces it"
        )
    for source in checkpoint.sources:
        source.check()
        if not force and stamp_at(source.path) not in (None, source.stamp):
            raise SourceChangedError(
                f"{source.path} changed on disk after it was opened; `reload` replays your edits "
                "on the new file, `save DEST` keeps both, and `save -f` replaces it"
            )


def _check_replacing(job: Job, replaced: list[str]) -> None:
    """Refuse to replace files that hold somebody's work."""
    destination, is_own, force = job.destination, job.is_in_place, job.force
    own_files = {source.path for source in job.source.sources}
    if is_own and not job.exporting:
        _check_own_files(job.source, replaced, force)
    elif is_own or not own_files.isdisjoint(replaced):
        raise UsageError(f"{destination} is this session's own file; `save` writes that")
    elif replaced and not force:
        names = listed([os.path.basename(path) for path in replaced])
        what = (
            f"{destination} already holds {names}"
            if places.is_folder(destination)
            else f"{destination} already exists"
        )
        raise ExistsError.for_file(what)
    for path in () if force else replaced:
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise ExistsError.for_file(f"{path} is read-only")


def check(job: Job, replaced: list[str], harms: list[Harm]) -> None:
    """Raise if the write may not go ahead. One `-f` overrides every reason, so all are given."""
    reasons = [] if job.force else [f"{harm.text}. {harm.way_out}" for harm in harms]
    try:
        _check_replacing(job, replaced)
    except (ExistsError, SourceChangedError) as error:
        if not reasons:
            raise
        obstacle = error.obstacle if isinstance(error, ExistsError) else None
        reasons.append(obstacle or str(error))
    if reasons:
        raise harms[0].error(". Also, ".join(reasons) + ". Add -f to write anyway")
