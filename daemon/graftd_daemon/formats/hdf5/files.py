"""An HDF5 file, which may hold a Keras 2 model or the weights of any Keras model."""

from graftd_daemon.core import progress
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.hdf5 import outline, reader, rules, writer
from graftd_daemon.formats.keras import keras2, keras3
from graftd_daemon.storage.output import Output


def read(candidate: Candidate) -> Checkpoint:
    root = reader.tree_of(candidate.file.extent())
    return Checkpoint(root, "hdf5", candidate.path, (candidate.file,))


def plan(job: Job) -> PlannedFile:
    root = outline.of(job)
    keras2.settle(root)
    keras3.settle(root, None)
    if job.source.format == "keras":
        progress.warn("this format keeps the weights, and not the model's config or assets")
    planner = writer.Planner(job, root)

    def write(output: Output) -> None:
        with planner.built(output.buffer) as (_, chunks):
            output.write_chunks(chunks)

    return PlannedFile(planner.nbytes, write)


CODEC = Codec(read, plan, rules.convert, lambda file: reader.names(file.extent()))
