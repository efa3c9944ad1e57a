"""Keys split into directories and join again, and every node can be named."""

import fnmatch

import pytest

from graftd_daemon.core import tree
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.build import build, from_python, leaf, nested
from graftd_daemon.core.tree.children import differing, updated
from graftd_daemon.core.values import Scalar, new_dict
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError
from support.trees import awkward_key, literal, seeded, state_dict


def _mapping(chance):
    return {awkward_key(chance): literal(chance, 2) for _ in range(12)}


@seeded
def test_a_literal_comes_back_with_its_keys_in_order(chance):
    for separator in (".", "/", None):
        value = _mapping(chance)
        assert repr(keys.to_python(from_python(value, separator))) == repr(value)


@seeded
def test_the_keys_along_a_path_index_the_original(chance):
    value = _mapping(chance)
    root = from_python(value)
    for path, node in tree.walk(root):
        found = value
        for key in keys.keys_along(root, path):
            found = found[key]
        if node.is_leaf:
            assert repr(found) == repr(node.value.value)


@seeded
def test_a_printed_path_selects_its_node_alone(chance):
    root = from_python(_mapping(chance))
    for path, node in select.descendants((), root):
        assert select.select(root, paths.spell(path)) == [(path, node)]


@seeded
def test_patterns_match_as_a_shell_does(chance):
    tensors, root = state_dict(chance)
    for _ in range(10):
        choices = ["*", "e*", "?ec", "*n*"], ["*", "?", "1*", "??", "2"], ["*", "w", "?"]
        pattern = [chance.choice(options) for options in choices]
        wanted = {k for k in tensors if all(map(fnmatch.fnmatchcase, k.split("."), pattern))}
        if wanted:
            found = select.select(root, "/" + "/".join(pattern))
            assert sorted(".".join(path) for path, _ in found) == sorted(wanted)
        else:
            with pytest.raises(NotFoundError):
                select.select(root, "/" + "/".join(pattern))


@seeded
def test_dotted_keys_and_braces_select_tensors(chance):
    tensors, root = state_dict(chance)
    found = select.select_tensors(root, "/{" + ",".join(tensors) + "}")
    assert [tensor for _, tensor in found] == list(tensors.values())


@seeded
def test_a_large_directory_changes_as_a_dict_does(chance):
    children = {str(number): object() for number in range(600)}
    for _ in range(4):
        names = (str(chance.randrange(900)) for _ in range(chance.choice([3, 300])))
        changes = {name: chance.choice([None, object()]) for name in names}
        before, children = children, updated(children, changes)
        expected = {n: child for n, child in {**before, **changes}.items() if child is not None}
        assert (dict(children), len(children)) == (expected, len(expected))
        changed = {name for name in changes if before.get(name) is not expected.get(name)}
        assert set(differing(before, children)) == changed


def test_many_keys_split_as_they_do_among_few():
    """Many keys take a shortcut, which one odd key must turn off."""
    plain = [leaf(f"layers.{n}.w", Scalar(n)) for n in range(40)]
    inner = nested("inner", from_python({"a": 1}))
    for odd in ("a.b", ".a", "a.", "a..b", "inner.x", "in\0ner.x", "a." * 70 + "b"):
        own = [inner, leaf(odd, Scalar(0))]
        few, many = (build(new_dict(), entries) for entries in (own, own + plain))
        expected = [path for path, _ in tree.walk(few)]
        assert [path for path, _ in tree.walk(many) if path[:1] != ("layers",)] == expected
