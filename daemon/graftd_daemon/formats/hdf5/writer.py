"""Write an outline. The library builds the file in scratch space, with holes for the plain
datasets; the daemon then streams it out and fills the holes on the way.
"""

import os
import posixpath
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from functools import cache

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.tensor.data import inline, stream
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.formats.api import Job
from graftd_daemon.formats.hdf5 import process, records
from graftd_daemon.formats.hdf5.dataset import Dataset, choose, hand_over, streamed
from graftd_daemon.formats.hdf5.descriptions import Attribute, Creation
from graftd_daemon.formats.hdf5.outline import Member
from graftd_daemon.formats.hdf5.records import Hdf5Attribute, Hdf5Link, Hdf5NamedType, bytes_of
from graftd_daemon.formats.hdf5.rules import Hdf5File
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import ChecksumError, FormatError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

_MOST_IN_OLD_ATTRIBUTE = 64_000


def _spelled(path: Path) -> bytes:
    return bytes_of("/" + "/".join(path))


def _encoded(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_encoded, value))
    return bytes_of(value) if isinstance(value, str) else value


def _attributes(member: Member) -> list[Attribute]:
    types = member.known.attribute_types if member.known else {}
    return [
        Attribute(bytes_of(name), value.type, None, value.shape, value.packed)
        if isinstance(value, Hdf5Attribute)
        else Attribute(bytes_of(name), types.get(name), _encoded(value))
        for name, value in member.attributes.items()
    ]


def _object_of(member: Member) -> Hashable:
    """A key that is equal for all names of one object."""
    return member.value.tie if isinstance(member.value, AnyTensor) else member.identity or member


class Planner:
    def __init__(self, job: Job, root: Member) -> None:
        self._job, self._root = job, root
        self._creations: list[Creation] = []
        self._datasets: dict[int, Dataset] = {}  # by the number of their creation
        self._state = cache(self._describe)
        self._homes: dict[Hashable, Path] = {}
        self._made: dict[Hashable, Path] = {}
        self._places: dict[str, bytes] = {}
        self._find_homes((), root)
        self._waiting: list[Creation] = []
        self._add((), root)
        self._creations += self._waiting

    @property
    def nbytes(self) -> int:
        return sum(dataset.tensor.nbytes for dataset in self._datasets.values())

    def _describe(self, member: Member) -> Hashable:
        """A key of a member's whole state. Names share an object only while theirs are equal."""
        below = tuple((n, m.soft_target, self._state(m)) for n, m in member.members.items())
        own = repr(member.value) if isinstance(member.value, Hdf5Link) else _object_of(member)
        return own, repr(member.attributes), frozenset(below)

    def _find_homes(self, path: Path, member: Member) -> None:
        if self._homes.setdefault(self._state(member), path) == path:
            for name, below in member.members.items():
                if below.soft_target is None:
                    self._find_homes((*path, name), below)

    def _add(self, path: Path, member: Member) -> None:
        value, where, state = member.value, _spelled(path), self._state(member)
        if isinstance(value, Hdf5Link):
            self._creations.append(self._unfollowed(path, value))
            return
        if member.soft_target is not None and state not in self._homes:
            self._notice(member, "is no longer a soft link, since its target is gone or differs")
        home = self._homes.setdefault(state, path)
        if home != path and member.soft_target is not None:
            target = self._soft_target(path, member.soft_target, home)
            self._creations.append(Creation("soft", where, target=target))
        elif home != path:
            later = self._creations if self._made.get(_object_of(member)) == home else self._waiting
            later.append(Creation("hard", where, target=_spelled(home)))
        else:
            self._create(path, member)

    def _notice(self, member: Member, text: str) -> None:
        progress.notice(f"{self._job.spell(member.path)} {text}")

    def _create(self, path: Path, member: Member) -> None:
        value, origin = member.value, member.origin
        if self._made.setdefault(_object_of(member), path) != path and value is None:
            self._notice(member, "is now a group of its own, since it differs from its other name")
        elif self._made[_object_of(member)] != path:
            self._notice(member, "has its own copy, since its attributes differ from its tie's")
        if origin and (origin.path == path or origin.key not in self._places):
            self._places[origin.key] = _spelled(path)
        is_ordered = bool(member.known and member.known.is_ordered)
        new = Creation("group", _spelled(path), _attributes(member), is_ordered)
        if isinstance(value, Hdf5NamedType):
            new.kind, new.type = "type", value.type.encoded
        elif isinstance(value, AnyTensor):
            dataset = self._datasets[len(self._creations)] = choose(value, "/".join(path))
            new.kind, new.dtype, new.storage = "dataset", value.dtype, dataset.storage
            new.type = dataset.type.encoded if dataset.type else None
            new.shape = None if getattr(value, "encoding", "") == records.NULL else value.shape
            new.reserve = dataset.way == "stream"
            if value.dtype == "bfloat16" or value.dtype in dtypes.FLOAT8:
                new.attributes = [a for a in new.attributes if a.name != b"dtype"]
                new.attributes.append(Attribute(b"dtype", None, value.dtype.encode()))
        self._creations.append(new)
        for name, below in member.members.items():
            self._add((*path, name), below)

    def _soft_target(self, path: Path, text: str, home: Path) -> bytes:
        """A soft link's target: its old text if that still leads to the object, or else `home`."""
        named = posixpath.normpath(posixpath.join("/", *path[:-1], text))
        found = self._root.find(tuple(filter(None, named.split("/"))))
        is_right = found and self._homes.get(self._state(found)) == home
        return bytes_of(text) if is_right and found is not self._root.find(path) else _spelled(home)

    def _unfollowed(self, path: Path, link: Hdf5Link) -> Creation:
        where, target = _spelled(path), bytes_of(link.target)
        if link.file is not None:
            return Creation("external", where, target=target, file=bytes_of(link.file))
        if link.encloser is None or link.encloser.key not in self._places:
            return Creation("soft", where, target=target)
        return Creation(
            "hard" if link.is_hard else "soft", where, target=self._places[link.encloser.key]
        )

    def _version(self, least: int) -> int:
        """The format version to write. The first holds no attribute over 64 KiB."""

        def size(attribute: Attribute) -> int:
            if isinstance(attribute.value, list):
                return 16 * repr(attribute.value).count(",") + len(repr(attribute.value))
            return 4 * len(attribute.packed or b"")

        sizes = (size(attribute) for new in self._creations for attribute in new.attributes)
        return max(least, 2) if max(sizes, default=0) > _MOST_IN_OLD_ATTRIBUTE else least

    def _build(self, scratch: Output, user_block: int, version: int) -> list[int | None]:
        with process.borrowed(stop_on_error=True) as library:
            try:
                arguments = self._creations, self._places, user_block, self._version(version)
                offsets: list[int | None] = library.call(
                    "create", *arguments, files=[scratch.descriptor]
                )
                for number, dataset in self._datasets.items():
                    if dataset.way in ("copy", "encode"):
                        hand_over(library, self._creations[number].path, dataset, self._job.context)
                if dangling := library.call("finish"):
                    progress.warn(
                        f"what {counted(dangling, 'reference')} led to is gone, so each is null"
                    )
            except FormatError as error:
                if isinstance(error, ChecksumError):
                    raise
                raise FormatError(f"cannot write {self._job.destination}: {error}") from None
        return offsets

    @contextmanager
    def built(self, buffer: memoryview) -> Iterator[tuple[int, Iterator[memoryview]]]:
        """Build the file, and yield its size and its bytes in chunks."""
        known = conventions.of(self._job.root)
        known = known if isinstance(known, Hdf5File) else Hdf5File(inline(b""), 0, False)
        user_block, version = known.user_block, known.version
        with closing(Output(os.path.dirname(self._job.destination), 0o600)) as scratch:
            offsets = self._build(scratch, user_block.nbytes, version)
            skeleton = SourceFile(self._job.destination, scratch.descriptor)
            holes = {offsets[n] or 0: d for n, d in self._datasets.items() if d.way == "stream"}

            def chunks() -> Iterator[memoryview]:
                yield from stream(user_block, "the user block", self._job.context, buffer)
                position = user_block.nbytes
                for offset, dataset in sorted(holes.items()):
                    yield from stream(
                        skeleton.extent(position, offset - position), "", self._job.context, buffer
                    )
                    yield from streamed(dataset, buffer, self._job.context)
                    position = offset + dataset.tensor.nbytes
                yield from stream(skeleton.extent(position), "", self._job.context, buffer)

            progress.current().total += skeleton.size - sum(d.tensor.nbytes for d in holes.values())
            yield skeleton.size, chunks()
