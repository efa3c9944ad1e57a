import subprocess
import sys

import pytest

from graftd import render
from graftd_protocol.table import Table

GROUPS = Table.load().grouped()


@pytest.mark.parametrize("group", GROUPS)
def test_every_renderer_is_for_a_command_of_its_group(group):
    assert render.renderers(group)
    assert set(render.renderers(group)) <= {command.name for command in GROUPS[group]}


@pytest.mark.parametrize("group", GROUPS)
def test_every_query_has_a_renderer(group):
    queries = {command.name for command in GROUPS[group] if command.kind == "query"}
    assert queries - set(render.renderers(group)) <= {"browse", "cd", "exit", "py"}


def test_one_group_is_imported_alone():
    code = "import sys, graftd.render; graftd.render.renderers('Browse'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if ".render." in name] == ["graftd.render.browse"]
