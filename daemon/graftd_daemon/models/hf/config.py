"""A Hugging Face config follows the weights: layer counts, vocabulary, ties and dtype."""

from collections.abc import Callable, Iterator
from typing import Any

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import Change, Put, Rewrite, tensor_at
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.edits.reshape import Resize, Shaping
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, layer_stacks
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import tied_heads
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Config = dict[str, Any]
Setting = tuple[Path, object]

_POSITION_TABLES = ("wpe", "position_embeddings", "position_embedding")
_TYPE_TABLES = ("token_type_embeddings",)
_OFFSET_POSITION_TABLES = ("embed_positions",)  # OPT and BART keep two more rows
_CLASSIFIERS = ("classifier", "score", "fc", "head")
_POSITION_COUNTS = ("n_positions", "max_position_embeddings")
# Lists that may happen to be as long as the model is deep.
_NOT_PER_LAYER = ("architectures", "token", "conv_", "label", "image", "out_", "stage_", "rope_s")
_LAYER_NUMBERS = ("mlp_only_layers", "cross_attention_layers")


def config_in(root: Node) -> Config | None:
    try:
        config = keys.to_python(root.children[CONFIG]) if CONFIG in root.children else None
    except keys.NotLiteralError:
        return None
    return config if isinstance(config, dict) else None


def _section(config: Config, path: Path) -> tuple[Path, Config]:
    """The part of a multimodal config that describes the tensor or stack at `path`."""
    text = "/".join(path)
    is_visual = "vision" in text or "visual" in text
    name = "vision_config" if is_visual else "audio_config" if "audio" in text else "text_config"
    return ((name,), config[name]) if isinstance(config.get(name), dict) else ((), config)


def _inner_names(root: Node, stack: Path) -> set[str]:
    return {".".join(path[1:]) for path, _ in tree.tensors(tree.get(root, stack))}


def _count_names(section: Config, stack: Path) -> list[str]:
    for side, names in anatomy.SIDE_COUNTS.items():
        if side in stack and (own := [name for name in names if name in section]):
            return own + ["num_hidden_layers"] * (side == "encoder")  # an alias of the encoder's
    return list(anatomy.LAYER_COUNTS)


def _layer_settings(config: Config, trail: Trail, root: Node, stack: Path) -> Iterator[Setting]:
    change = layer_stacks.Restack(trail, root, stack)
    if not change.has_changed:
        return
    (prefix, section), count, sources = _section(config, stack), change.old_count, change.sources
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
        progress.warn(
            f"the config is left as it is: it does not count {count} layers in any usual way"
        )
        return
    change.notice_gaps()
    yield from (((*prefix, name), change.count) for name in names)
    saved = _section(config_in(trail.saved) or {}, stack)[1]
    if type(dense := section.get("first_k_dense_replace")) is int:
        yield (*prefix, "first_k_dense_replace"), sum(source < dense for source in sources)
    if lost := _inner_names(trail.before, stack) - _inner_names(root, stack):
        progress.warn(f"no layer has {listed(sorted(lost))} any more, and the model may need it")
    for name, value in section.items():
        if not isinstance(value, list) or any(word in name for word in _NOT_PER_LAYER):
            continue
        if name in _LAYER_NUMBERS:
            yield (*prefix, name), [now for now, was in enumerate(sources) if was in value]
        elif len(value) == count:
            yield (*prefix, name), change.rearranged(f"the config's {name}", value, saved.get(name))
    if "attention_layers" in section and "attention_types" in section:  # GPT-Neo says it twice
        kinds = change.rearranged(
            "the config's attention_layers",
            section["attention_layers"],
            saved.get("attention_layers"),
        )
        yield (*prefix, "attention_types"), [[kinds, 1]]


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
        (_POSITION_TABLES, _POSITION_COUNTS, 0),
        (_OFFSET_POSITION_TABLES, _POSITION_COUNTS, 2),
    ):
        for path, old in _named(trail.before, modules):
            prefix, section = _section(config, path)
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


def _label_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    """Labels are kept where the rows were added or dropped at the end."""
    is_resized = all(isinstance(change, Resize) for change in trail.changes)
    for path, old, new in trail.reshaped(root):
        *_, module, name = ("", "", *(name for name in path if not is_number(name)))
        is_classifier = module in _CLASSIFIERS and name == "weight" and len(new.shape) == 2
        if not is_classifier or (rows := new.shape[0]) in old.shape[:1]:
            continue
        if config.get("num_classes") == old.shape[0]:  # timm's
            yield ("num_classes",), rows
            continue
        labels = config.get("id2label")
        labels = labels if isinstance(labels, dict) else {"0": "LABEL_0", "1": "LABEL_1"}
        if (len(labels),) != old.shape[:1]:
            continue
        kept = labels if is_resized else {}
        names = [kept.get(str(number), f"LABEL_{number}") for number in range(rows)]
        yield ("id2label",), {str(number): name for number, name in enumerate(names)}
        yield ("label2id",), {str(name): number for number, name in enumerate(names)}
        yield from [(("num_labels",), rows)] * ("num_labels" in config)


def _is_tied(root: Node) -> bool | None:
    """None if no head is stored, as in the file of a tied model."""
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
    prefix, section = _section(config, ())
    if "tie_word_embeddings" in section:
        yield (*prefix, "tie_word_embeddings"), tied


def _settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    for stack in layer_stacks.touched(trail):
        yield from _layer_settings(config, trail, root, stack)
    modules = {name for path in trail.touched for name in path[-3:]}
    if modules & {*_CLASSIFIERS}:
        yield from _label_settings(config, trail, root)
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
    found = dict(_settings(config, trail, root))
    return {
        path: value
        for path, value in found.items()
        if (config[path[0]] if path[1:] else config).get(path[-1]) != value
    }


def _notice_unfollowed(config: Config, path: Path, old: AnyTensor, new: AnyTensor) -> None:
    lost = [size for size in old.shape if size not in new.shape]
    section = _section(config, path)[1]
    names = [f"{k} = {v}" for k, v in section.items() if type(v) is int and v in lost]
    advice = f"; it has {listed(names, 4)}, which you may need to `set`" if names else ""
    progress.warn(
        f"the config is left as it is, though {paths.spell(path)} was {list(old.shape)} and is now "
        f"{list(new.shape)}{paths.printable(advice)}"
    )


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    node = root.children.get(CONFIG)
    if node is None or node is not trail.before.children.get(CONFIG):
        return
    config, said = config_in(root) or {}, []
    settings = updates(config, trail, root) if config else {}
    for path, value in settings.items():
        new = from_python(value, separator=None)
        apply(Put((((CONFIG, *path), new),), brief(new, 60)))
        said.append(f"{'.'.join(path)} = {brief(new, 60)}")
    if said:
        progress.notice(f"the config follows: {paths.printable(', '.join(said))}")
    elif config and (reshaped := trail.reshaped(root)):
        _notice_unfollowed(config, *reshaped[0])
