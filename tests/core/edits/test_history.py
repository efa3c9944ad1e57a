"""Changes do to a tree what they would to a dict, and history returns to the very same trees."""

import pytest

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Copy, Move, Put, Remove
from graftd_daemon.core.edits.history import History
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import from_python
from graftd_protocol.errors import ConflictError, Error, ExistsError
from support.trees import new_name, seeded, state_dict


def _flat(root):
    """Each key in stored order, with its tensor's bytes."""
    return [(".".join(path), tensor.storage.data.read()) for path, tensor in tree.tensors(root)]


def _change_and_outcome(chance, items):
    path = tuple(chance.choice(items)[0].split("."))[: chance.randint(2, 3)]
    old, new = ".".join(path) + ".", (*path[:-1], new_name())

    def renamed(key):
        return (key + ".").replace(old, ".".join(new) + ".", 1)[:-1]

    hit = {key for key, _ in items if (key + ".").startswith(old)}
    kind = chance.choice([Move, Copy, Remove] if len(hit) < len(items) else [Copy])
    if kind is Remove:
        return Remove((path,)), [item for item in items if item[0] not in hit]
    if kind is Move:
        return Move(((path, new),)), [(renamed(k) if k in hit else k, v) for k, v in items]
    return Copy(((path, new),)), items + [(renamed(k), v) for k, v in items if k in hit]


@seeded
def test_changes_match_a_dict_and_leave_old_trees_alone(chance):
    root = state_dict(chance)[1]
    versions = [(root, _flat(root))]
    for _ in range(12):
        change, expected = _change_and_outcome(chance, versions[-1][1])
        versions.append((change.apply(versions[-1][0]), expected))
    for root, expected in versions:
        assert _flat(root) == expected


@seeded
def test_names_swap_in_one_move_and_are_not_overwritten(chance):
    root = state_dict(chance)[1]
    (a, first), (b, second) = chance.sample(tree.tensors(root), 2)
    swap = Move(((a, b), (b, a)))
    swapped = swap.apply(root)
    assert (tree.get(swapped, a).value, tree.get(swapped, b).value) == (second, first)
    assert _flat(swap.apply(swapped)) == _flat(root)
    with pytest.raises(ExistsError):
        Move(((a, b),)).apply(root)


@seeded
def test_a_copy_is_not_tied_to_its_source(chance):
    root = state_dict(chance)[1]
    path, tensor = chance.choice(tree.tensors(root))
    assert tree.get(Copy(((path, ("copy",)),)).apply(root), ("copy",)).value.tie != tensor.tie


@seeded
def test_a_list_closes_its_gaps(chance):
    gone = chance.sample(range(12), 4)
    root = Remove(tuple(("x", str(n)) for n in gone)).apply(from_python({"x": list(range(12))}))
    assert keys.to_python(root) == {"x": [n for n in range(12) if n not in gone]}
    assert tree.listing(root.children["x"]) == list(map(str, range(8)))


@seeded
def test_history_matches_two_stacks(chance):
    root = saved = from_python({})
    history, done, undone = History.starting_at(root), [], []
    for _ in range(60):
        action = chance.choices(["edit", "undo", "redo", "revert", "save"], [5, 5, 3, 1, 1])[0]
        source, target = (done, undone) if action == "undo" else (undone, done)
        revision = history.revision
        if action == "save":
            saved, history = root, history.saved_as(root, "me", "save")
        elif action == "revert":
            done, undone, root, history = [*done, root], [], saved, history.reverted("me")
        elif action == "edit":
            change = Put((((new_name(),), from_python(1)),))
            done, undone, root = [*done, root], [], change.apply(root)
            history = history.edited(history.record("edit", "me", "set", change), root)
        elif source:
            with pytest.raises(ConflictError):
                history.travelled(action, "another")
            target.append(root)
            root, history = source.pop(), history.travelled(action, "me")
        else:
            with pytest.raises(Error, match="nothing to"):
                history.travelled(action, "me")
            continue
        assert history.root is root
        assert history.revision == revision + 1
        # Recovery makes the unsaved changes again on the saved tree.
        replayed = saved
        for change in (change for record in history.unsaved for change in record.changes):
            replayed = change.apply(replayed)
        assert keys.to_python(replayed) == keys.to_python(root)
        assert history.state.unsaved_count == len(history.unsaved)
