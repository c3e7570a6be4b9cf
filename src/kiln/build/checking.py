"""Everything that `kiln check` runs."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from kiln.build import places
from kiln.build.flake import Flake
from kiln.build.setup import apt, nix, venv
from kiln.errors import KilnError
from kiln.system import programs
from kiln.system.progress import say

# What the host tests run, and its Debian package.
_PROGRAMS = {
    "podman": "podman",
    "runc": "runc",
    "slirp4netns": "slirp4netns",
    "openssl": "openssl",
    "git": "git",
    "ssh": "openssh-client",
}


def flake_checks(flake: Flake) -> None:
    flake.set_up()
    say("nix flake check")
    command = [
        "nix",
        "flake",
        "check",
        "--keep-going",
        "--print-build-logs",
        "--log-format",
        "raw",
        flake.url,
    ]
    nix.show(*command, failure="`nix flake check` failed; the cause is above")
    for name, log in flake.evaluate(
        "checks.x86_64-linux", "builtins.mapAttrs (_: check: check.outPath)"
    ).items():
        print(f"{name}: {'; '.join(Path(log).read_text().splitlines())}", flush=True)


def _registry() -> Path:
    """Unpacked rather than installed, because Debian's package starts a registry on every interface."""
    folder = places.cache() / "tools/docker-registry"
    if not shutil.which("docker-registry") and not folder.exists():
        apt.unpack(
            "docker-registry", folder, elsewhere="the tests need docker-registry (CNCF Distribution) on PATH"
        )
    return folder / "usr/bin"


def host_tests(arguments: Sequence[str]) -> None:
    if missing := [package for program, package in _PROGRAMS.items() if not shutil.which(program)]:
        rootless = ["uidmap", "fuse-overlayfs"] if os.geteuid() else []
        apt.install(*missing, *rootless, elsewhere=f"the tests need {', '.join(missing)}; install them")
    env = {**os.environ, "PATH": f"{os.environ['PATH']}:{_registry()}"}
    say("host tests")
    pytest = [
        str(venv.python("tests")),
        "-m",
        "pytest",
        "--durations=10",
        *(arguments or ["tests/host", "tests/gpu"]),
    ]
    if not programs.run(
        pytest, cwd=places.flake(), env=env, timeout=None, stdin="inherit", output="shown"
    ).ok:
        raise KilnError("host tests failed")
