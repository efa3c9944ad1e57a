import contextlib
import functools
import os
import shutil

import pytest

from support import buckets
from support.daemons import Daemon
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


@pytest.fixture(scope="session")
def _stores(tmp_path_factory):
    """Starts each kind of store, and a daemon for it, at first need."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind):
            store = stack.enter_context(kind(tmp_path_factory.mktemp("store")))
            store.daemon = Daemon(**store.settings)
            stack.callback(store.daemon.stop)
            return store

        yield start


def _lent(store, monkeypatch):
    """Gives the test a folder of its own, `top`, and holds it to leaving no upload open."""
    for name, value in store.daemon.settings.items():
        monkeypatch.setenv(name, value)
    store.top = f"run-{os.urandom(4).hex()}"
    store.at = f"{store.url}/{store.top}"
    yield store
    store.meddle = lambda _: False
    assert store.open_uploads() == []
    assert [key for key in store.keys(store.top) if ".graftd-" in key] == []


@pytest.fixture
def s3(_stores, monkeypatch):
    if not shutil.which("minio"):
        pytest.skip("minio is not installed")
    yield from _lent(_stores(buckets.Minio), monkeypatch)


@pytest.fixture
def gs(_stores, monkeypatch):
    yield from _lent(_stores(buckets.Google), monkeypatch)


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.reference), "gs"])
def store(request):
    return request.getfixturevalue(request.param)
