"""What a Hugging Face config says of the weights, going by its settings' usual names."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import Rewrite, tensor_at
from graftd_daemon.core.edits.graft import Graft
from graftd_daemon.core.edits.reorder import is_number, peers
from graftd_daemon.core.edits.reshape import Resize, Shaping, Slice
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, attention_heads, layer_stacks, routers
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import layer_settings, tied_heads
from graftd_daemon.models.layer_stacks import Restack
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Config = dict[str, Any]
Setting = tuple[Path, object]

_POSITION_TABLES = ("wpe", "position_embeddings", "position_embedding")
_TYPE_TABLES = ("token_type_embeddings",)
_OFFSET_POSITION_TABLES = ("embed_positions",)  # OPT and BART keep two more rows
_CLASSIFIERS = ("classifier", "score", "fc", "head")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
POSITION_COUNTS = ("n_positions", "max_position_embeddings")


def config_in(root: Node) -> Config | None:
    try:
        config = keys.to_python(root.children[CONFIG]) if CONFIG in root.children else None
    except keys.NotLiteralError:
        return None
    return config if isinstance(config, dict) else None


def section_for(config: Config, path: Path) -> tuple[Path, Config]:
    """Find the part of a multimodal config that describes the tensor or stack at `path`."""
    text = "/".join(path)
    is_visual = "vision" in text or "visual" in text
    name = "vision_config" if is_visual else "audio_config" if "audio" in text else "text_config"
    return ((name,), config[name]) if isinstance(config.get(name), dict) else ((), config)


def _inner_names(root: Node, stack: Path) -> set[str]:
    return {".".join(path[1:]) for path, _ in tree.tensors(tree.get(root, stack))}


def _count_names(section: Config, stack: Path) -> list[str]:
    for side, names in anatomy.SIDE_COUNTS.items():
        if side in stack and (own := [name for name in names if name in section]):
            return [*own, "num_hidden_layers"] if side == "encoder" else own  # that is an alias
    return list(anatomy.LAYER_COUNTS)


def stack_settings(config: Config, trail: Trail, root: Node, change: Restack) -> Iterator[Setting]:
    """List the settings that count a stack, or speak of its layers, with their new values."""
    stack, count = change.stack, change.old_count
    prefix, section = section_for(config, stack)
    names = [name for name in _count_names(section, stack) if section.get(name) == count]
    if names == ["num_layers"] and section.get("num_decoder_layers") is None:
        # T5 takes its decoder to be as deep as its encoder, unless it is told.
        if "decoder" in stack and layer_stacks.layers(
            root, tuple(n.replace("decoder", "encoder") for n in stack)
        ):
            names = ["num_decoder_layers"]
        elif "encoder" in stack and layer_stacks.layers(
            root, tuple(n.replace("encoder", "decoder") for n in stack)
        ):
            yield (*prefix, "num_decoder_layers"), count
    if not names:
        return
    yield from (((*prefix, name), change.count) for name in names)
    saved = section_for(config_in(trail.saved) or {}, stack)[1]
    if lost := _inner_names(trail.before, stack) - _inner_names(root, stack):
        progress.warn(f"no layer has {listed(sorted(lost))} any more, and the model may need it")
    for name, value in layer_settings.usual(section, count, change.sources).items():
        is_aligned = isinstance(value, list) and len(value) == change.count
        if is_aligned and change.strangers and len(section[name]) == count:
            value = change.rearranged(f"the config's {name}", section[name], saved.get(name))
        yield (*prefix, name), value


def _named(root: Node, modules: tuple[str, ...]) -> list[tuple[Path, AnyTensor]]:
    return [
        (path, tensor)
        for path, tensor in tree.tensors(root)
        if path[-1:] == ("weight",) and path[1:] and path[-2] in modules and len(tensor.shape) == 2
    ]


def _size_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    has_table = bool(_named(root, anatomy.TOKEN_TABLES))
    for modules, names, spare in (
        (anatomy.TOKEN_TABLES, ("vocab_size",), 0),
        (() if has_table else ("lm_head",), ("vocab_size",), 0),  # as in speech models
        (_TYPE_TABLES, ("type_vocab_size",), 0),
        (_POSITION_TABLES, POSITION_COUNTS, 0),
        (_OFFSET_POSITION_TABLES, POSITION_COUNTS, 2),
    ):
        for path, old in _named(trail.before, modules):
            prefix, section = section_for(config, path)
            if tree.find(root, path) and trail.new_path(path) == path:
                rows = tensor_at(root, path).shape[:1]
                for name in names if rows and rows != old.shape[:1] else ():
                    for at, part in {prefix: section, (): config}.items():
                        if part.get(name) == old.shape[0] - spare:
                            yield (*at, name), rows[0] - spare
                            if name == "vocab_size":
                                _notice_misfits(part, root, rows[0])


def _notice_misfits(section: Config, root: Node, words: int) -> None:
    if odd := [paths.spell(at) for at, t in _named(root, ("lm_head",)) if t.shape[0] != words]:
        progress.warn(f"{listed(odd)} does not have {words:,} rows, so the model will not load")
    for name, value in section.items():
        if name.endswith("_token_id") and type(value) is int and value >= words:
            progress.warn(f"the config's {name} is {value}, which is no longer a token; `set` it")


def labels_in(config: Config) -> tuple[str, ...]:
    """The name of each class, unless the config has only placeholders."""
    labels = config.get("id2label")
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        return ()
    names = tuple(str(labels[str(number)]) for number in range(len(labels)))
    return names if any(name != f"LABEL_{n}" for n, name in enumerate(names)) else ()


def _is_classifier(path: Path, tensor: AnyTensor) -> bool:
    *_, outer, module, name = ("", "", "", *(name for name in path if not is_number(name)))
    is_named = module in _CLASSIFIERS or (outer, module) == ("classifier", "out_proj")
    return is_named and name == "weight" and len(tensor.shape) == 2


def _labelled(config: Config, names: Sequence[object]) -> Iterator[Setting]:
    yield ("id2label",), {str(number): name for number, name in enumerate(names)}
    yield ("label2id",), {str(name): number for number, name in enumerate(names)}
    if "num_labels" in config:
        yield ("num_labels",), len(names)


def _grafted_labels(config: Config, trail: Trail) -> Iterator[Setting]:
    """List the labels that a classifier had in the checkpoint that it comes from."""
    for graft in (c for c in trail.changes if isinstance(c, Graft) and c.labels):
        found = (each for at, node in graft.values for each in tree.tensors(node, at))
        if any(_is_classifier(at, t) and t.shape[0] == len(graft.labels) for at, t in found):
            yield from _labelled(config, graft.labels)


def _label_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    """List a classifier's labels. Each stays with its row, through a `resize` or a `slice`."""
    is_resized = all(isinstance(change, Resize) for change in trail.changes)
    slices = {at: c for c in trail.changes if isinstance(c, Slice) for at in c.targets}
    changed = {path: (old, new) for path, old, new in trail.reshaped(root)}
    changed |= {at: (tensor_at(trail.before, at), tensor_at(root, at)) for at in slices}
    for path, (old, new) in changed.items():
        if not _is_classifier(path, new):
            continue
        rows, kept = new.shape[0], slices[path].kept(old.shape) if path in slices else None
        sources = kept[0] if kept else list(range(rows))
        if rows in old.shape[:1] and sources == list(range(rows)):
            continue
        if config.get("num_classes") == old.shape[0]:  # timm's
            yield ("num_classes",), rows
            continue
        labels = config.get("id2label")
        labels = labels if isinstance(labels, dict) else {"0": "LABEL_0", "1": "LABEL_1"}
        if (len(labels),) != old.shape[:1]:
            continue
        known = labels if is_resized or kept else {}
        names = [known.get(str(source), f"LABEL_{n}") for n, source in enumerate(sources)]
        yield from _labelled(config, names)


def _once_per_stack(modules: Iterable[Path]) -> list[Path]:
    return list({tuple(n for n in at if not is_number(n)): at for at in modules}.values())


def _expert_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    reached = (at for at in trail.touched if routers.EXPERTS in at[-2:-1])
    for experts in _once_per_stack({at[:-1] for at in reached}):
        prefix, section = section_for(config, experts)
        old, new = routers.count_of(trail.before, experts), routers.count_of(root, experts)
        groups, is_cut = section.get("n_group"), any(isinstance(c, Slice) for c in trail.changes)
        if old == new and is_cut and type(groups) is int and groups > 1:
            progress.warn(f"n_group is {groups}: an expert's place decides which group it is in")
        if None in (old, new) or old == new or not (count := routers.common_count(root, experts)):
            continue
        yield from (((*prefix, name), count) for name in _EXPERT_COUNTS if name in section)
        if type(chosen := section.get("num_experts_per_tok")) is int and chosen > count:
            progress.warn(f"each token went to {chosen} experts, and now goes to all {count}")
            yield (*prefix, "num_experts_per_tok"), count
        if type(groups) is int and groups > 1:
            progress.warn(f"n_group is still {groups}: keep as many experts, 2 or more, from each")


def _head_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    """List the numbers of heads, once every layer of a stack has kept as many."""
    cut = (at for c in trail.changes if isinstance(c, Slice) and c.follows_from for at in c.targets)
    for path in _once_per_stack({at[:-2] for at in cut}):
        prefix, section = section_for(config, path)
        size = attention_heads.head_size(section)
        if not size or not attention_heads.attention_at(root, path):
            continue
        layers = (attention_heads.attention_at(root, at) for at in peers(root, path))
        counts = {(own.query_rows // size, own.key_rows // size) for own in layers if own}
        if len(counts) == 1 and "num_attention_heads" in section:
            [(heads, groups)] = counts
            yield (*prefix, "num_attention_heads"), heads
            if heads != section["num_attention_heads"]:
                yield (*prefix, "head_dim"), size
            if "num_key_value_heads" in section:
                yield (*prefix, "num_key_value_heads"), groups


def _is_tied(root: Node) -> bool | None:
    """Whether the head is tied to the token table, or None if no head is stored."""
    tables = {tensor.tie for _, tensor in _named(root, anatomy.TOKEN_TABLES)}
    found = _named(root, anatomy.HEADS)
    return any(tensor.tie in tables for _, tensor in found) if found and tables else None


def _tie_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    if (tied := _is_tied(root)) in (None, _is_tied(trail.before)):
        return
    if not tied_heads.ties_only_the_head(config, trail.before):
        if config.get("tie_word_embeddings", True) != tied:
            progress.warn(
                "the config's tie_word_embeddings is left as it is, since in this model it may do "
                "more than tie the head; check that your loader keeps the head as it is stored"
            )
        return
    yield ("tie_word_embeddings",), tied
    prefix, section = section_for(config, ())
    if "tie_word_embeddings" in section:
        yield (*prefix, "tie_word_embeddings"), tied


def tensor_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    """List the settings that an edit reaches: sizes, labels, ties and dtype."""
    yield from _expert_settings(config, trail, root)
    yield from _head_settings(config, trail, root)
    modules = {name for path in trail.touched for name in path[-3:]}
    if modules & {*_CLASSIFIERS}:
        yield from _label_settings(config, trail, root)
    yield from _grafted_labels(config, trail)
    tables = *anatomy.TOKEN_TABLES, *_TYPE_TABLES, *_POSITION_TABLES, *_OFFSET_POSITION_TABLES
    if modules & {*tables, *anatomy.HEADS}:
        yield from _size_settings(config, trail, root)
        yield from _tie_settings(config, trail, root)
    if any(isinstance(c, Rewrite) and not isinstance(c, Shaping) for c in trail.changes):
        old, new = (
            {t.dtype for _, t in tree.tensors(top)} & dtypes.FLOATS for top in (trail.before, root)
        )
        if old != new and len(new) == 1 and new.isdisjoint(dtypes.FLOAT8):
            parts = {(): config} | {(k,): v for k, v in config.items() if isinstance(v, dict)}
            for at, part in parts.items():
                for name in part.keys() & {"dtype", "torch_dtype"}:
                    yield (*at, name), min(new)


def updates(config: Config, trail: Trail, root: Node) -> dict[Path, object]:
    """Find the settings that an edit has outdated, without asking transformers."""
    found = dict(tensor_settings(config, trail, root))
    for change in layer_stacks.restacked(trail, root):
        if change.count == change.old_count:
            progress.warn("the config may tell layers apart by number; open the folder to check")
        found |= stack_settings(config, trail, root, change)
    return {
        path: value for path, value in found.items() if layer_settings.at(config, path) != value
    }
