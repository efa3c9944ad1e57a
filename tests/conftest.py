import importlib.util

import pytest

pytest.register_assert_rewrite("support")

import graftd  # noqa: E402
from support import quick  # noqa: E402
from support.daemons import Daemon  # noqa: E402
from support.tensorflow_process import TensorFlow  # noqa: E402
from support.terminals import Terminal  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests without a daemon or torch")


def pytest_configure(config):
    if config.getoption("quick"):
        quick.forbid_slow_things()


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.match("test_*.py"):
        return not quick.is_quick(collection_path.read_text("utf-8")) or None
    return None


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    """Every test runs in an empty folder, so a relative name never reaches the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _shared_daemon():
    daemon = Daemon()
    yield daemon
    daemon.stop()


def _use(daemon, monkeypatch):
    for name, value in daemon.settings.items():
        monkeypatch.setenv(name, value)
    return daemon


@pytest.fixture
def daemon(_shared_daemon, monkeypatch):
    """A daemon that tests share."""
    return _use(_shared_daemon, monkeypatch)


@pytest.fixture
def new_daemon(monkeypatch):
    """Makes a daemon that the test may kill or configure. `graftd.open` reaches the latest."""
    made = []

    def make(**settings):
        made.append(Daemon(**settings))
        return _use(made[-1], monkeypatch)

    yield make
    for daemon in made:
        daemon.stop()


@pytest.fixture
def opened(daemon):
    """`graftd.open`, with the sessions closed afterwards."""
    checkpoints = []

    def open_checkpoint(file, **options):
        checkpoints.append(graftd.open(file, **options))
        return checkpoints[-1]

    yield open_checkpoint
    for checkpoint in checkpoints:
        try:
            checkpoint.close(force=True)
        except graftd.InternalError:
            raise
        except graftd.Error:
            pass  # the test removed or broke the file
        checkpoint.exit()


@pytest.fixture(scope="session")
def tensorflow():
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    process = TensorFlow()
    yield process
    process.close()


@pytest.fixture
def terminal():
    terminals = []

    def start(*arguments, **options):
        terminals.append(Terminal(*arguments, **options))
        return terminals[-1]

    yield start
    for each in terminals:
        each.close()
