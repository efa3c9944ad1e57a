"""A TensorFlow checkpoint: the files that share a prefix. V1 and V2 are read, and V2 is written."""

import os

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, inline, verify
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import (
    Candidate,
    Checkpoint,
    Codec,
    FolderPlan,
    Job,
    PlannedFile,
)
from graftd_daemon.formats.tensorflow import bundle, state, types, variable_names
from graftd_daemon.formats.tensorflow.bundle import Variables
from graftd_daemon.formats.tensorflow.prefix import (
    data_files,
    has_own_index,
    is_remote_index,
    prefixes_in,
    v1_files,
)
from graftd_daemon.formats.tensorflow.variable_names import OBJECT_GRAPH, TensorFlowNames
from graftd_protocol.errors import Error, FormatError, UsageError
from graftd_protocol.units import listed


def read(candidate: Candidate) -> Checkpoint:
    prefix = candidate.path
    if candidate.is_folder:
        names = listed([os.path.basename(path) for path in prefixes_in(prefix)])
        raise FormatError(f"no `checkpoint` file says which of {names} to open; name one of them")
    is_remote = is_remote_index(prefix)
    prefix = prefix.removesuffix(".index") if is_remote else prefix
    is_v1 = not is_remote and not has_own_index(candidate)
    if not is_v1:
        variables, files = bundle.read(candidate, prefix)
    elif paths := v1_files(prefix):
        from graftd_daemon.formats.tensorflow import v1

        variables, files = v1.read(paths)
    else:
        name = os.path.basename(prefix)
        raise FormatError(f"{name}.index is missing, and only it says what the data files hold")
    graph = candidate.beside(prefix + ".meta")
    meta = graph.file if graph.is_optional_file else None
    root = variable_names.tree_of(variables, meta.extent() if meta else None, is_v1)
    return Checkpoint(root, "tensorflow", candidate.path, (*files, meta) if meta else tuple(files))


def copied(data: Data, name: str) -> PlannedFile:
    return PlannedFile(data.nbytes, lambda output: output.copy(data, name))


def variables_of(job: Job) -> tuple[Variables, dict[str, str | None]]:
    """The tensors by the keys to store, and for each key the name that it had when opened."""
    known = conventions.of(job.root)
    table = flat_table.flatten(job, types.holds)
    flat_table.notice_copied_ties(table)
    flat_table.notice_dropped_annotations(job.root)
    variables, origins = Variables(), dict[str, str | None]()
    for entry in table:
        name = (
            variable_names.name_at(entry.path, tree.get(job.root, entry.path))
            if entry.path
            else entry.key
        )
        former = None
        if isinstance(known, TensorFlowNames):
            former = known.origin("/".join((*job.origin, name)))
            name = known.key(name)
        if not name or name.startswith("\0") or name in variables:
            raise Error(f"{job.spell(entry.path)} cannot be stored as {name!r}; rename it")
        variables[name], origins[name] = entry.tensor, former
    if isinstance(known, TensorFlowNames) and (graph := known.object_graph):
        keys = {key: former and known.stored[former][0] for key, former in origins.items()}
        if len(keys) != len(known.stored) or any(new != old for new, old in keys.items()):
            from graftd_daemon.formats.tensorflow import object_graph

            verify(graph.parts[0].storage.data, OBJECT_GRAPH, ReadContext())
            graph = strings.pack([object_graph.rewritten(next(strings.unpack(graph)), keys)], ())
        variables[OBJECT_GRAPH] = graph
    return variables, origins


def _meta_graph(
    job: Job, file: str, variables: Variables, origins: dict[str, str | None]
) -> Data | None:
    known = conventions.of(job.root)
    if not isinstance(known, TensorFlowNames) or known.meta_graph is None or job.origin:
        return None
    now = {old: key for key, old in origins.items() if old is not None}
    renames, changed = {}, []
    for name, (old_key, dtype, shape) in known.stored.items():
        key = now.get(name)
        if key is None or (variables[key].dtype, variables[key].shape) != (dtype, shape):
            changed.append(old_key)
        if key is not None and key != old_key:
            renames[old_key] = key
    if not (renames or changed or known.is_v1):
        return known.meta_graph
    from graftd_daemon.formats.tensorflow import meta_graph

    return meta_graph.updated(known.meta_graph, file, renames, changed, known.is_v1)


def _state(job: Job, folder: str, stem: str) -> Data | None:
    """The new state file, if it changes. A save under a new name becomes the folder's latest."""
    old, latest = state.read(folder), state.latest(folder)
    if stem == state.NAME or (latest is None and os.path.lexists(os.path.join(folder, state.NAME))):
        progress.warn(f"no state file is written, since the name `{state.NAME}` is taken there")
        return None
    as_latest = latest is None or not (job.exporting or job.destination == job.source.path)
    if as_latest and latest is not None and os.path.basename(latest) != stem:
        progress.notice(f"{stem} is now the latest checkpoint of its folder, in place of {latest}")
    new = state.naming(old, stem, as_latest)
    return None if new == old else inline(new)


def _notice_gaps(variables: Variables) -> None:
    """Warn of gaps in layer numbers, which make Keras load the wrong weights silently."""
    for parent, numbers in variable_names.keras_layers(variables).items():
        for number in sorted(n for n in numbers if n and n - 1 not in numbers):
            progress.warn(
                f"nothing comes before {parent}{number}, so Keras will give weights to the wrong "
                "layers; remove layers with `rm --renumber`"
            )


def plan(job: Job) -> FolderPlan:
    prefix = job.destination.removesuffix(".index")
    if os.path.isdir(prefix):
        raise UsageError(f"{prefix} is a folder; give a prefix, such as {prefix}/model.ckpt")
    folder, stem = os.path.split(prefix)
    variables, origins = variables_of(job)
    _notice_gaps(variables)
    files: dict[str, PlannedFile] = {}
    if meta := _meta_graph(job, f"{stem}.meta", variables, origins):
        files[f"{stem}.meta"] = copied(meta, f"{stem}.meta")
    if listing := _state(job, folder, stem):
        files[state.NAME] = copied(listing, state.NAME)
    files |= bundle.plan(stem, variables)
    former = (*data_files(prefix), *v1_files(prefix), prefix, prefix + ".meta")
    names = dict.fromkeys(os.path.basename(path) for path in former if os.path.isfile(path))
    superseded = [name for name in names if name not in files and name != state.NAME]
    if stem in superseded and job.destination == job.source.path:
        progress.notice(f"{stem} is now in the V2 format: an index and a data file")
    return FolderPlan(folder, files, superseded, whole_folder=False, amended=(state.NAME,))


CODEC = Codec(read, plan, variable_names.convert)
