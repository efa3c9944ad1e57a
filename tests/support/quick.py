"""Which test files `make quick` runs, and the guard that keeps them quick.

A file is chosen by reading it, since importing it could import torch. There is no list to keep:
it is quick if it imports only light modules and asks for no fixture that starts a process.
"""

import ast
import sys

import pytest

_LIGHT = {
    *(sys.stdlib_module_names - {"subprocess", "multiprocessing", "socket"}),
    *("graftd", "graftd_daemon", "graftd_protocol"),
    *("ml_dtypes", "msgspec", "numpy", "pytest"),
}
_LIGHT_SUPPORT = {"support.quick", "support.trees"}
_SLOW_FIXTURES = {"daemon", "new_daemon", "opened", "tensorflow", "terminal"}


def is_quick(source):
    modules, words = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module or "")
        elif isinstance(node, ast.arg):
            words.add(node.arg)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("usefixtures"):
            words.update(ast.literal_eval(name) for name in node.args)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("importorskip"):
            modules.add(ast.unparse(node.args[0]).strip("'"))
    packages = {module.partition(".")[0] for module in modules - _LIGHT_SUPPORT}
    return packages <= _LIGHT and not words & _SLOW_FIXTURES


def _guard(event, arguments):
    if event == "import" and arguments[0] == "torch":
        pytest.fail("a quick test imported torch")
    if event == "socket.connect":
        pytest.fail("a quick test tried to reach a daemon")
    if event == "subprocess.Popen" and "graftd_daemon" in arguments[1]:
        pytest.fail("a quick test started a daemon")


def forbid_slow_things():
    """From now on, fail any test that imports torch, or starts or connects to a daemon."""
    if "torch" in sys.modules:
        raise pytest.UsageError("torch was imported before any quick test ran")
    sys.addaudithook(_guard)
