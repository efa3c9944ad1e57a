"""A SavedModel's variables. Its graph and assets are carried along unchanged."""

import os

from graftd_daemon.core import progress
from graftd_daemon.core.edits import conventions
from graftd_daemon.formats import side_files
from graftd_daemon.formats.api import (
    Candidate,
    Checkpoint,
    Codec,
    FolderPlan,
    Job,
    PlannedFile,
)
from graftd_daemon.formats.tensorflow import bundle, checkpoints, variable_names
from graftd_daemon.formats.tensorflow.prefix import data_files, has_own_index
from graftd_daemon.storage import commit
from graftd_protocol.errors import FormatError, UsageError

_PREFIX = os.path.join("variables", "variables")
_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")


def read(candidate: Candidate) -> Checkpoint:
    folder = candidate.path
    prefix = os.path.join(folder, _PREFIX)
    commit.finish_interrupted(os.path.dirname(prefix))
    if not has_own_index(candidate.beside(prefix)):
        raise FormatError(
            f"{_PREFIX}.index is missing, so this SavedModel has no variables to open"
        )
    variables, files = bundle.read(candidate, prefix)
    graphs = [candidate.beside(os.path.join(folder, name)) for name in _GRAPHS]
    files += [graph.file for graph in graphs if graph.is_file]
    root = variable_names.tree_of(variables, is_saved_model=True)
    return Checkpoint(root, "saved-model", folder, tuple(files))


def _companions(job: Job) -> dict[str, PlannedFile]:
    source = job.source
    return side_files.copies(
        source.path, job.destination, source.sources, lambda name: name.startswith(_PREFIX + ".")
    )


def plan(job: Job) -> FolderPlan:
    known, folder = conventions.of(job.root), job.destination
    if (
        not isinstance(known, variable_names.TensorFlowNames)
        or not known.is_saved_model
        or job.origin
    ):
        raise UsageError(
            "only a whole SavedModel can be written as one, since it needs its graph; "
            "add --format tensorflow to write a checkpoint"
        )
    if misfit := known.misfit(job.root):
        raise UsageError(f"that would break the SavedModel: its graph {misfit}")
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file, so it cannot become a folder")
    files = {} if folder == job.source.path else _companions(job)
    files |= bundle.plan(_PREFIX, checkpoints.variables_of(job)[0])
    if os.path.exists(os.path.join(job.source.path, "fingerprint.pb")):
        progress.notice(
            "fingerprint.pb is kept, so it still identifies the model as it was exported"
        )
    former = [os.path.relpath(p, folder) for p in data_files(os.path.join(folder, _PREFIX))]
    if folder != job.source.path:
        others = (*_GRAPHS, "fingerprint.pb", "keras_metadata.pb")
        former += [name for name in others if os.path.isfile(os.path.join(folder, name))]
    return FolderPlan(
        folder, files, [name for name in former if name not in files], like=job.source.path
    )


CODEC = Codec(read, plan, variable_names.convert)
