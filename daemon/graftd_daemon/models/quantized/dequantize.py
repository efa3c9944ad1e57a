"""`Dequantize`: quantized weights become plain ones, which are decoded as they are read."""

from collections.abc import Iterable

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.derived import derived, packed
from graftd_daemon.core.tensor.encoding import Decoded, decoded
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import NO_CHILDREN, Node
from graftd_daemon.models.biases import CONV1D_NAMES
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.quantized import index
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.quantization_config import follow_decoding, home_of, layers_of
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80}


class Dequantized(Decoded, frozen=True, tag="Dequantized"):
    """Decoded values that report NaNs and infinities, since sound codes and scales give none."""

    label: str

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        super().read_elements(first, out, context)
        if self.dtype in _INFINITIES:  # NumPy is slow on 16-bit floats, so look at the bits
            bits, infinity = np.frombuffer(out, np.int16), _INFINITIES[self.dtype]
            is_sound = bits.max() < infinity and bits.view(np.uint16).max() < 0x8000 | infinity
        else:
            is_sound = np.isfinite(np.frombuffer(out, self.dtype)).all()
        if not is_sound:
            progress.warn(
                f"{self.label} decodes to NaN or infinite values: "
                f"its scales or codes are damaged, or it overflows {self.dtype}"
            )


def _plain(tensor: Encoded, dtype: str, path: Path) -> Tensor:
    if decoded(tensor) is None:
        raise UsageError(f"{paths.spell(path)} is {tensor.dtype}, which graftd cannot decode")
    nbytes = tensor.count * dtypes.ITEM_SIZES[dtype]
    data = Dequantized(nbytes, tensor, dtype, [], paths.spell(path))
    return derived(tensor.parts[0], data, dtype, tensor.shape, tensor.parts[1:])


class Dequantize(Change, frozen=True, tag="Dequantize"):
    """Each target is a group's logical path or a GGUF tensor, with the dtype that it gets."""

    targets: tuple[tuple[Path, str], ...]
    transposed: tuple[Path, ...] = ()

    def apply(self, root: Node) -> Node:
        draft, groups, made = Draft(root), index.groups(root), dict[object, Tensor]()
        turned = set(self.transposed)
        for path, dtype in self.targets:
            group = groups.get(path)
            if group and group.problem:
                raise group.refusal()
            tensor = group.tensor if group else tree.get(root, path).value
            if not isinstance(tensor, Encoded):
                raise UsageError(f"{paths.spell(path)} is not quantized")
            plain = made.setdefault(tensor.tie, _plain(tensor, dtype, path))
            if path in turned:
                plain = packed(replace(plain, shape=plain.shape[::-1], strides=plain.strides[::-1]))
            if group is None:
                draft.assign(path, Node(plain))
                continue
            codes, *_ = [draft.detach((*path[:-1], name)) for name in group.names]
            node = replace(codes, value=plain, children=NO_CHILDREN)
            draft.attach(path, node, came_from=tree.owner(root, path)[0])
        return draft.finish()

    def touched(self) -> list[Path]:
        return [path for path, _ in self.targets]

    def describe(self) -> list[str]:
        return [f"dequantize {paths.spell(path)} to {dtype}" for path, dtype in self.targets]


def conv1d_weights(root: Node, groups: list[Group]) -> tuple[Path, ...]:
    """Find the weights of Conv1D layers, which bitsandbytes and GPTQ store as linear ones."""
    found = []
    for group in (group for group in groups if not group.problem):
        is_named = not CONV1D_NAMES.isdisjoint(group.path[-2:-1])
        if is_named and group.scheme.startswith(("bnb", "gptq")):
            home = home_of(root, group.path)
            try:
                layers = layers_of(tree.get(root, home))
            except UnknownArchitectureError as error:
                progress.warn(
                    "the weights are decoded as [outputs, inputs]; if the layers are Conv1D, "
                    f"as GPT-2's are, `transpose` them. That is not checked: {error}"
                )
                break
            name = "." + ".".join(group.path[len(home) : -1])
            if any(each.is_transposed and f".{each.name}".endswith(name) for each in layers):
                found.append(group.path)
    return tuple(found)


def _refuse_scaled_activations(root: Node, groups: list[Group]) -> None:
    """AWQ may scale a weight up and divide the activation before it, which a plain model won't."""
    for block in {group.path[:-2] for group in groups if group.scheme.startswith("awq")}:
        for name, node in tree.get(root, block).children.items():
            if list(node.children) == ["scales"]:
                raise UsageError(
                    f"AWQ divides an activation by {paths.spell((*block, name, 'scales'))}, which "
                    "a plain model would ignore; `dequantize --no-follow` decodes the weights alone"
                )


def dequantize(
    edit: Edit, groups: Iterable[Group], dtype: str | None = None, follows: bool = True
) -> None:
    """Decode groups, each to its own dtype unless one is given, and bring the config along."""
    groups = list(groups)
    targets = {group.path: dtype or group.dtype for group in groups}
    if targets:
        if follows:
            _refuse_scaled_activations(edit.root, groups)
        edit.apply(Dequantize(tuple(targets.items()), conv1d_weights(edit.root, groups)))
        if follows:
            follow_decoding(edit, list(targets))
