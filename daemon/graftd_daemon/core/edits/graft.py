"""The change that brings nodes of another checkpoint into the tree."""

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Put
from graftd_daemon.core.edits.draft import Draft, with_ranks
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.display import tensor_summary
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class Graft(Put, frozen=True, tag="Graft"):
    """Put nodes of the checkpoint `summary`.

    `versions` are its `_metadata`, by new path, and `labels` name the rows of its classifier.
    """

    overwrite: bool = False
    versions: tuple[tuple[Path, Node], ...] = ()
    labels: tuple[str, ...] = ()

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        replaced: dict[Path, AnyTensor] = {}
        for path, node in self.values:
            old = tree.find(root, path)
            if old is not None:
                replaced.update(tree.tensors(old, path))
            if old and self.overwrite and old.value is None and node.value is None:
                home = tree.owner(root, path)[0]
                draft.attach(path, _in_the_place_of(old, node), True, came_from=home)
            else:
                draft.attach(path, node, self.overwrite)
        after = draft.finish()
        return _with_ties_kept(after, replaced) if replaced else after

    def describe(self) -> list[str]:
        return [f"graft {paths.spell(path)} from {self.summary}" for path, _ in self.values]


def _in_the_place_of(old: Node, new: Node) -> Node:
    """Rank a new virtual directory's keys so that they stand where the old one's did."""
    ranks = {relative: node.rank for relative, node in tree.entries(old)}
    rank = min(ranks.values())
    for relative, _ in tree.entries(new):
        rank = ranks.setdefault(relative, rank)
    return with_ranks(new, ranks)


def _with_ties_kept(root: Node, replaced: dict[Path, AnyTensor]) -> Node:
    """Report what changed shape, and give names that were tied to an old tensor the new one."""
    heirs: dict[object, AnyTensor] = {}
    reshaped, parted, gone = [], [], []
    for path, old in replaced.items():
        node = tree.find(root, path)
        new = node.value if node else None
        if not isinstance(new, Tensor | Encoded):
            gone.append(paths.spell(path))
        elif new is not old:
            if heirs.setdefault(old.tie, new).tie != new.tie:
                parted.append(paths.spell(path))
            if (old.dtype, old.shape) != (new.dtype, new.shape):
                summaries = f"{tensor_summary(old)} and is now {tensor_summary(new)}"
                reshaped.append(f"{paths.spell(path)} was {summaries}")
    followers = []

    def follow(tensor: AnyTensor, path: Path | None) -> AnyTensor:
        if tensor.tie not in heirs:
            return tensor
        followers.extend([paths.spell(path)] if path else [])
        return heirs[tensor.tie]

    root = map_tensors(root, follow)
    for tell, template, names in (
        (progress.warn, "{}", reshaped),
        (progress.warn, "the graft has nothing in the place of {}", gone),
        (progress.warn, "the other checkpoint does not tie {}, so the tie is gone", parted),
        (progress.notice, "the tie is kept, so this also changes {}", followers),
    ):
        if names:
            tell(template.format(listed(names)))
    return root
