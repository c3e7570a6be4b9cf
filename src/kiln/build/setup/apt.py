"""Install what the host lacks, on Debian and Ubuntu. Standard library only: ./kiln uses this first."""

import os
import shlex
import shutil
from functools import cache
from pathlib import Path

from kiln.build import places
from kiln.errors import KilnError
from kiln.system import files, locks, programs
from kiln.system.progress import say

_OPTIONS = ["-qq", "-oDpkg::Use-Pty=0", "-oDPkg::Lock::Timeout=120"]
_APT_GET = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", *_OPTIONS]


def as_root(*command: str) -> None:
    prefix = [] if os.geteuid() == 0 else ["sudo"]
    if prefix and not shutil.which("sudo"):
        raise KilnError(f"this step needs root, and there is no sudo. Run as root: {shlex.join(command)}")
    if not programs.run([*prefix, *command], timeout=None, stdin="inherit", output="stderr").ok:
        raise KilnError(f"`{shlex.join(command)}` failed; mend the cause shown above and run kiln again")


@cache
def _update() -> None:
    try:
        as_root(*_APT_GET, "update")
    except KilnError:
        say("apt-get update failed; trying with the package lists at hand")


def _apt_get(elsewhere: str) -> list[str]:
    if not shutil.which("apt-get"):
        raise KilnError(elsewhere)
    _update()
    return _APT_GET


def install(*packages: str, elsewhere: str) -> None:
    """`elsewhere` tells a user of another distribution what to do instead."""
    command = _apt_get(elsewhere)
    say(f"installing {', '.join(packages)} with apt-get")
    as_root(*command, "install", "--yes", "--no-install-recommends", *packages)


def unpack(packages: str, folder: Path, elsewhere: str) -> None:
    """Put the files of one or more packages in `folder`, and run none of their scripts."""
    with (
        locks.held(places.cache() / "apt.lock", "using apt", timeout=None),  # an update replaces apt's lists
        files.scratch() as scratch,
        files.new_folder(folder, replace=True) as unpacked,
    ):
        download = [*_apt_get(elsewhere), "download", *packages.split()]
        programs.run(download, cwd=scratch, timeout=None).require(f"cannot download {packages}")
        for package in scratch.glob("*.deb"):
            programs.run(["dpkg-deb", "--extract", package, unpacked], timeout=None).require()
