"""OmegaConf's configs, shown as the dicts and lists that they stand for.

A pickled DictConfig has its entries in `_content`, each wrapped in a node with `_val`, `_metadata`
and `_parent`. Those attributes stay, hidden, so an edit made through their paths still holds.
"""

from msgspec.structs import asdict, replace

from graftd_daemon.core import tree
from graftd_daemon.core.construction import Construction
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, from_python, nested, sequence
from graftd_daemon.core.tree.children import updated
from graftd_daemon.core.tree.equality import is_identical
from graftd_daemon.core.tree.node import Node, Slot, is_kind
from graftd_daemon.core.values import Container, Reference, Symbol, new_dict

CLASSES = {"dict": "omegaconf.dictconfig.DictConfig", "list": "omegaconf.listconfig.ListConfig"}
_ANY = Node(Symbol("typing", "Any"))
_ATTRIBUTE = Slot("attribute")


class ConfigRecipe(Construction, frozen=True, tag="ConfigRecipe"):
    """How a config is pickled, and its `_content` as it was read, which shows what was edited."""

    content: Node | None = None


def _class_of(node: Node) -> str:
    return node.value.type_name if isinstance(node.value, Container) else ""


def is_shown(node: Node) -> bool:
    return isinstance(node.value, Container) and isinstance(node.value.recipe, ConfigRecipe)


def _with_children(node: Node, new: dict[str, Node | None]) -> Node:
    changed = {name: child for name, child in new.items() if child is not node.children[name]}
    return replace(node, children=updated(node.children, changed)) if changed else node


def _items(container: Node) -> dict[str, Node]:
    entries = tree.entries(container)
    return {keys.key_text(at, node): node for at, node in entries if not node.slot.hidden}


def _unwrapped(item: Node) -> Node:
    """The value that one of a config's nodes stands for."""
    if not _class_of(item).startswith("omegaconf."):
        return item  # version 1 kept plain values
    content = item.children.get("_content")
    if content and content.is_leaf:  # None or `???` in place of a config
        return content
    return item.children.get("_val") or shown(item)


def shown(node: Node) -> Node:
    """A tree with each config in it as a dict or a list."""
    value, content = node.value, node.children.get("_content")
    kind = content.value.kind if content and isinstance(content.value, Container) else ""
    if not (content and isinstance(value, Container) and CLASSES.get(kind) == value.type_name):
        return _with_children(node, {name: shown(child) for name, child in node.children.items()})
    if not isinstance(value.recipe, Construction) or not is_kind(node, "object"):
        return node
    items = _items(content).items()
    entries = [nested(name, _unwrapped(item), Slot(key=item.slot.key)) for name, item in items]
    entries += [
        nested(n, part, replace(part.slot, hidden=True)) for n, part in node.children.items()
    ]
    recipe = ConfigRecipe(**asdict(value.recipe), content=content)
    new = build(replace(value, kind=kind, recipe=recipe), entries)
    return replace(node, value=new.value, children=new.children)


def _with_fields(node: Node, **fields: Node) -> Node:
    """An object of its own, with these attributes in place of those that it has."""
    assert isinstance(node.value, Container)
    old = {name: child for name, child in node.children.items() if name not in fields}
    entries = [nested(name, child, child.slot) for name, child in old.items()]
    entries += [nested(name, child, _ATTRIBUTE) for name, child in fields.items()]
    return build(node.value, entries)


def _metadata(old: Node, **fields: Node) -> Node:
    assert isinstance(old.value, Container)
    return _with_fields(replace(old, value=replace(old.value, identity=fresh())), **fields)


def _new_node(value: Node, parent_metadata: Node) -> Node:
    """Wrap a plain value as OmegaConf does when it is assigned to a config without a schema."""
    kind = "dict" if value.value is None else getattr(value.value, "kind", "")
    kind = "list" if kind == "tuple" else kind
    name = CLASSES.get(kind, "omegaconf.nodes.AnyNode")
    metadata = _metadata(
        parent_metadata,
        ref_type=_ANY,
        object_type=Node(Symbol("builtins", kind)) if kind in CLASSES else from_python(None),
        optional=from_python(True),
        flags=from_python({}),
        flags_root=from_python(False),
        key_type=Node(Symbol("builtins", "int")) if kind == "list" else _ANY,
        element_type=_ANY,
    )
    recipe = Construction("newobj", Symbol(*name.rsplit(".", 1)), has_state=True)
    empty = Node(Container("object", fresh(), None, name, recipe))
    node = _with_fields(empty, _metadata=metadata)
    if kind not in CLASSES:
        return _with_fields(node, _val=value)
    items = {name: (item, _wrapped(item, None, metadata)) for name, item in _items(value).items()}
    return _with_content(node, kind, items)


def _wrapped(value: Node, old: Node | None, parent_metadata: Node) -> Node:
    if _class_of(value).startswith("omegaconf."):
        return stored(value)
    if old and "_val" in old.children and value.is_leaf:
        return _with_fields(old, _val=value)
    return _new_node(value, parent_metadata)


def _with_content(config: Node, kind: str, items: dict[str, tuple[Node, Node]]) -> Node:
    """A config with these items, each as shown and as stored. They learn their key and parent."""
    assert isinstance(config.value, Container)
    entries: list[Entry] = []
    nodes = []
    for number, (name, (item, node)) in enumerate(items.items()):
        if is_kind(metadata := node.children.get("_metadata"), "object") and metadata:
            key = from_python(number) if kind == "list" else item.slot.key or from_python(name)
            parent = Node(Reference(config.value.identity))
            node = _with_fields(node, _metadata=_metadata(metadata, key=key), _parent=parent)
        nodes.append(node)
        entries.append(nested(name, node, Slot(key=item.slot.key)))
    if kind == "list":
        return _with_fields(config, _content=sequence(Container("list", fresh()), nodes))
    return _with_fields(config, _content=build(new_dict(None), entries))


def stored(node: Node) -> Node:
    """A tree with each config in it as the object that is pickled."""
    value = node.value
    if not (isinstance(value, Container) and isinstance(value.recipe, ConfigRecipe)):
        return _with_children(node, {name: stored(child) for name, child in node.children.items()})
    parts = {name: child for name, child in node.children.items() if child.slot.hidden}
    own = {keys.key_text((name,), part): part for name, part in parts.items()}
    fields = {n: v for n, v in asdict(value.recipe).items() if n != "content"}
    config = Node(replace(value, kind="object", recipe=Construction(**fields)), own)
    original = _items(value.recipe.content or Node(None))
    inner = _items(own["_content"]) if "_content" in own else original
    metadata = own.get("_metadata") or Node(new_dict())
    items, visible = {}, _items(node)
    for name, item in visible.items():
        if name not in original or not is_identical(item, _unwrapped(original[name])):
            items[name] = item, _wrapped(item, inner.get(name), metadata)
        elif name in inner:
            items[name] = item, inner[name]
    items |= {n: (item, item) for n, item in inner.items() if n not in original | visible}
    if [each for _, each in items.values()] != list(inner.values()) or "_content" not in own:
        config = _with_content(config, value.kind, items)
    return replace(node, value=config.value, children=config.children)
