"""Lines split into the statements and parameters that were meant."""

import shlex

import pytest

from graftd.language import arguments, grammar
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.table import Table
from support.trees import awkward_name, seeded

COMMANDS = Table.load().commands


def _parsed(line):
    statements = grammar.statements(line, COMMANDS)
    return [(name, arguments.parse(COMMANDS[name], words)) for name, *words in statements]


@seeded
def test_printed_names_can_be_pasted_into_a_line(chance):
    for _ in range(10):
        names = [paths.escape(awkward_name(chance)) for _ in range(3)]
        line = f"rm {names[0]} {names[1]}; cd {names[2]} # ls; '"
        assert _parsed(line) == [("rm", {"paths": names[:2]}), ("cd", {"path": names[2]})]


@seeded
def test_quotes_group_as_in_a_system_shell(chance):
    words = ["".join(chance.choices("ab ;#'\"*", k=chance.randint(0, 5))) for _ in range(20)]
    assert list(grammar.statements(shlex.join(["rm", *words]), COMMANDS)) == [["rm", *words]]


@pytest.mark.parametrize("flag", ["-L 2", "-L2", "--depth 2", "--depth=2"])
def test_flags_may_come_anywhere_and_in_any_spelling(flag):
    for line in (f"tree {flag} w[1:2, 0]", f"tree w[1:2, 0] {flag}"):
        assert _parsed(line) == [("tree", {"depth": 2, "path": "w[1:2, 0]"})]


@seeded
def test_any_line_parses_or_is_a_usage_error(chance):
    for command in chance.sample(list(COMMANDS.values()), 10):
        flags = [flag for parameter in command.parameters for flag in parameter.flags]
        words = chance.choices([*flags, "1", "--", awkward_name(chance), awkward_name(chance)], k=3)
        try:
            name, *rest = next(grammar.statements(" ".join([command.name, *words]), COMMANDS))
            params = arguments.parse(command, rest) if name == command.name else {}
        except UsageError:
            continue
        assert set(params) <= {parameter.name for parameter in command.parameters}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("shape = w.shape", [("shape = w.shape", False)]),
        ("a = 1; b = 2; ls", [("a = 1; b = 2", False), ["ls"]]),
        ("ls; py a = 1; ls", [["ls"], ("a = 1; ls", True)]),
        ("ls a#b # c", [["ls", "a#b"]]),
    ],
)
def test_python_is_told_from_commands(line, expected):
    assert list(grammar.statements(line, COMMANDS)) == expected
