"""`Placement`: an adapter matched to the weights of a model, and how a PEFT adapter is matched."""

from collections.abc import Callable
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.models import anatomy
from graftd_daemon.models.adapters.adapter_keys import Adapter, Layer, Located
from graftd_daemon.models.adapters.base_model import BaseModel
from graftd_daemon.models.adapters.peft_config import Config, is_among
from graftd_daemon.models.hf.loaded_weights import Weight
from graftd_protocol.errors import FormatError, NotFoundError, UsageError
from graftd_protocol.units import counted, listed

_NESTED = ".base_layer"  # PEFT wraps a module once more for each parameter that it adapts


class Update(NamedTuple):
    name: str  # the adapter's name for the weight
    weight: Weight
    layer: Layer
    rank: int
    scale: float
    is_parameter: bool = False  # of `target_parameters`, so three axes are a stack of matrices


class Placement(NamedTuple):
    """All that an adapter does. The dicts are by stored key."""

    updates: list[Update]
    config: Config | None
    whole: dict[str, Located]
    trained_apart: set[str]  # of `whole`: copies that were trained, and so lost any tie
    tokens: dict[str, tuple[list[int], Located]]


def checked_update(
    name: str, weight: Weight, layer: Layer, config: Config, rank: int, scale: float, bare: bool
) -> Update:
    """Hold a layer against its config, which may be another adapter's or promise more."""
    count = weight.shape[0] if bare and len(weight.shape) == 3 else 1
    if layer.a[1].shape[0] != rank * count:
        each = f" for each of {count} matrices" if count > 1 else ""
        raise FormatError(
            f"the adapter's config gives {name} rank {rank}{each}, and its factors are "
            f"{list(layer.a[1].shape)} and {list(layer.b[1].shape)}"
        )
    if layer.alpha:
        raise FormatError(f"the adapter gives {name} an alpha both in a tensor and in its config")
    for setting, what, part in (
        ("use_dora", "magnitude vector", layer.magnitude),
        ("lora_bias", "bias", layer.bias),
    ):
        if bool(getattr(config, setting)) != bool(part):
            state, has = ("off", "a") if part else ("on", "no")
            raise FormatError(f"the adapter's {setting} is {state}, and {name} has {has} {what}")
    return Update(name, weight, layer, rank, scale, bare)


def _stem(module: str) -> str:
    return module.replace(_NESTED, "")


def weight_names(adapter: Adapter) -> list[str]:
    """The names of the weights that an adapter seems to mean, before its config is consulted."""
    modules = (*adapter.layers, *adapter.tokens)
    return [*(f"{_stem(module)}.weight" for module in modules), *adapter.whole]


def _rebased(
    modules: list[str], homes: dict[str, dict[str, Weight]], is_bare: bool, file: str
) -> tuple[str, str]:
    """Find the prefix to drop and the one to add, so that the adapter's modules are the base's."""
    first = modules[0]
    pieces = first.split(".")
    options = [("", "")] + [(".".join(pieces[:n]) + ".", "") for n in range(1, len(pieces))]
    options += [("", home.removesuffix(first)) for home in homes if home.endswith("." + first)]

    def found(option: tuple[str, str]) -> list[Weight | None]:
        owns = (homes.get(option[1] + name.removeprefix(option[0]), {}) for name in modules)
        return [next(iter(own.values()), None) if is_bare else own.get("weight") for own in owns]

    fitting = {tuple(weights): option for option in options[::-1] if all(weights := found(option))}
    if not fitting:
        best = max(map(found, options), key=lambda weights: sum(map(bool, weights)))
        lacking = [f"{name}.weight" for name, w in zip(modules, best, strict=True) if not w]
        heads = [name for name in lacking if anatomy.is_head(tuple(name.split(".")))]
        advice = f"; if it is tied, first `untie {heads[0]}`" if heads else ""
        raise NotFoundError(
            f"{file} adapts {listed(lacking)}, which this checkpoint does not have{advice}"
        )
    if ("", "") in fitting.values():
        return "", ""
    if len(fitting) > 1:
        raise UsageError(f"{file} fits in several places; choose one with --path")
    return next(iter(fitting.values()))


def _whole_key(name: str, base: BaseModel) -> str:
    """The stored key of a weight that an adapter replaces, whole or by rows."""
    if (weight := base.spellings.get(name)) is None:
        return name
    if weight.obstacle or weight.pieces[0].spans:
        raise UsageError(
            f"the adapter replaces {name}, which transformers rearranges as it loads "
            f"{listed([piece.key for piece in weight.pieces])}; graftd cannot store that"
        )
    return weight.pieces[0].key


def _warn_of_gaps(placement: Placement, config: Config, named: dict[str, Weight]) -> None:
    """Name what the config promises and the file lacks. `named` has the adapter's spelling."""
    held = {piece.key for update in placement.updates for piece in update.weight.pieces}
    held |= {*placement.whole, *placement.tokens}
    spare = {name: w for name, w in named.items() if all(p.key not in held for p in w.pieces)}
    matrices = [name for name, weight in spare.items() if len(weight.shape) > 1]
    modules = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
    lacking = config.targets(modules) if modules else []
    lacking += [name for name in matrices if is_among(name, config.target_parameters)]
    lacking += [name for name in spare if config.is_saved_whole(name)]
    if config.trainable_token_indices and not placement.tokens:
        lacking.append("trainable_token_indices")
    if lacking:
        progress.warn(
            f"the adapter is partial: its config names {listed(lacking)}, and its file has nothing "
            "for them"
        )


def _tokens(module: str, rows: Located, config: Config) -> tuple[list[int], Located]:
    indices, shape = config.token_indices(module), list(rows[1].shape)
    if shape[:1] != [len(indices)] or len(set(indices)) < len(indices) or min(indices) < 0:
        raise FormatError(
            f"the adapter has rows of {shape} for {module}, and its trainable_token_indices are "
            "not that many distinct tokens"
        )
    return indices, rows


def _own_tokens(
    adapter: Adapter, config: Config, find: Callable[[str], Weight | None]
) -> dict[str, tuple[list[int], Located]]:
    """Each table's trained rows, without the copy of them that PEFT saves for a tied weight."""
    found: dict[str, tuple[list[int], Located]] = {}
    for module in sorted(adapter.tokens, key=lambda name: find(f"{name}.weight") is None):
        weight, indices = find(f"{module}.weight"), config.token_indices(module)
        is_repeat = not indices or any(indices == own for own, _ in found.values())
        if not (is_repeat and len(adapter.tokens) > 1 and (weight is None or weight.is_tied)):
            found[f"{module}.weight"] = _tokens(module, adapter.tokens[module], config)
    return found


def place(adapter: Adapter, config: Config, base: BaseModel, file: str) -> Placement:
    """Match a PEFT adapter to a model, or say what does not fit."""
    if config.target_parameters and base.unknown:
        raise UsageError(
            "the adapter has target_parameters, and only the model's code says which they are: "
            + base.unknown
        )
    homes: dict[str, dict[str, Weight]] = {}
    for name, weight in (base.weights | base.spellings).items():  # in the model's order
        home, _, parameter = name.rpartition(".")
        homes.setdefault(home, {})[parameter] = weight
    stems = list(dict.fromkeys(map(_stem, adapter.layers)))
    try:
        drop, add = _rebased(stems, homes, bool(config.target_parameters), file)
    except NotFoundError as error:
        unasked = f". transformers may rename keys, but was not asked: {base.unknown}"
        raise NotFoundError(f"{error}{unasked if base.unknown else ''}") from None
    if drop or add:
        matched = counted(len(adapter.layers), "layer")
        progress.notice(f"the adapter's {matched} matched as {add or '-' + drop}*")

    def rebased(name: str) -> str:
        return add + name.removeprefix(drop)

    found = []
    for module, layer in adapter.layers.items():
        stem, own = _stem(module), homes[rebased(_stem(module))]
        bare = [name for name in own if is_among(f"{stem}.{name}", config.target_parameters)]
        parameters = bare or ["weight"]
        nest = [stem + _NESTED * depth for depth in reversed(range(len(parameters)))]
        if module not in nest or not adapter.layers.keys() >= {*nest} or parameters[0] not in own:
            raise FormatError(
                f"the adapter's factors for {stem} are not one pair each for {listed(parameters)}"
            )
        parameter = parameters[nest.index(module)]
        found.append((f"{stem}.{parameter}" if bare else stem, own[parameter], layer, bool(bare)))
    scales = config.ranks_and_scales([name for name, *_ in found])
    updates = [
        checked_update(name, weight, layer, config, rank, scale, is_bare)
        for (name, weight, layer, is_bare), (rank, scale) in zip(found, scales, strict=True)
    ]
    tokens = _own_tokens(adapter, config, lambda name: base.spellings.get(rebased(name)))
    tied = adapter.under_tokens - tokens.keys()
    keys = {name: _whole_key(rebased(name), base) for name in adapter.whole if name not in tied}
    placement = Placement(
        updates,
        config,
        {key: adapter.whole[name] for name, key in keys.items()},
        {k for n, k in keys.items() if config.is_saved_whole(n) and not config.ensure_weight_tying},
        {_whole_key(rebased(name), base): own for name, own in tokens.items()},
    )
    named = {drop + n.removeprefix(add): w for n, w in base.weights.items() if n.startswith(add)}
    _warn_of_gaps(placement, config, named)
    return placement
