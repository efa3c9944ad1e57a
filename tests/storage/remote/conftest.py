import pytest

from support.servers import WebServer, loopback_only


@pytest.fixture
def server(tmp_path):
    """Serves the test's folder `site`."""
    (tmp_path / "site").mkdir()
    with WebServer(tmp_path / "site") as server:
        yield server


@pytest.fixture
def confined(new_daemon, server, tmp_path):
    """Makes a daemon that can reach only the test's own servers."""
    return lambda **settings: new_daemon(**loopback_only(server, tmp_path) | settings)


@pytest.fixture
def daemon(confined):
    return confined()
