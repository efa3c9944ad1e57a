"""Which lines of a script belong to one piece of Python."""

import pytest

from graftd.language import blocks, grammar


def python(number, code):
    return number, (code, False)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a = 1\n  ls", [python(1, "a = 1"), (2, ["ls"])]),
        ("for a in b: f(a)\n  ls", [python(1, "for a in b: f(a)"), (2, ["ls"])]),
        ("oops it's\nls", [python(1, "oops it's"), (2, ["ls"])]),
        ("a = (1,  # one\n2)\nls", [python(1, "a = (1,  # one\n2)"), (3, ["ls"])]),
        ('a = """x \nls\n"""\nls', [python(1, 'a = """x \nls\n"""'), (4, ["ls"])]),
        ("ls; if a:\n  ls\n\nelse:\n  b\n", [(1, ["ls"]), python(1, "if a:\n  ls\n\nelse:\n  b")]),
        ("@f\ndef g():\n  pass\ng()", [python(1, "@f\ndef g():\n  pass"), python(4, "g()")]),
        ("py if a:\n  b\nif c:\n  d", [(1, ("if a:\n  b", True)), python(3, "if c:\n  d")]),
        ("a = [\nls", [python(1, "a = [\nls")]),
    ],
)
def test_blocks(script, expected):
    found = blocks.statements(script.split("\n"), lambda line: grammar.statements(line, {"ls"}))
    assert list(found) == expected
