"""A folder that holds kiln and all that it runs, for a site that has only Python."""

import os
import re
import shutil
import zipfile
from pathlib import Path

from packaging.markers import Marker

from kiln.build import places, version
from kiln.build.pins import local
from kiln.build.setup import tools, venv
from kiln.errors import KilnError
from kiln.release import programs, proxy_image
from kiln.system import files
from kiln.system.programs import run
from kiln.system.progress import say

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_PROGRAMS = ("crane", "cosign", "grype")
# Only building and locking need these packages.
_UNNEEDED = ("pip", "py-rattler")
_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64")
_PINNED = re.compile(r"(?P<pin>(?P<name>[\w.-]+)===\S+) ; (?P<marker>.+?) (?P<hashes>--hash=.+)")

_LAUNCHER = '''#!/usr/bin/env python3
"""Run kiln from this folder, with no network and nothing installed."""
import os
import sys

kit = os.path.dirname(os.path.realpath(__file__))
packages = os.path.join(kit, "python%d.%d" % sys.version_info[:2])
if not os.path.isdir(packages):
    sys.exit("kiln: this kit runs on Python {pythons}, and this is %d.%d" % sys.version_info[:2])
sys.path[:1] = [os.path.join(kit, "lib"), packages]
os.environ["KILN_TOOLS"] = os.path.join(kit, "tools")

from kiln.cli import main

sys.exit(main())
'''


def make(folder: Path, pythons: list[str]) -> None:
    if folder.exists():
        raise KilnError(f"{folder} exists already; name a new folder")
    with files.new_folder(folder) as partial:
        (partial / "tools").mkdir()
        for name in _PROGRAMS:
            shutil.copy(
                programs.find(name) if os.environ.get("KILN_TOOLS") else tools.installed(name),
                partial / "tools",
            )
        shutil.copytree(proxy_image.layout(), partial / "tools" / proxy_image.FOLDER)
        _copy_kiln(partial / "lib/kiln")
        shutil.move(partial / "lib/kiln/deploy/monitoring", partial)
        for python in pythons:
            _add_packages(partial / f"python{python}", python)
        (partial / "kiln").write_text(_LAUNCHER.format(pythons=", ".join(pythons)))
        (partial / "kiln").chmod(0o755)
        listed = sorted(path for path in partial.rglob("*") if path.is_file())
        sums = [f"{local.sha256(path)}  {path.relative_to(partial)}\n" for path in listed]
        (partial / "SHA256SUMS").write_text("".join(sums))


def _copy_kiln(target: Path) -> None:
    for source in places.PACKAGE.rglob("*"):
        path = source.relative_to(places.PACKAGE)
        if (
            source.is_file()
            and path.parts[0] != "flake"
            and "__pycache__" not in path.parts
            and not _builds(path)
        ):
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target / path)
    version.write(target)


def _builds(path: Path) -> bool:
    """Whether this is a command that needs the flake, which a kit does not have."""
    is_command = path.parent.name == "cli" and path.suffix == ".py"
    return is_command and (
        path.stem == "kit" or '\nGROUP = "build"' in (places.PACKAGE / path).read_text("utf-8")
    )


def _add_packages(target: Path, python: str) -> None:
    """The command line's pinned packages, as built for that Python."""
    say(f"fetching the packages for Python {python}")
    lines = (places.locks() / "host/cli.txt").read_text().replace("\\\n", "").splitlines()
    # pip would judge each marker by the Python that runs it, and not by the one that we ask for.
    markers = {"python_version": python, "python_full_version": f"{python}.0"}
    wanted = [
        f"{match['pin']} {match['hashes']}\n"
        for match in map(_PINNED.fullmatch, lines)
        if match and match["name"] not in _UNNEEDED and Marker(match["marker"].strip()).evaluate(markers)
    ]
    with files.scratch() as folder:
        (folder / "wanted.txt").write_text("".join(wanted))
        command = [str(venv.python("cli")), "-m", "pip", "--disable-pip-version-check", "download", "--quiet"]
        command += ["--require-hashes", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
        command += [f"--platform={name}" for name in _PLATFORMS]
        run([*command, "-r", "wanted.txt"], cwd=folder, timeout=None).require(
            f"cannot fetch the packages for Python {python}"
        )
        for wheel in folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
