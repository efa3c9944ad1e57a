import pytest

pytest.register_assert_rewrite("support")

import graftd  # noqa: E402
from support.daemons import Daemon  # noqa: E402
from support.tensorflow_process import TensorFlow  # noqa: E402
from support.terminals import Terminal  # noqa: E402


@pytest.fixture(scope="session")
def _shared_daemon():
    daemon = Daemon()
    yield daemon
    daemon.stop()


def _use(daemon, monkeypatch, tmp_path):
    for name, value in daemon.settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return daemon


@pytest.fixture
def daemon(_shared_daemon, monkeypatch, tmp_path):
    """A daemon that tests share. The test runs in its own empty folder."""
    return _use(_shared_daemon, monkeypatch, tmp_path)


@pytest.fixture
def new_daemon(monkeypatch, tmp_path):
    """Makes a daemon that the test may kill or configure. `graftd.open` reaches the latest."""
    made = []

    def make(**settings):
        made.append(Daemon(**settings))
        return _use(made[-1], monkeypatch, tmp_path)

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
