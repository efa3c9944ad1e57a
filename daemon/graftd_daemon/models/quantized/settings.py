"""What a model's config and metadata say about how it is quantized."""

from typing import Any, NamedTuple

from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_daemon.models.anatomy import CONFIG
from graftd_protocol.paths import Path

METADATA = "__metadata__"
WIDE_FLOATS = ("bfloat16", "float16", "float32", "float64")
PLACES = (
    (CONFIG, "quantization_config"),
    (CONFIG, "text_config", "quantization_config"),
    (CONFIG, "compression_config"),
)
FLOAT8_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "modelopt")
_KNOWN = (*FLOAT8_METHODS, "gptq", "awq", "compressed-tensors", "bitsandbytes", "mxfp4", "torchao")


class Settings(NamedTuple):
    method: str = ""  # with its variant, if that is one which graftd does not know
    config: dict[str, Any] = {}  # noqa: RUF012
    dtype: str = ""
    metadata: Node | None = None

    @property
    def is_unknown(self) -> bool:
        return bool(self.method) and self.method not in _KNOWN

    def note(self, key: str) -> str | None:
        """An entry of the file's metadata."""
        return _text(self.metadata, (key,)) if self.metadata else None


def _text(node: Node, path: Path) -> str | None:
    found = tree.find(node, path)
    value = found.value.value if found and isinstance(found.value, Scalar) else None
    return value if isinstance(value, str) else None


def config_of(model: Node) -> tuple[Path, dict[str, Any]] | None:
    """A model's `quantization_config`, and where it is."""
    for place in PLACES:
        if (node := tree.find(model, place)) and node.is_directory:
            try:
                config = keys.to_python(node)
            except keys.NotLiteralError:
                return place, {"quant_method": "unreadable"}
            if config and isinstance(config, dict):
                return place, config
    return None


def _method(config: dict[str, Any]) -> str:
    is_bnb = config.get("load_in_8bit") or config.get("load_in_4bit")
    method = str(config.get("quant_method") or ("bitsandbytes" if is_bnb else "unnamed")).lower()
    variant = ""
    if method == "gptq":
        layout = "marlin" if config.get("is_marlin_format") else gptq_format(config)
        variant = "" if layout in ("gptq", "gptq_v2") else layout
    elif method == "awq":
        layouts = {str(config.get(key) or "gemm").lower() for key in ("version", "format")}
        variant = "llm-awq" if config.get("backend") == "llm-awq" else "".join(layouts - {"gemm"})
    elif method == "compressed-tensors" and config.get("transform_config"):
        variant = "with transforms"
    return f"{method} {variant}".strip()


def gptq_format(config: dict[str, Any]) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def settings_at(node: Node, outer: Settings) -> Settings:
    """The settings that hold in a directory: its own, or else those of the one above."""
    if METADATA in node.children:
        outer = outer._replace(metadata=node.children[METADATA])
    if CONFIG not in node.children:
        return outer
    named = (_text(node, (CONFIG, key)) for key in ("dtype", "torch_dtype"))
    dtype = dtypes.canonical(next(filter(None, named), ""))
    found = config_of(node)
    method, config = (_method(found[1]), found[1]) if found else ("", {})
    return Settings(method, config, dtype if dtype in WIDE_FLOATS else "", outer.metadata)
