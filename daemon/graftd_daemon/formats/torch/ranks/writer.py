"""Save a joined tree back into its ranks' files. Only values can change: the cuts stay."""

import dataclasses
import os
import re
from collections.abc import Iterator

from graftd_daemon.compute.cast import cast
from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.data import Data, join
from graftd_daemon.core.tensor.derived import derived
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.equality import is_identical
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats import registry, side_files, side_weights, signatures
from graftd_daemon.formats.api import FolderPlan, Format, Job, PlannedFile
from graftd_daemon.formats.torch.ranks import names
from graftd_daemon.formats.torch.ranks.layout import Home, Layout, Share, elements_of, with_node
from graftd_daemon.storage import places
from graftd_protocol import paths, urls
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_NUMBER = re.compile(r"(?:(?<=rank_)|(?<=rank)|(?<=size_)|(?<=consolidated\.)|(?<=shard-))\d+")
_SMALL_BYTES = 64  # two such tensors, such as steps, are compared by value


def _refusal(job: Job, path: Path, what: str) -> UsageError:
    weights = "/model" if "model" in job.root.children and job.source.format == "zero" else "/"
    return UsageError(
        f"{paths.spell(path)} {what}, and the ranks' files can take only new values. "
        f"`export {weights} DEST.safetensors` writes the edited weights, and `save DEST.pt` "
        "writes everything as one file"
    )


def _is_same(old: Node | None, new: Node | None) -> bool:
    one, other = (node and node.value for node in (old, new))
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return is_identical(old, new)
    if one.tie == other.tie and one.storage.data is other.storage.data:
        return True
    is_small = (one.dtype, one.shape) == (other.dtype, other.shape) and one.nbytes <= _SMALL_BYTES
    return is_small and contents(one).read() == contents(other).read()


def _kind(node: Node) -> object:
    return node.value.type_label() if isinstance(node.value, Container) else None


def _changes(old: Node | None, new: Node | None, path: Path = ()) -> Iterator[Path]:
    """The deepest paths at which two trees differ."""
    if old is new:
        return
    if old and new and old.is_directory and new.is_directory and _kind(old) == _kind(new):
        for name in {**old.children, **new.children}:
            yield from _changes(old.children.get(name), new.children.get(name), (*path, name))
    elif not _is_same(old, new) or (old and new and old.children.keys() != new.children.keys()):
        yield path


def _patched(tensor: Tensor, patches: list[tuple[Share, Tensor]], label: str) -> Tensor:
    """A rank's tensor with new values in some runs. What lies between, such as padding, stays."""
    old, size, position = contents(tensor), ITEM_SIZES[tensor.dtype], 0
    parts: list[Data] = []
    for share, whole in sorted(patches, key=lambda patch: patch[0].local.offset):
        start = share.local.offset * size
        new = contents(cast(elements_of(whole, share.whole), tensor.dtype, label))
        parts += [old.part(position, start - position), new]
        position = start + new.nbytes
    data = join([*parts, old.part(position, old.nbytes - position)])
    return derived(tensor, data, tensor.dtype, tensor.shape, [whole for _, whole in patches])


class _Edits:
    """The ranks' trees, with a session's edits made in them."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self.job, self.layout = job, layout
        self.roots: dict[str, Node] = {}
        self._patches: dict[Home, dict[int, tuple[Share, Tensor]]] = {}
        self._above_shares = {at[:n] for at in layout.shares for n in range(len(at))}
        changed = list(_changes(job.source.root, job.root))
        for path in changed:
            if path in layout.shares:
                self._scatter(path)
            else:
                self._mirror(path)
        self._require_ties(set(changed))
        made: dict[object, Tensor] = {}  # so that a rank's tied tensors stay tied
        for home, by_start in self._patches.items():
            patches = list(by_start.values())
            tensor = patches[0][0].tensor
            if (key := (home.file, tensor.tie)) not in made:
                made[key] = _patched(tensor, patches, ".".join(home.at))
            self._put(home, Node(made[key]))

    def _root(self, file: str) -> Node:
        return self.roots.get(file) or self.layout.files[file].root

    def _put(self, home: Home, node: Node | None) -> None:
        root = with_node(self._root(home.file), home.at, node) if home.at else node
        assert root is not None
        self.roots[home.file] = root

    def _scatter(self, path: Path) -> None:
        old, node = tree.get(self.job.source.root, path).value, tree.find(self.job.root, path)
        if node is None:
            raise _refusal(self.job, path, "was removed or renamed")
        new = node.value
        assert isinstance(old, Tensor)
        if not isinstance(new, Tensor) or new.shape != old.shape or node.children:
            raise _refusal(self.job, path, "has another shape now")
        if new.dtype != old.dtype:
            raise _refusal(self.job, path, "has another dtype now")
        for share in self.layout.shares[path]:
            if not share.local.is_contiguous:
                raise _refusal(self.job, path, "is interleaved across its columns")
            self._patches.setdefault(share.home, {})[share.local.offset] = share, new

    def _mirror(self, path: Path) -> None:
        node, mirrors = tree.find(self.job.root, path), self.layout.mirrors
        depth = max(n for n in range(len(path) + 1) if path[:n] in mirrors)
        homes = [Home(file, at + path[depth:]) for file, at in mirrors[path[:depth]]]
        fits = all(tree.find(self._root(home.file), home.at[:-1]) for home in homes)
        if not (homes and fits) or path in self._above_shares:
            is_new = tree.find(self.job.source.root, path) is None
            what = "is new" if is_new else "was replaced" if node else "was removed or renamed"
            raise _refusal(self.job, path, what)
        for home in homes:
            self._put(home, node)

    def _require_ties(self, changed: set[Path]) -> None:
        """Refuse if two names for the same stored bytes would now have different values."""
        by_place: dict[object, list[Path]] = {}
        for path, shares in self.layout.shares.items():
            for share in shares[:1]:
                place = share.home.file, share.tensor.tie, share.local.offset
                by_place.setdefault(place, []).append(path)
        for path, homes in self.layout.mirrors.items():
            by_place.setdefault(homes[0] if homes else path, []).append(path)
        for group in by_place.values():
            if (edited := next((path for path in group if path in changed), None)) is None:
                continue
            node = tree.find(self.job.root, edited)
            if odd := [at for at in group if not _is_same(node, tree.find(self.job.root, at))]:
                others = listed([paths.spell(at) for at in odd], 3)
                raise _refusal(self.job, edited, f"is stored once with {others} but differs now")


def _layout_of(job: Job, format: str) -> Layout:
    layout = job.source.details
    if job.is_in_place and job.exporting:
        raise UsageError(f"{job.destination} is this session's own folder; export to another")
    if not isinstance(layout, Layout) or job.source.format != format or job.origin:
        raise UsageError(
            "ranks' files can be written only from all of a checkpoint that was read from such "
            "files; give a DEST that ends in .safetensors, .pt or /"
        )
    return layout


def _rank_files(job: Job, layout: Layout) -> dict[str, PlannedFile]:
    roots, planned = _Edits(job, layout).roots, {}
    for name, file in layout.files.items():
        if name in roots:
            own = dataclasses.replace(job, root=roots[name], source=file, destination=file.path)
            plan = registry.named(file.format).codec.plan(dataclasses.replace(own, exporting=False))
            assert isinstance(plan, PlannedFile)
            planned[name] = plan
        elif not (job.is_in_place and file.is_current):
            planned[name] = side_files.copied(file.path, file.sources[0])
    return planned


def _beside(
    job: Job, folder: str, is_left: re.Pattern[str] | None = None
) -> dict[str, PlannedFile]:
    """Copies of the folder's other files, such as a config or the states of generators."""
    if urls.is_url(folder) and not urls.is_bucket(folder):
        progress.warn("only the ranks' files are copied from a server, and no other files")
        return {}
    own = {os.path.relpath(file.path, folder) for file in job.source.sources}
    copies = side_files.copies(
        folder, job.destination, (), lambda name: name in own or (is_left and is_left.match(name))
    )
    return side_weights.sifted(job, folder, copies)


def _folder_plan(job: Job, layout: Layout, files: dict[str, PlannedFile]) -> FolderPlan:
    own = set(map(os.path.basename, layout.files))
    if job.is_in_place:
        return FolderPlan(layout.folder, files, [])
    if places.is_file(job.destination):
        raise UsageError(f"{job.destination} is a file, and the ranks' files need a folder")
    # The further ranks of an earlier, larger job would make the set unreadable.
    kinds = {_NUMBER.sub("", name) for name in files if os.path.basename(name) in own}
    present = side_files.names_in(job.destination)
    stale = [n for n in present if n not in files and _NUMBER.sub("", n) in kinds]
    return FolderPlan(job.destination, files, stale)


def plan(job: Job) -> FolderPlan:
    layout = _layout_of(job, "ranks")
    files = _rank_files(job, layout)
    if job.is_in_place:
        side_weights.notice_stale(job, layout.folder, layout.files)
    elif job.source.path == layout.folder:
        files = _beside(job, layout.folder) | files
    elif not job.exporting and set(places.names(job.destination)) - layout.files.keys():
        raise UsageError(
            f"{job.destination} holds other files, and might open as those; "
            "`export / DEST` writes this set of ranks beside them"
        )
    return _folder_plan(job, layout, files)


def plan_zero(job: Job) -> FolderPlan:
    """A new folder gets the step as a subfolder, and `latest`, unless it is named as a step."""
    layout = _layout_of(job, "zero")
    files = _rank_files(job, layout)
    top, tag = os.path.split(layout.folder)
    if job.is_in_place:
        if files and signatures.hf_entries(top):
            progress.warn(f"the weights in {top} itself are as they were, without these edits")
        return _folder_plan(job, layout, files)
    files = _beside(job, layout.folder) | files
    if os.path.basename(job.destination).startswith("global_step"):
        return _folder_plan(job, layout, files)
    files = {os.path.join(tag, name): file for name, file in files.items()}
    if job.source.path != layout.folder:
        files = _beside(job, top, re.compile(rf"(global_step\d+|{re.escape(tag)})/")) | files
    files[names.LATEST] = PlannedFile(0, lambda output: output.write(os.fsencode(tag)))
    return _folder_plan(job, layout, files)


def convert(job: Job, _: Format) -> Node:
    """Warn of what another format would get in parts, or not at all."""
    layout = job.source.details
    assert isinstance(layout, Layout)
    for problem in layout.problems:
        progress.warn(problem)
    found = tree.tensors(job.root) if layout.apart else []
    if parts := [job.spell(at) for at, tensor in found if tensor.identity in layout.apart]:
        progress.warn(f"these are single ranks' slices, and not whole tensors: {listed(parts)}")
    return job.root
