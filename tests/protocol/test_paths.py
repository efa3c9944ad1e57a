"""Any name and any literal survives being printed and read back."""

import json

from graftd_protocol import paths, wire
from support.trees import awkward_name, literal, seeded


@seeded
def test_a_printed_path_is_safe_and_parses_back(chance):
    for _ in range(50):
        path = tuple(awkward_name(chance) for _ in range(chance.randint(1, 4)))
        text = paths.spell(path)
        assert text.isprintable()
        assert paths.parse(text) == path
        assert paths.child(paths.spell(path[:-1]), path[-1]) == text
        assert paths.split_file(text) == (None, text)
        assert paths.split_file("a.pt::" + text) == ("a.pt", text)


@seeded
def test_a_directory_follows_its_own_move_and_no_other(chance):
    for _ in range(50):
        old, new, below = (awkward_name(chance) for _ in range(3))
        moves = [[paths.spell((old,)), paths.spell((new,))]]
        assert paths.follow(paths.spell((old, below)), moves) == paths.spell((new, below))
        assert paths.follow(longer := paths.spell((old + below,)), moves) == longer


@seeded
def test_a_literal_survives_strict_json(chance):
    for _ in range(10):
        value = literal(chance)
        sent = json.dumps(wire.encode(value), allow_nan=False, ensure_ascii=False).encode()
        as_javascript = json.loads(sent, parse_int=lambda text: int(float(text)))
        assert repr(wire.decode(as_javascript)) == repr(value)
