"""A `.keras` file: a zip of the model's config, its weights as HDF5, and any assets."""

import json
import tempfile
import threading
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core.edits import conventions
from graftd_daemon.core.stored import Stored, fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, Wrapper, inline, stream
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats import archive, repeats
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.hdf5 import outline, reader
from graftd_daemon.formats.hdf5.rows import KERAS_WEIGHTS
from graftd_daemon.formats.hdf5.rules import Hdf5File, convert
from graftd_daemon.formats.hdf5.writer import Planner
from graftd_daemon.formats.keras import keras3
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import Extent, SourceFile
from graftd_protocol.errors import ChecksumError, Error, FormatError, UsageError

CONFIG = "config.json"
_MOST_CONFIG_BYTES = 64 << 20
_verifying = threading.Lock()


class KerasWeights(Stored, frozen=True, tag="KerasWeights"):
    """The zip has one CRC for all the weights, so it is computed once for all of them."""

    member: Data
    verdict: list[bool]

    def is_whole(self, context: ReadContext) -> bool:
        with _verifying:
            if not self.verdict:
                try:
                    for _ in stream(self.member, KERAS_WEIGHTS, context):
                        pass
                    self.verdict.append(True)
                except ChecksumError:
                    self.verdict.append(False)
        return self.verdict[0]


class _SharedCrc(Checksum):
    name = f"{KERAS_WEIGHTS} has one CRC for all its tensors, and so a CRC"

    def __init__(self, weights: KerasWeights) -> None:
        self._weights = weights

    def update(self, chunk: memoryview) -> None:
        pass

    def matches(self, context: ReadContext) -> bool:
        return self._weights.is_whole(context)


class KerasBytes(Wrapper, frozen=True, tag="KerasBytes"):
    weights: KerasWeights

    def checksum(self) -> Checksum:
        return _SharedCrc(self.weights)


def _in_one_piece(file: SourceFile, member: Data) -> Extent:
    if isinstance(member, archive.Member):
        return file.extent(member.start(), member.nbytes)
    with tempfile.TemporaryFile() as unpacked:  # the library needs random access
        for chunk in stream(member, KERAS_WEIGHTS, ReadContext()):
            unpacked.write(chunk)
        unpacked.flush()
        return SourceFile(file.path, unpacked.fileno()).extent()


def _parsed(config: Data) -> Any:
    if config.nbytes > _MOST_CONFIG_BYTES:
        raise FormatError(f"{CONFIG} is over the limit of {_MOST_CONFIG_BYTES:,} bytes")
    try:
        return json.loads(b"".join(map(bytes, stream(config, CONFIG, ReadContext()))))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{CONFIG} is damaged: {error}") from None


def _members(file: SourceFile, repeated: list[str] | None = None) -> dict[str, Data]:
    members = archive.read_members(file.extent(), repeated)
    for name in (KERAS_WEIGHTS, CONFIG):
        if name not in members:
            raise FormatError(f"it is a zip file without {name}, so it is not a whole Keras model")
    return members


def _hdf5_names(file: SourceFile) -> Iterable[object]:
    return reader.names(_in_one_piece(file, _members(file)[KERAS_WEIGHTS]))


def read(candidate: Candidate) -> Checkpoint:
    repeated: list[str] = []
    members = _members(candidate.file, repeated)
    weights = KerasWeights(members.pop(KERAS_WEIGHTS), [])
    source = _in_one_piece(candidate.file, weights.member)
    root = reader.tree_of(source, lambda data: KerasBytes(data.nbytes, data, weights))
    known = conventions.of(root)
    assert isinstance(root.value, Container) and isinstance(known, Hdf5File)
    config = replace(from_python(_parsed(members[CONFIG]), None), rank=fresh(), slot=ANNOTATION)
    container = replace(root.value, recipe=replace(known, archived=members))
    root = Node(container, {CONFIG: config, **root.children})
    return Checkpoint(
        root, "keras", candidate.path, (candidate.file,), None, repeats.problems(repeated)
    )


def plan(job: Job) -> PlannedFile:
    known, node = conventions.of(job.root), job.root.children.get(CONFIG)
    if not isinstance(known, Hdf5File) or known.archived is None or node is None:
        raise UsageError(
            f"a .keras file needs its model's {CONFIG}, so only a whole one can be written as one; "
            "give a name that ends in .weights.h5"
        )
    try:
        config = keys.to_python(node)
    except keys.NotLiteralError as error:
        raise Error(f"/{CONFIG} holds a {error}, which JSON cannot") from None
    repeats.warn_of_loss(job)
    root = outline.of(job)
    moved = keras3.settle(root, config)
    planner, members = Planner(job, root), dict[str, Data]()
    for name, data in known.archived.items():
        if name == CONFIG and config != _parsed(data):
            data = inline(json.dumps(config, default=repr).encode())
        members |= dict.fromkeys(keras3.asset_names(name, moved), data)

    def write(output: Output) -> None:
        writer = archive.Writer(output)
        for name, data in members.items():
            writer.add(name, data, name)
        with planner.built(output.buffer) as (size, chunks):
            writer.add_chunks(KERAS_WEIGHTS, size, chunks)
        writer.finish()

    return PlannedFile(planner.nbytes + sum(data.nbytes for data in members.values()), write)


CODEC = Codec(read, plan, convert, _hdf5_names)
