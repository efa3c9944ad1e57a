"""What the usual names in a model and in its config mean."""

import re

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Located, Node, is_kind
from graftd_daemon.core.values import Container
from graftd_protocol.paths import Path

CONFIG = "__config__"
STACKS = ("layers", "layer", "h", "blocks", "block", "resblocks", "blk")
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
TOKEN_TABLES = (
    "embed_tokens",
    "word_embeddings",
    "wte",
    "shared",
    "tok_embeddings",
    "embed_in",
    "token_embedding",
    "embeddings",
)
SIDE_COUNTS = {"decoder": ("decoder_layers", "num_decoder_layers"), "encoder": ("encoder_layers",)}
HEADS = ("lm_head", "embed_out", "proj_out", "output_projection", "decoder")
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
HYPERPARAMETERS = (
    *("hyper_parameters", "hyperparameters", "hparams", "args", "config", "cfg"),
    *("model_args", "model_config", "model_kwargs", "train_args", "ds_config"),
)

# The hidden entries of a Trainer's or Accelerate's folder, each with the files that may hold it.
# Accelerate numbers the optimizers and schedulers after the first.
TRAINER_STATE = "__trainer_state__"
TRAINING_FILES = {
    f"__{kind}{number}__": (f"{kind}{number}.pt", f"{kind}{number}.bin")
    for kind in ("optimizer", "scheduler")
    for number in ("", *(f"_{n}" for n in range(1, 8)))
} | {TRAINER_STATE: ("trainer_state.json",)}
TRAINING_NAMES = frozenset(name for names in TRAINING_FILES.values() for name in names)
FOLDER_OPTIMIZERS = tuple(entry for entry in TRAINING_FILES if "optimizer" in entry)
LINK = "__link__"  # a hidden entry that names the parameters of an optimizer, or of a list

_SHADOW = re.compile(
    r"(?<![a-z])(ema|swa|avg|averaged?|best|teacher|target|shadow|current_model_state)(?![a-z])"
)
_NOT_A_MODEL = re.compile(r"mask|sched|scaler|rng|random|callbacks|loops")
_BOOKKEEPING = re.compile(
    r"callbacks|loops|masks_dict|(\w+_)?(sched(uler)?s?|scaler|rng|random)(_states?|_state_dict)?"
)

# The factors of an update, as PEFT, kohya, diffusers and LyCORIS name them.
_FACTOR = re.compile(r"(^|[._])(lora[._](embedding_)?([abAB]|down|up)|(hada|lokr)_w[12](_[ab])?)\b")
_OPTIMIZER_NAME = re.compile(r"/(opt_state|(\w+_)?optimizer(_weights)?|\.OPTIMIZER_SLOT)/(?=.)")

# A checkpoint's parts are few and near its top, so looking for them never walks a whole model.
_MOST_PARTS = 256
_DEEPEST_PART = 4


def is_optimizer(node: Node) -> bool:
    parts = node.children
    return is_kind(parts.get("state"), "dict") and is_kind(parts.get("param_groups"), "list")


def is_head(path: Path) -> bool:
    return not set(path[-2:-1]).isdisjoint(HEADS)


def is_token_table(path: Path) -> bool:
    return not set(path[-2:-1]).isdisjoint(TOKEN_TABLES)


def is_factor(path: Path) -> bool:
    return bool(_FACTOR.search(".".join(path)))


def is_bookkeeping(path: Path, node: Node) -> bool:
    """Whether a part of a checkpoint belongs to one run, and not to the model."""
    return is_optimizer(node) or bool(path and _BOOKKEEPING.fullmatch(path[-1]))


def optimizer_at(path: Path) -> Path | None:
    """The optimizer of optax, Keras or TensorFlow that a tensor is in, going by names alone."""
    text = "/" + "/".join(path) + "/"
    found = _OPTIMIZER_NAME.search(text) if "opt" in text.lower() else None
    return found and path[: found.string.count("/", 0, found.end()) - 1]


def training_parts(root: Node) -> list[Located]:
    """A folder's optimizers and schedulers."""
    entries = (entry for entry in TRAINING_FILES if entry != TRAINER_STATE)
    found = (((entry,), root.children[entry]) for entry in entries if entry in root.children)
    return [part for part in found if part[1].slot.hidden]


def parts_of(root: Node) -> list[Located]:
    """The containers near the top, without the insides of optimizers and pickled modules."""
    found: list[Located] = [((), root), *training_parts(root)]
    for path, node in found:
        is_closed = is_optimizer(node) or is_kind(node, "module")
        if not is_closed and len(path) < _DEEPEST_PART and len(node.children) <= _MOST_PARTS:
            found += [
                ((*path, name), child)
                for name, child in node.children.items()
                if isinstance(child.value, Container) and not child.slot.hidden
            ]
    return found


def weights_of(home: Path, node: Node) -> dict[Path, AnyTensor]:
    """The tensors of a state dict or of a pickled module, in the order of `parameters()`."""
    found: dict[Path, AnyTensor] = {}
    entries = [entry for entry in tree.entries(node) if not entry[1].slot.hidden]
    for relative, child in entries:
        if isinstance(child.value, Tensor | Encoded):
            found[home + relative] = child.value
    for relative, child in entries if is_kind(node, "module") else ():
        found |= weights_of(home + relative, child) if is_kind(child, "module") else {}
    return found


def models_in(root: Node) -> dict[Path, dict[Path, AnyTensor]]:
    """Every state dict and pickled module, with its tensors."""
    models = {
        path: weights_of(path, node)
        for path, node in parts_of(root)
        if is_kind(node, "dict", "module") and not _NOT_A_MODEL.search("/".join(path))
    }
    return {path: weights for path, weights in models.items() if weights}


def without_shadows(homes: list[Path]) -> list[Path]:
    """A running average of a model has its names and shapes, and is not what is trained."""
    return [home for home in homes if not _SHADOW.search("/".join(home).lower())] or homes


def home_of(root: Node, path: Path) -> Path:
    """The state dict, or the outermost pickled module, that holds a tensor."""
    home, holder = tree.owner(root, path)
    while home and is_kind(holder, "module") and is_kind(tree.owner(root, home)[1], "module"):
        home, holder = tree.owner(root, home)
    return home


def unwrapped(name: Path) -> Path:
    return (*(segment for segment in name[:-1] if segment not in WRAPPERS), *name[-1:])
