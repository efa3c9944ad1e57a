"""Views of a storage that an old torch file pickles on their own, and not inside a tensor.

The tree has the whole storage in the place of each, since journals replay on that tree. A save
narrows those that were not edited back to their own elements.
"""

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor, dense
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_daemon.formats.pickle.known_calls import StorageId
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class StorageViews:
    def __init__(self, root: Node, views: dict[int, StorageId]) -> None:
        self._spans: dict[int, range] = {}
        shown = []
        for path, tensor in tree.tensors(root, hidden=True) if views else ():
            if view := views.get(tensor.identity):
                span = range(tensor.count)[view.offset :][: view.view_count]
                if len(span) < tensor.count:
                    self._spans[tensor.identity] = span
                    shown.append(f"{paths.spell(path)}[{span.start}:{span.stop}]")
        problem = (
            f"views of a storage are shown as all of it, and their own elements are {listed(shown)}"
            "; a save keeps each as that view, unless it is edited or copied"
        )
        self.problems = (problem,) if shown else ()

    def _narrow(self, tensor: AnyTensor, _: Path | None) -> AnyTensor:
        span = self._spans.get(tensor.identity)
        if span is None or not isinstance(tensor, Tensor):
            return tensor
        return replace(tensor, shape=(len(span),), offset=span.start)

    def narrowed(self, root: Node) -> Node:
        return map_tensors(root, self._narrow) if self._spans else root

    def copied(self, root: Node) -> Node:
        """Give each view a storage of its own, for the formats that have no such views."""

        def copy(tensor: AnyTensor, path: Path | None) -> AnyTensor:
            view = self._narrow(tensor, path)
            if view is tensor or not isinstance(view, Tensor):
                return tensor
            return dense(contents(view), view.dtype, view.shape, view.device, view.traits)

        return map_tensors(root, copy) if self._spans else root
