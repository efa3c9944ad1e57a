"""What a format is: its row in the registry, and what its `read` and `plan` take and return.

A format's module is imported at first need, and declares its `CODEC`. Planning writes nothing.
"""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Value
from graftd_daemon.models.anatomy import TRAINING_NAMES
from graftd_daemon.storage import places
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import paths, urls
from graftd_protocol.errors import Error, ExistsError, FormatError, NotFoundError
from graftd_protocol.paths import Path

Outcome = TypeVar("Outcome")

# These describe the model, and can stay as they are when its values change.
_DESCRIPTIONS = (".json", ".meta", "saved_model.pb", "saved_model.pbtxt")
_HEADER_BYTES = 4096  # a guess at what a `PlannedFile`'s `nbytes` leaves out


class Candidate:
    """Something on disk that may be a checkpoint.

    A reader that reaches files only through these methods also works on a server.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    @cached_property
    def is_file(self) -> bool:
        return "file" in self.__dict__ or os.path.isfile(self.path)

    @property
    def is_optional_file(self) -> bool:
        """Like `is_file`, for one that can be done without if a server refuses it."""
        return self.is_file

    @property
    def exists(self) -> bool:
        return self.is_file or os.path.exists(self.path)

    @cached_property
    def file(self) -> SourceFile:
        return SourceFile(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, which decide the format. Empty for a folder or a bare prefix."""
        return self.file.extent().read(0, 4096) if self.is_file else b""

    @cached_property
    def names(self) -> list[str]:
        """What is in it, if it is a folder."""
        return sorted(os.listdir(self.path)) if self.is_folder else []

    def beside(self, path: str) -> "Candidate":
        """Another file of the same checkpoint."""
        return Candidate(path)

    def map(self, work: Callable[[str], Outcome], names: Iterable[str]) -> list[Outcome]:
        """Work on several of the checkpoint's files: at once, where that hides latency."""
        return [work(name) for name in names]


class Checkpoint(NamedTuple):
    root: Node
    format: str
    path: str
    sources: tuple[SourceFile, ...]  # every file that it was read from
    details: object = None  # what its format wants to remember for a save
    problems: tuple[str, ...] = ()  # oddities that did not stop it from opening
    imports: frozenset[str] = frozenset()  # the names that an unsafe load would import
    members: Mapping[Path, "Checkpoint"] = {}  # of a container, by their place in its tree
    checksummed: Mapping[str, Data] = {}  # whole files of an archive, which no tensor vouches for

    @property
    def innermost(self) -> "dict[Path, Checkpoint]":
        """The members, with those of an archive in place of the archive that a gzip file holds."""
        return {
            home + path: inner
            for home, member in self.members.items()
            for path, inner in (member.innermost or {(): member}).items()
        }

    def file_name(self, path: str) -> str:
        """What tells one of its files from the others. Members' files may have the same name."""
        if self.members and self.sources[1:]:
            return path.removeprefix(os.path.dirname(self.sources[0].path) + "/")
        return os.path.basename(path)

    def recheck(self) -> None:
        """Bring `is_current` up to date. For remote files it knows only what reads have shown."""
        if urls.is_url(self.path):
            from graftd_daemon.storage.remote import files

            files.recheck(self.sources)

    @property
    def is_current(self) -> bool:
        return all(source.is_current for source in self.sources)

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @property
    def value_files(self) -> list[SourceFile]:
        """The files that a writer replaces each time that it saves the checkpoint."""
        if len(self.sources) == 1:
            return list(self.sources)
        files = (file for file in self.sources if not file.name.endswith(_DESCRIPTIONS))
        return [file for file in files if file.name not in TRAINING_NAMES]

    def json_beside(self, name: str, holding: str, folder: str | None = None) -> dict[str, Any]:
        """Read a JSON object from a file next to the weights. `holding` is why it is needed."""
        from graftd_daemon.formats.hf.reader import Folder, read_json
        from graftd_daemon.formats.open import candidate_at

        folder = folder or (
            self.details.path if isinstance(self.details, Folder) else os.path.dirname(self.path)
        )
        candidate = candidate_at(self.path).beside(os.path.join(folder, name))
        if not candidate.is_file:
            raise NotFoundError(f"{folder} has no {name}, which holds {holding}")
        if not isinstance(found := read_json(candidate.file), dict):
            raise FormatError(f"{candidate.path} is not a JSON object")
        return found

    def rank_part(self) -> "RankPart | None":
        """What is missing from this file, if it is one rank's."""
        if self.format not in ("torch", "torch-legacy", "safetensors"):
            return None
        from graftd_daemon.formats.torch.ranks import lone_file

        return lone_file.part_of_ranks(self)

    def stored_config(self) -> dict[str, Any] | None:
        """The model's config as it is on disk, even if only a weights file was opened."""
        from graftd_daemon.formats.hf import companions

        return companions.stored_config(self)

    def model_folder(self) -> str | None:
        """The Hugging Face folder that this is, or that it is the weights file of."""
        from graftd_daemon.formats.hf.reader import folder_of

        return folder_of(self)

    def stored_settings(self, entry: str) -> dict[str, Any] | None:
        """A settings file of the model folder as it is on disk, by the name of its hidden entry."""
        from graftd_daemon.formats.hf import settings_files

        return settings_files.stored(self, entry)

    def gguf_tokens(self, root: Node) -> list[str]:
        """The tokens in the metadata of one of its trees, if it is a GGUF file that has them."""
        if self.format != "gguf":
            return []
        from graftd_daemon.formats.gguf import vocabulary

        return vocabulary.tokens_of(root)

    def notice_side_files(self, edit: Edit, follows: bool) -> None:
        """Warn if an edit outdates a file beside the weights, or if such a file overrides it."""
        from graftd_daemon.formats.hf import companions

        if follows:
            companions.notice_stale_config(self, edit)
            companions.notice_stale_inputs(self, edit)
        companions.notice_overridden(self, edit)


def inside(folder: str, name: object) -> str:
    """The path of a file that a checkpoint names, which must not lead out of its folder.

    A symbolic link that is there may point anywhere, as those of the Hugging Face cache do.
    """
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if not parts[0] or ".." in parts or "\0" in str(name):
        raise FormatError(f"it names the file {name!r}, which is not inside its folder")
    return os.path.join(folder, *(part for part in parts if part not in ("", ".")))


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a caller may ask of a write."""

    format: str | None = None  # instead of the one that the destination implies
    shard_bytes: int | None = None
    force: bool = False
    lossy: bool = False
    dry_run: bool = False
    exporting: bool = False  # the file is a new one made from the source, not the source saved
    origin: Path = ()  # where the tree is in the source's
    as_state_dict: bool = False  # of a pickled module
    weights_only: bool = False
    flat: bool = False
    dtype: str | None = None  # for every floating-point tensor
    context: ReadContext = field(default_factory=ReadContext)


@dataclass(frozen=True)
class Job(Options):
    """One tree on its way to one destination: what a planner is given."""

    root: Node
    source: Checkpoint
    destination: str
    shard_format: str | None = None
    lost: list[str] = field(default_factory=list)

    @property
    def is_in_place(self) -> bool:
        return self.destination == self.source.path

    def spell(self, path: Path) -> str:
        return paths.spell(self.origin + path)

    def lose(self, path: Path, what: Value | str) -> None:
        """Note a value that the format cannot hold. The save stops, unless it is `--lossy`."""
        if isinstance(what, Tensor | Encoded):
            what = f"{what.encoding if isinstance(what, Encoded) else what.dtype} tensor"
        elif isinstance(what, Value):
            what = what.type_label()
        self.lost.append(f"{self.spell(path)} ({what})")


class Harm(NamedTuple):
    """What a write would do beyond its destination. It is refused, or with `-f` warned of."""

    text: str
    way_out: str
    error: type[Error] = ExistsError


class Histogram(NamedTuple):
    """A tensor's distribution, for a TensorBoard event file."""

    tag: str
    edges: list[float]
    counts: list[int]
    mean: float
    std: float


class PlannedFile(NamedTuple):
    nbytes: int  # as counted by `stream`, for the progress bar
    write: Callable[[Output], None]
    like: str | None = None  # the local file that this is a copy of, and so has its permissions


class FolderPlan(NamedTuple):
    """A checkpoint of several files. The last of `files` is the one that loaders start from."""

    folder: str
    files: dict[str, PlannedFile]
    superseded: list[str]
    whole_folder: bool = True  # false if the checkpoint only lies in the folder, among other files
    amended: tuple[str, ...] = ()  # of `files`, those that keep what they said, so need no -f
    like: str | None = None  # the local folder that this is a copy of

    @property
    def space_needed(self) -> int:
        """An estimate of the free bytes that it needs. The old files stay until all are written."""
        return sum(file.nbytes + _HEADER_BYTES for file in self.files.values())

    def replaced_paths(self) -> list[str]:
        """What is there now that it would overwrite or remove."""
        names = (name for name in (*self.files, *self.superseded) if name not in self.amended)
        return places.existing(os.path.join(self.folder, name) for name in names)


Plan = PlannedFile | FolderPlan


class FileChange(NamedTuple):
    """How a file beside the weights differs between two folders."""

    name: str
    kind: Literal["added", "removed", "changed"]
    summary: str


class NewIndex(NamedTuple):
    """A rebuilt index of shards. `before` and `after` give the file of each key."""

    file: str
    plan: FolderPlan  # has no files if the index is right already
    shards: tuple[SourceFile, ...]
    before: dict[str, str]
    after: dict[str, str]
    in_hub_cache: bool


class Copy(NamedTuple):
    """The same elements of the tensor at `path`, as two ranks' files have them."""

    path: Path
    files: tuple[str, str]
    tensors: tuple[Tensor, Tensor]
    is_loose: bool  # they can differ in a healthy checkpoint
    is_assumed: bool = False  # no file says that they are copies, so they may be different parts


class RankPart(NamedTuple):
    """What to say of a file that was opened alone, and is one of a set of ranks."""

    note: str
    placeholders: frozenset[int] = frozenset()  # the empty tensors that stand for weights
    is_partial: bool = True  # false if the tensors that it has are whole


class Codec(NamedTuple):
    """A format's code."""

    read: Callable[[Candidate], Checkpoint]
    plan: Callable[[Job], Plan]
    # Gives a tree of this format as another format should get it. It is a step of `adapt`.
    convert: "Callable[[Job, Format], Node] | None" = None
    hdf5_names: Callable[[SourceFile], Iterable[object]] | None = None  # of groups and datasets
    compare_files: Callable[[Checkpoint, Checkpoint], list[FileChange]] | None = None
    reindex: Callable[[str], NewIndex] | None = None
    copies: Callable[[Checkpoint], Iterable[Copy]] | None = None  # for `check` to compare


class Format(NamedTuple):
    """What is known of a format without importing its code."""

    name: str
    title: str
    module: str
    claims: Callable[[Candidate], bool]
    extensions: tuple[str, ...] = ()  # the first format with an extension is its default
    # Maps any path that means a checkpoint of this format to the one that names its session.
    locate: Callable[[str], str | None] | None = None
    writes_folders: bool = False
    is_indexed: bool = False  # its writers finish with an index of the other files
    can_be_shard: bool = False  # of a Hugging Face folder
    holds_graphs: bool = False
    nests_weights: bool = False  # where torch has one flat state dict
    separator: str = "."  # between the parts of a key
    encodings: tuple[str, ...] = ()  # the quantization schemes that it stores without decoding
    # For `--whole`: maps the path of one file of a set to the path that opens all of them.
    whole: Callable[[str], str | None] | None = None
    is_container: bool = False  # of other checkpoints, which are its `members`

    @property
    def codec(self) -> Codec:
        codec: Codec = importlib.import_module(f"graftd_daemon.formats.{self.module}").CODEC
        return codec
