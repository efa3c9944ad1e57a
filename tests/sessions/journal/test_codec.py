"""Whatever is written to a journal comes back the same, and shares what it shared."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import astuple

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Copy, Move, Put, Remove, Restore
from graftd_daemon.core.edits.history import Record
from graftd_daemon.core.edits.reshape import Resize, Slice, Transpose
from graftd_daemon.core.edits.tie import Tie
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.sessions.journal import codec, frame_file
from support.trees import awkward_name, literal, new_name, seeded, state_dict


class Outside:
    """Keeps the given values out of the journal."""

    def __init__(self, *values):
        self.values = values

    def locate(self, value):
        return next(([n] for n, kept in enumerate(self.values) if kept is value), None)

    def fetch(self, location):
        return self.values[location[0]]


def _through_a_file(value, outside):
    frame_file.create("./journal", codec.encode(value, outside))
    [frame], _, rest = frame_file.read("journal")
    assert rest == 0
    return codec.decode(frame, outside)


def _assert_same(old, new, twins):
    if isinstance(old, Stored):
        assert type(new) is type(old)
        if old not in twins:
            twins[old] = new
            _assert_same(astuple(old), astuple(new), twins)
        assert twins[old] is new
    elif isinstance(old, Mapping):
        _assert_same(tuple(old.items()), tuple(new.items()), twins)
    elif isinstance(old, tuple):
        assert type(new) is tuple
        for pair in zip(old, new, strict=True):
            _assert_same(*pair, twins)
    else:
        assert repr(new) == repr(old)


def _changes(chance, root):
    for _ in range(5):
        path, new = chance.choice(tree.tensors(root))[0], (new_name(),)
        change = chance.choice(
            [
                Move(((path, new),)),
                Copy(((path, new),)),
                Remove((path,)),
                Put(((new, from_python(literal(chance))),)),
                Tie(path, (new,)),
                Transpose((path,), ()),
                Slice((path,), "::2"),
                Resize((path,), 5, "ones"),
            ]
        )
        root = change.apply(root)
        yield change, root


@seeded
def test_trees_and_changes_come_back_with_their_sharing(chance):
    first = state_dict(chance)[1]
    changes, roots = zip(*_changes(chance, first), strict=True)
    record = Record(1, "edit", awkward_name(chance), "", 0.5, (Restore(first), *changes))
    value, twins = (record, roots, from_python(literal(chance, 4))), {}
    _assert_same(value, _through_a_file(value, Outside()), twins)
    assert len(set(twins.values())) == len(twins)


@seeded
def test_changes_read_back_make_the_same_tree(chance):
    def seen(root):
        tensors = tree.tensors(root)
        ties = [tensor.tie for _, tensor in tensors]
        facts = [(t.shape, t.storage.data.read(), ties.index(t.tie)) for _, t in tensors]
        return [path for path, _ in tree.walk(root)], facts

    root = state_dict(chance)[1]
    changes, roots = zip(*_changes(chance, root), strict=True)
    for change in _through_a_file(changes, Outside()):
        root = change.apply(root)
    assert seen(root) == seen(roots[-1])


@seeded
def test_what_is_kept_outside_is_fetched_and_not_written(chance):
    tensors, root = state_dict(chance)
    data = [tensor.storage.data for tensor in tensors.values()]
    found = tree.tensors(_through_a_file(root, Outside(*data)))
    assert [tensor.storage.data for _, tensor in found] == data
    assert not any(each.read() in Path("journal").read_bytes() for each in data)


@seeded
def test_a_cut_or_a_flipped_bit_loses_only_the_frames_from_there(chance):
    file = Path("journal")
    frames = [[number, chance.randbytes(chance.randrange(30))] for number in range(3)]
    frame_file.create("./journal")
    ends = [file.stat().st_size]
    for frame in frames:
        frame_file.append("journal", frame)
        ends.append(file.stat().st_size)
    whole = file.read_bytes()
    for at in chance.sample(range(ends[0], ends[-1]), 3):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        kept = sum(end <= at for end in ends[1:])
        for content in (whole[:at], flipped):
            file.write_bytes(content)
            rest = len(content) - ends[kept]
            assert frame_file.read("journal") == (frames[:kept], ends[kept], rest)
