"""Everything that `kiln check` runs."""

import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from kiln.build import places
from kiln.build.flake import Flake
from kiln.build.setup import apt, nix, podman, venv
from kiln.errors import KilnError
from kiln.system import programs
from kiln.system.progress import say
from kiln.system.text import duration

_CHECKS = "checks.x86_64-linux"
_NEED_NO_IMAGE = "lint types unit"
_HOST = ("tests/host", "tests/gpu")
# Checkouts, kits and unpacked trees would otherwise pile up until the run ends.
_DROP_FILES = "--override-ini=tmp_path_retention_policy=failed"
# A file's tests stay on one worker, since they share its fixtures.
_TWO_WORKERS = ("--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder")
_NO_TESTS = 5  # pytest's status


def _sandboxed(flake: Flake, fast: bool, keyword: str | None) -> bool:
    """Whether any test ran. Nix keeps the result of a check whose files have not changed."""
    checks = f"{{ inherit (all) {_NEED_NO_IMAGE}; }}" if fast else "all"
    chosen = "check.drvPath"
    if keyword is not None:
        chosen = f"if check ? matching then (check.matching {nix.string(keyword)}).drvPath else null"
    found = flake.evaluate(_CHECKS, f"all: builtins.mapAttrs (_: check: {chosen}) {checks}")
    wanted = {name: derivation for name, derivation in found.items() if derivation}
    results = dict(zip(wanted, flake.realise(list(wanted.values()), keep_going=True), strict=True))
    for name, log in results.items():
        print(f"{name}: {'; '.join(log.read_text().splitlines())}", flush=True)
    return any(word in log.read_text() for log in results.values() for word in (" passed", " skipped"))


def _registry() -> Path:
    """Unpacked rather than installed, because Debian's package starts a registry on every interface."""
    folder = places.cache() / "tools/docker-registry"
    if not shutil.which("docker-registry") and not folder.exists():
        apt.unpack(
            "docker-registry", folder, elsewhere="the tests need docker-registry (CNCF Distribution) on PATH"
        )
    return folder / "usr/bin"


@cache
def _host_tools() -> tuple[Path, dict[str, str]]:
    """The tests' Python and their environment, once all that they need is installed."""
    podman.install("slirp4netns", "openssl", "git")
    for program, package in {"ssh": "openssh-client", "ip": "iproute2", "systemctl": "systemd"}.items():
        if not shutil.which(program):
            apt.install(package, elsewhere=f"the tests need {program}; install it")
    return venv.python("tests"), {**os.environ, "PATH": f"{os.environ['PATH']}:{_registry()}"}


def host_tests(arguments: Sequence[str]) -> bool:
    """Whether any test ran."""
    python, env = _host_tools()
    pytest = [str(python), "-m", "pytest", "--durations=10", _DROP_FILES, *(arguments or _HOST)]
    done = programs.run(pytest, cwd=places.flake(), env=env, timeout=None, stdin="inherit", output="shown")
    if done.status not in (0, _NO_TESTS):
        raise KilnError("host tests failed")
    return done.ok


def _whole(flake: Flake) -> None:
    """The host tests wait on servers much of the time, so the sandboxed checks run beside them."""
    start = time.time()
    with ThreadPoolExecutor(1) as beside:
        installing = beside.submit(_host_tools)  # while the pins download, which leaves the cores idle
        flake.set_up()
        installing.result()
        flake.realise([flake.derivation("default")])
        say(f"the image is built, after {duration(time.time() - start)}")
        sandboxed = beside.submit(_flake_check, flake)
        failures = []
        # Those that copy the image end before podman takes as much disk again.
        for selection in (["-m", "copies_the_image"], ["-m", "not copies_the_image", *_TWO_WORKERS]):
            try:
                host_tests([*selection, *_HOST])
            except KilnError as error:
                failures.append(str(error))
    try:
        sandboxed.result()
    except KilnError as error:
        failures.append(str(error))
    if failures:
        raise KilnError("; ".join(dict.fromkeys(failures)))
    podman.Podman().drop_unused(start)
    say(f"all checks passed, in {duration(time.time() - start)}")


def _flake_check(flake: Flake) -> None:
    _sandboxed(flake, fast=False, keyword=None)
    nix.show("nix", "flake", "check", flake.url, failure="`nix flake check` failed; the cause is above")


def run(flake: Flake, fast: bool, keyword: str | None) -> None:
    flake.require_current()
    nix.ensure()
    if not fast and keyword is None:
        _whole(flake)
        return
    ran = _sandboxed(flake, fast, keyword)
    if not fast:
        ran |= host_tests([f"-k={keyword}", *_TWO_WORKERS, *_HOST])
    if not ran:
        raise KilnError(f"no test matches {keyword!r}" + (" among those that need no image" if fast else ""))
