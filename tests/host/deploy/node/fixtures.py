import tempfile
from contextlib import contextmanager

import pytest

from tests.host.deploy.node import opened

__all__ = ["node"]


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
