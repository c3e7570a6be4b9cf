import tempfile
from contextlib import contextmanager

import pytest

from tests.host.deploy.node import machine, opened, programs

__all__ = ["apart", "node"]


@contextmanager
def node_for_tests(monkeypatch, **how):
    with opened(**how) as node:
        for name, value in node.environment.items():
            monkeypatch.setenv(name, value)
        for name in ("VLLM_API_KEY", "CONTAINER_HOST", "DOCKER_HOST", "DOCKER_CONTEXT", "KUBECONFIG"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(tempfile, "tempdir", None)  # or this process would not see the new TMPDIR
        yield node


@pytest.fixture
def node(monkeypatch):
    with node_for_tests(monkeypatch) as node:
        yield node


@pytest.fixture
def apart(monkeypatch):
    """A node whose network has nothing but a loopback, so that 0.0.0.0 opens nothing."""
    machine.require_root()
    programs()
    with machine.own_network(), node_for_tests(monkeypatch) as node:
        yield node
