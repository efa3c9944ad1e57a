"""`.npz`: a zip file with a `.npy` member for each name."""

import dataclasses
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.data import stream
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, leaf, nested
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, Container, Value, new_dict
from graftd_daemon.formats import archive, flat_table, repeats
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, PlannedFile
from graftd_daemon.formats.numpy import npy
from graftd_daemon.storage.output import Output
from graftd_protocol.errors import Error, FormatError


class _Details(NamedTuple):
    others: dict[object, npy.Pickled | None]  # arrays of objects, and members that are no array
    was_compressed: bool


def _mark(value: Value | None) -> object:
    """Identify a value in a way that survives a move, and edits below it."""
    return value.identity if isinstance(value, Container) else value


def read(candidate: Candidate) -> Checkpoint:
    repeated: list[str] = []
    members = archive.read_members(candidate.file.extent(), repeated)
    entries: list[Entry] = []
    others: dict[object, npy.Pickled | None] = {}
    for name, data in members.items():
        progress.current().advance()
        if name.endswith(".npy"):
            try:
                node, pickled = npy.read_array(data)
            except FormatError as error:
                raise type(error)(f"{name}: {error}") from None
            entries.append(nested(name.removesuffix(".npy"), node))
            if pickled:
                others[_mark(node.value)] = pickled
        elif not name.endswith("/"):
            entries.append(leaf(name, blob := Blob(data, "bytes")))
            others[blob] = None
    if len({entry[0] for entry in entries}) < len(entries):
        raise FormatError("two of its members have one name, with and without .npy")
    root = build(new_dict("/" if any("/" in name for name in members) else "."), entries)
    was_compressed = any(isinstance(data, archive.Deflated) for data in members.values())
    details, problems = _Details(others, was_compressed), repeats.problems(repeated)
    return Checkpoint(root, "npz", candidate.path, (candidate.file,), details, problems)


def _members(job: Job, others: dict[object, npy.Pickled | None]) -> dict[str, npy.Stream]:
    root, members, order = job.root, {}, dict[str, int]()
    if others and isinstance(root.value, Container) and root.value.kind == "dict":
        rest = []
        for relative, child in tree.entries(root):
            key = keys.key_text(relative, child, root.value.separator or ".")
            order[key] = len(order)
            if _mark(child.value) not in others:
                rest.append(nested(key, child, child.slot))
            elif pickled := others[_mark(child.value)]:
                alone = Node(child.value, child.children if child.is_directory else {})
                part = dataclasses.replace(job, root=alone, origin=job.origin + relative)
                members[key + ".npy"] = npy.object_stream(part, pickled)
            elif isinstance(child.value, Blob):
                members[key] = npy.Stream(
                    child.value.data.nbytes, stream(child.value.data, key, job.context)
                )
        job = dataclasses.replace(job, root=build(root.value, rest))
    table = flat_table.flatten(job, npy.holds)
    flat_table.notice_copied_ties(table)
    for key, _, tensor in table:
        if key + ".npy" in members or "\0" in key or len(key) > 16_000:
            raise Error(f"a .npz file cannot have a member named {key[:100]!r}; rename it")
        members[key + ".npy"] = npy.tensor_stream(tensor, key, job.context)
    return dict(
        sorted(members.items(), key=lambda m: order.get(m[0].removesuffix(".npy"), 1 << 62))
    )


def plan(job: Job) -> PlannedFile:
    source = job.source.details if isinstance(job.source.details, _Details) else _Details({}, False)
    members = _members(job, source.others)
    flat_table.notice_dropped_annotations(job.root)
    repeats.warn_of_loss(job)
    if source.was_compressed:
        progress.notice("the arrays are written uncompressed, as np.savez does")

    def write(output: Output) -> None:
        writer = archive.Writer(output)
        for name, member in members.items():
            writer.add_chunks(name, member.nbytes, member.chunks)
        writer.finish()

    return PlannedFile(sum(member.nbytes for member in members.values()), write)


CODEC = Codec(read, plan)
