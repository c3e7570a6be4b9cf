"""Tests that need the host: Nix, a container runtime, a registry. `./kiln check` runs them."""

import functools
import os
import socket

import pytest

from kiln.build import flake as flakes
from kiln.build.setup import tools
from tests.host.support.podman import Podman


def pytest_configure(config):
    config.addinivalue_line("markers", "copies_the_image: runs first, before podman takes as much disk again")


@pytest.fixture(scope="session", autouse=True)
def registry_clients():
    """Installed before any test replaces the CA roots with its own registry's."""
    for program in ("cosign", "crane", "skopeo"):
        tools.find(program)


@pytest.fixture(scope="session")
def flake():
    with flakes.opened() as opened:
        yield opened


@pytest.fixture(scope="session")
def built(flake, tmp_path_factory):
    """built(arm, attribute) is the store path of any part of an arm."""

    @functools.cache
    def build(arm, attribute):
        link = tmp_path_factory.mktemp("built") / "result"
        return flake.realise([flake.derivation(arm, attribute)], link)[0]

    return build


@pytest.fixture(scope="session")
def image(built):
    """image(arm) is the real image's OCI layout."""
    return lambda arm="default": built(arm, "image")


@pytest.fixture(scope="session")
def podman():
    return Podman()


@pytest.fixture(scope="session")
def run_in_image(image, podman):
    """Run a command in an arm's image, with no network and a read-only root.

    With no command the image's own entry point runs, on `arguments`. `options` go to `podman run`.
    """

    def run(arm, *command, arguments=(), options=(), check=True, cache_size=None, **process):
        confined = ["--network=none", "--read-only", "--read-only-tmpfs=false"]
        confined += ["--tmpfs=/tmp:rw,exec,mode=1777"]
        confined += ["--tmpfs=/cache:rw,exec,mode=1777" + (f",size={cache_size}" if cache_size else "")]
        entry = [f"--entrypoint={command[0]}"] if command else []
        start = ["run", "--rm", "--interactive", *podman.run_options, *confined, *options, *entry]
        process.setdefault("input", "")
        return podman(*start, podman.load(image(arm)), *command[1:], *arguments, check=check, **process)

    return run


@pytest.fixture
def no_index():
    """Settings that point both package indexes at a loopback port which refuses connections."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        yield {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": url,
            "PIP_EXTRA_INDEX_URL": url,
            "PIP_RETRIES": "0",
            "CONDA_CHANNEL_ALIAS": url,
        }
