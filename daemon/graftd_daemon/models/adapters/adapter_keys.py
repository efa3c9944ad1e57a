"""An adapter's tensors, sorted by what their keys say. PEFT, diffusers and kohya spell them."""

import re
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.keys import dotted
from graftd_daemon.core.tree.node import Node
from graftd_protocol.errors import FormatError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

PEFT_PREFIX = "base_model.model."
_NAME = r"(?:\.\w+)?"  # PEFT's name for the adapter, which a raw state dict keeps
_OLDER = r"[._]lora(?:_linear_layer)?[._]"
_ROLE = re.compile(
    rf"(?P<module>.+?)(?:(?P<a>\.lora_A{_NAME}\.weight|{_OLDER}down\.weight)"
    rf"|(?P<b>\.lora_B{_NAME}\.weight|{_OLDER}up\.weight)"
    rf"|(?P<embedding_a>\.lora_embedding_A{_NAME})|(?P<embedding_b>\.lora_embedding_B{_NAME})"
    rf"|(?P<magnitude>\.lora_magnitude_vector{_NAME}(?:\.weight)?)"
    rf"|(?P<bias>\.lora_B{_NAME}\.bias)|(?P<alpha>\.alpha)"
    rf"|(?P<tokens>\.token_adapter\.trainable_tokens_delta{_NAME}))"
)
_WRAPPER = re.compile(r"\.((token_adapter\.)?(base_layer\.)+|modules_to_save\.(default\.)?)")
_FOREIGN = re.compile(r"lora_|\.(hada|lokr|oft)_|\.(diff|diff_b|dora_scale)\Z")

Located = tuple[Path, Tensor]


class Layer(NamedTuple):
    """What an adapter holds for one module."""

    a: Located
    b: Located
    is_embedding: bool = False
    magnitude: Located | None = None
    bias: Located | None = None
    alpha: Located | None = None


class Adapter(NamedTuple):
    layers: dict[str, Layer]  # by module
    tokens: dict[str, Located]  # by module: the rows that were trained
    whole: dict[str, Located]  # by key: tensors that replace the base's
    under_tokens: set[str]  # of `whole`: the tables that trained tokens go into


def read(root: Node, file: str) -> Adapter:
    """Sort an adapter's tensors, and refuse any that is empty or would go unused."""
    adapter, roles = Adapter({}, {}, {}, set()), dict[str, dict[str, Located]]()
    tensors = {dotted(root, at): (at, require_dense(each, at)) for at, each in tree.tensors(root)}
    tensors = {key.removeprefix(PEFT_PREFIX): located for key, located in tensors.items()}
    matches = {key: found for key in tensors if (found := _ROLE.fullmatch(key))}
    adapted = {found["module"] for found in matches.values() if not found["alpha"]}
    unknown = []
    for key, located in tensors.items():
        if (found := matches.get(key)) and found["module"] in adapted:
            role = str(found.lastgroup)
            if roles.setdefault(found["module"], {}).setdefault(role, located) != located:
                unknown.append(key)
        elif _FOREIGN.search(key):
            unknown.append(key)
        elif ".original_module." not in key:  # the untrained twin of a module that was saved whole
            adapter.whole[plain := _WRAPPER.sub(".", key)] = located
            if ".token_adapter." in key:
                adapter.under_tokens.add(plain)
    for module, own in roles.items():
        if "tokens" in own:
            adapter.tokens[module] = own.pop("tokens")
        kind = "embedding_" if "embedding_a" in own else ""
        if f"{kind}a" in own and f"{kind}b" in own:
            factors = own.pop(f"{kind}a"), own.pop(f"{kind}b")
            extras = (own.pop(role, None) for role in ("magnitude", "bias", "alpha"))
            adapter.layers[module] = Layer(*factors, bool(kind), *extras)
        unknown += [dotted(root, at).removeprefix(PEFT_PREFIX) for at, _ in own.values()]
    if unknown:
        raise UsageError(
            f"the adapter has keys that a merge would not use: {listed(unknown)}. They lack their "
            "other half, or belong to a kind of adapter that graftd cannot merge"
        )
    if not adapter.layers:
        raise UsageError(f"{file} holds no LoRA weights")
    if empty := [k for k, (_, t) in tensors.items() if not t.count and ".original_mod" not in k]:
        raise FormatError(
            f"the adapter holds no values for {listed(empty)}. A save under ZeRO-3 or FSDP does "
            "that unless it first gathers the weights"
        )
    for module, layer in adapter.layers.items():
        a, b = list(layer.a[1].shape), list(layer.b[1].shape)
        if len(a) < 2 or b[1:2] != a[:1] or any(size != 1 for size in b[2:]):
            raise FormatError(f"the factors of {module} are {a} and {b}, which have no product")
    return adapter
