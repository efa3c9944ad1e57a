"""The JSON files of a model folder that are hidden entries of its tree."""

from typing import Any

from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.anatomy import CONFIG

GENERATION_CONFIG = "__generation_config__"
TOKENIZER_CONFIG = "__tokenizer_config__"
ADAPTER_CONFIG = "__adapter_config__"

FILES = {
    CONFIG: "config.json",
    GENERATION_CONFIG: "generation_config.json",
    TOKENIZER_CONFIG: "tokenizer_config.json",
    ADAPTER_CONFIG: "adapter_config.json",
}


def value_of(root: Node, entry: str) -> dict[str, Any] | None:
    """One of the entries as a dict, if the tree has it. Raises `keys.NotLiteralError`."""
    node = root.children.get(entry)
    value = keys.to_python(node) if node and node.slot.role == "annotation" else None
    return value if isinstance(value, dict) else None
