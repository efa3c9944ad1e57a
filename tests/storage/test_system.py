"""System calls that some builds of Python lack."""

import fcntl
import os
import sys

import pytest

from graftd_daemon.storage import system


@pytest.mark.skipif(sys.platform != "linux", reason="memfd is Linux's")
def test_shared_memory_is_sealed_memory_on_a_python_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(fcntl, "F_ADD_SEALS", raising=False)
    with open(system.shared_memory(100), "r+b", buffering=0) as memory:
        assert os.readlink(f"/proc/self/fd/{memory.fileno()}").startswith("/memfd:graftd")
        assert not os.get_inheritable(memory.fileno())
        system.seal(memory.fileno())
        for change in (lambda: memory.write(b"x"), lambda: memory.truncate(1)):
            with pytest.raises(PermissionError):
                change()
