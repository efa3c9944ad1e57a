"""Today's protocol, command line and Python signatures include those of every release."""

import copy

import pytest

from release import surface
from release.promises import RELEASES, broken


def _check(file, today):
    assert RELEASES
    for release in RELEASES:
        assert broken((release / file).read_text().splitlines(), today) == [], release.name


def test_the_protocol_has_only_grown(daemon):
    _check("protocol.txt", surface.protocol(daemon))


def test_the_command_line_has_only_grown(new_daemon):
    _check("command-line.txt", surface.command_line(new_daemon()))


def test_the_python_signatures_have_only_grown():
    _check("python.txt", list(surface.python()))


class Document:
    """An OpenRPC document to tamper with."""

    def __init__(self, document):
        self.whole = copy.deepcopy(document)
        self.methods = {method["name"]: method for method in self.whole["methods"]}
        self.mv = self.methods["graftd/mv"]["params"]
        self.records = self.whole["components"]["schemas"]

    def param(self, method, name):
        return next(p for p in self.methods[f"graftd/{method}"]["params"] if p["name"] == name)

    def lines(self):
        return [*surface.methods(self.whole), *surface.commands(self.whole)]


def _word(**schema):
    return {"name": "extra", "schema": {"type": "string", **schema}, "x-cli": {"flags": []}}


TAMPERINGS = {
    "graftd/mv takes: it is gone": lambda d: d.whole["methods"].remove(d.methods["graftd/mv"]),
    "graftd FILE mv takes: it is gone": lambda d: d.methods["graftd/mv"].update({"x-group": None}),
    "force is gone": lambda d: d.mv.remove(d.param("mv", "force")),
    "--force is gone": lambda d: d.param("mv", "force")["x-cli"]["flags"].remove("--force"),
    "the order has changed": lambda d: d.mv.reverse(),
    "the positions have changed": lambda d: d.mv.insert(0, _word(default="")),
    "extra is new, and has no default": lambda d: d.mv.append(_word()),
    "no longer takes default:false": lambda d: d.param("mv", "force")["schema"].pop("default"),
    "-f no longer takes default:false": lambda d: d.param("mv", "force")["schema"].update(
        default=True
    ),
    "no longer takes string": lambda d: d.param("mv", "destination")["schema"].update(enum=["a"]),
    "no longer takes []string": lambda d: d.param("mv", "sources").update(
        schema={"type": "string"}
    ),
    "effects is gone": lambda d: d.records["Edited"]["properties"].pop("effects"),
    "pid may now be string": lambda d: d.records["Attached"]["properties"].update(
        pid={"type": "string"}
    ),
    "notices may now be absent": lambda d: d.records["Company"].update({"x-omits-defaults": True}),
    "gguf is gone": lambda d: d.whole["x-words"]["format"].remove("gguf"),
}


@pytest.mark.parametrize("complaint", TAMPERINGS)
def test_a_removal_or_a_narrowing_is_caught(daemon, complaint):
    document = Document(surface.document(daemon))
    before = document.lines()
    TAMPERINGS[complaint](document)
    assert complaint in "\n".join(broken(before, document.lines()))


def test_growth_is_allowed(daemon):
    document = Document(surface.document(daemon))
    before = document.lines()
    document.mv.append(_word(default=""))
    document.param("mv", "force")["x-cli"]["flags"].append("--overwrite")
    document.param("mv", "ifRevision")["schema"]["anyOf"][0]["type"] = "number"
    document.records["Attached"]["properties"].update(pid={"type": "integer"}, extra={})
    assert before != document.lines()
    assert broken(before, document.lines()) == []


@pytest.mark.parametrize(
    ("today", "complaints"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["f takes: c is gone"]),
        (lambda a, /, b=1, *, c=2: 0, ["f takes: a no longer takes name"]),
        (lambda a, b=3, *, c=2: 0, ["f takes: b no longer takes default:1"]),
        (lambda a, b=1, *, c=2, d: 0, ["f takes: d is new, and has no default"]),
        (lambda a, *, b=1, c=2: 0, ["f starts: b is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["f starts: the positions have changed"]),
    ],
)
def test_a_signature_may_grow_and_not_narrow(today, complaints):
    released = surface.signature("f", lambda a, b=1, *, c=2: 0)
    assert broken(released, surface.signature("f", today)) == complaints


def test_another_code_or_exit_status_is_caught():
    assert broken(["error E gives: code=1"], ["error E gives: code=2"]) == [
        "error E gives: code may now be 2"
    ]
