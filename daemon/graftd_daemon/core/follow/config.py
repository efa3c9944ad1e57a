"""A Hugging Face config follows the weights: layer counts, vocabulary, ties and dtype."""

from collections.abc import Callable, Iterator
from typing import Any

from graftd_daemon.core import dtypes, keys, task, tree
from graftd_daemon.core.building import from_python
from graftd_daemon.core.changes import Change, Put, Rewrite, tensor_at
from graftd_daemon.core.display import brief
from graftd_daemon.core.follow import anatomy
from graftd_daemon.core.follow.anatomy import CONFIG
from graftd_daemon.core.follow.trail import Trail
from graftd_daemon.core.ordering import is_number
from graftd_daemon.core.shaping import Resize, Shaping
from graftd_daemon.core.tensors import AnyTensor, Tensor
from graftd_daemon.core.tree import Node
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Config = dict[str, Any]
Setting = tuple[Path, object]

_POSITION_TABLES = ("wpe", "position_embeddings")
_OFFSET_POSITION_TABLES = ("embed_positions",)  # OPT and BART keep two more rows
_CLASSIFIERS = ("classifier", "score")
_POSITION_COUNTS = ("n_positions", "max_position_embeddings")
# Lists that may happen to be as long as the model is deep.
_NOT_PER_LAYER = ("architectures", "token", "conv_", "label", "image", "out_", "stage_", "rope_s")
_LAYER_NUMBERS = ("mlp_only_layers", "cross_attention_layers")


def _section(config: Config, path: Path) -> tuple[Path, Config]:
    """The part of a multimodal config that describes the tensor or stack at `path`."""
    text = "/".join(path)
    is_visual = "vision" in text or "visual" in text
    name = "vision_config" if is_visual else "audio_config" if "audio" in text else "text_config"
    return ((name,), config[name]) if isinstance(config.get(name), dict) else ((), config)


def _layers(root: Node, stack: Path) -> list[int]:
    node = tree.find(root, stack)
    return sorted(int(name) for name in node.children if is_number(name)) if node else []


def _touched_stacks(trail: Trail) -> list[Path]:
    stacks: dict[Path, None] = {}
    for path in trail.touched:
        depths = (n for n in range(1, len(path)) if path[n - 1] in anatomy.STACKS)
        if (depth := next((n for n in depths if is_number(path[n])), None)) is not None:
            stacks[path[:depth]] = None
    return list(stacks)


def _origins(trail: Trail, stack: Path) -> dict[int, int]:
    """The old number of each layer that has come from one of this stack, as a whole."""
    origins = {}
    for number in _layers(trail.before, stack):
        layer = (*stack, str(number))
        found = tree.tensors(tree.find(trail.before, layer) or Node(None), layer)
        places = [{h.path[: len(layer)] for h in trail.heirs(path)} for path, _ in found]
        for place in set.intersection(*filter(None, places)) if any(places) else ():
            if place[:-1] == stack and is_number(place[-1]):
                origins[int(place[-1])] = number
    return origins


def _inner_names(root: Node, stack: Path) -> set[str]:
    return {".".join(path[1:]) for path, _ in tree.tensors(tree.get(root, stack))}


def _count_names(section: Config, stack: Path) -> list[str]:
    for side, names in anatomy.SIDE_COUNTS.items():
        if side in stack and (own := [name for name in names if name in section]):
            return own + ["num_hidden_layers"] * (side == "encoder")  # an alias of the encoder's
    return list(anatomy.LAYER_COUNTS)


def _layer_settings(config: Config, trail: Trail, root: Node, stack: Path) -> Iterator[Setting]:
    old, new = _layers(trail.before, stack), _layers(root, stack)
    if not old or not new:
        return
    (prefix, section), count, origins = _section(config, stack), old[-1] + 1, _origins(trail, stack)
    if old == new and all(was == now for now, was in origins.items()):
        return
    names = [name for name in _count_names(section, stack) if section.get(name) == count]
    if names == ["num_layers"] and section.get("num_decoder_layers") is None:
        # T5 takes its decoder to be as deep as its encoder, unless it is told.
        if "decoder" in stack and _layers(
            root, tuple(n.replace("decoder", "encoder") for n in stack)
        ):
            names = ["num_decoder_layers"]
        elif "encoder" in stack and _layers(
            root, tuple(n.replace("encoder", "decoder") for n in stack)
        ):
            yield (*prefix, "num_decoder_layers"), count
    if not names:
        task.notice(
            f"the config is left as it is: it does not count {count} layers in any usual way"
        )
        return
    if gaps := [str(number) for number in range(new[-1]) if number not in new]:
        task.notice(
            f"{paths.spell(stack)} now lacks {listed(gaps)}, so the model will not load as it is; "
            "`rm --renumber` closes the gaps that it makes"
        )
    yield from (((*prefix, name), new[-1] + 1) for name in names)
    sources = [origins.get(number, min(number, count - 1)) for number in range(new[-1] + 1)]
    if type(dense := section.get("first_k_dense_replace")) is int:
        yield (*prefix, "first_k_dense_replace"), sum(source < dense for source in sources)
    if lost := _inner_names(trail.before, stack) - _inner_names(root, stack):
        task.notice(f"no layer has {listed(sorted(lost))} any more, and the model may need it")
    for name, value in section.items():
        if not isinstance(value, list) or any(word in name for word in _NOT_PER_LAYER):
            continue
        if name in _LAYER_NUMBERS:
            yield (*prefix, name), [now for now, was in enumerate(sources) if was in value]
        elif len(value) == count:
            yield (*prefix, name), [value[source] for source in sources]
            unknown = [str(number) for number in new if number not in origins]
            if unknown and any(item != value[0] for item in value):
                task.notice(f"check {name} in the config: layer {listed(unknown)} is new to it")
    if "attention_layers" in section and "attention_types" in section:  # GPT-Neo says it twice
        kinds = [section["attention_layers"][source] for source in sources]
        yield (*prefix, "attention_types"), [[kinds, 1]]


def _named(root: Node, modules: tuple[str, ...]) -> list[tuple[Path, AnyTensor]]:
    return [
        (path, tensor)
        for path, tensor in tree.tensors(root)
        if path[-1:] == ("weight",) and path[1:] and path[-2] in modules and len(tensor.shape) == 2
    ]


def _size_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    for modules, names, spare in (
        (anatomy.TOKEN_TABLES, ("vocab_size",), 0),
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
    if heads := [paths.spell(at) for at, t in _named(root, ("lm_head",)) if t.shape[0] != words]:
        task.notice(f"{listed(heads)} does not have {words:,} rows, so the model will not load")
    for name, value in section.items():
        if name.endswith("_token_id") and type(value) is int and value >= words:
            task.notice(f"the config's {name} is {value}, which is no longer a token; `set` it")


def _label_settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    """Labels are kept where the rows were added or dropped at the end."""
    is_resized = all(isinstance(change, Resize) for change in trail.changes)
    for path, old in _named(trail.before, _CLASSIFIERS):
        new, labels = tree.find(root, path), config.get("id2label")
        rows = (
            new.value.shape[0] if new and isinstance(new.value, Tensor) and new.value.shape else 0
        )
        labels = labels if isinstance(labels, dict) else {"0": "LABEL_0", "1": "LABEL_1"}
        if rows in (0, old.shape[0]) or len(labels) != old.shape[0]:
            continue
        kept = labels if is_resized else {}
        names = [kept.get(str(number), f"LABEL_{number}") for number in range(rows)]
        yield ("id2label",), {str(number): name for number, name in enumerate(names)}
        yield ("label2id",), {str(name): number for number, name in enumerate(names)}
        yield from [(("num_labels",), rows)] * ("num_labels" in config)


def _is_tied(root: Node) -> bool | None:
    """None if no head is stored, as in the file of a tied model."""
    tables = {tensor.tie for _, tensor in _named(root, anatomy.TOKEN_TABLES)}
    heads = _named(root, anatomy.HEADS)
    return any(tensor.tie in tables for _, tensor in heads) if heads and tables else None


def _settings(config: Config, trail: Trail, root: Node) -> Iterator[Setting]:
    for stack in _touched_stacks(trail):
        yield from _layer_settings(config, trail, root, stack)
    modules = {name for path in trail.touched for name in path[-2:]}
    if modules & {*_CLASSIFIERS}:
        yield from _label_settings(config, trail, root)
    if modules & {
        *anatomy.TOKEN_TABLES,
        *anatomy.HEADS,
        *_POSITION_TABLES,
        *_OFFSET_POSITION_TABLES,
    }:
        yield from _size_settings(config, trail, root)
        if (tied := _is_tied(root)) not in (None, _is_tied(trail.before)):
            yield ("tie_word_embeddings",), tied
            prefix, section = _section(config, ())
            if "tie_word_embeddings" in section:
                yield (*prefix, "tie_word_embeddings"), tied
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


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    node = root.children.get(CONFIG)
    if node is None or node is not trail.before.children.get(CONFIG):
        return
    try:
        config = keys.to_python(node)
    except keys.NotLiteralError:
        return
    said = []
    for path, value in updates(config, trail, root).items() if isinstance(config, dict) else ():
        new = from_python(value, separator=None)
        apply(Put((((CONFIG, *path), new),), brief(new, 60)))
        said.append(f"{'.'.join(path)} = {brief(new, 60)}")
    if said:
        task.notice(f"the config follows: {paths.printable(', '.join(said))}")
