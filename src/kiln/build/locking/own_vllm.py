"""A vLLM that is on no index: its wheel, and the source that Marlin is compiled from."""

import io
import re
import tarfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from kiln.build import source
from kiln.build.nvcc import marlin_sources
from kiln.build.pins import local, lockfile, wanted
from kiln.build.pins.lockfile import Pin
from kiln.build.pins.wanted import Request
from kiln.build.setup import pinned
from kiln.errors import KilnError, UsageError
from kiln.system import files
from kiln.system.progress import say

_VERSION_FILE = "vllm/_version.py"


def pack(tree: Path, archive: Path) -> None:
    """The files that git tracks, or else all, as a tar whose bytes depend on those files alone.

    It is not compressed, so that another machine makes the same file from the same tree.
    """
    if (tree / ".git").exists():
        names = source.files_in(tree)
    else:
        names = [
            path.relative_to(tree).as_posix() for path in tree.rglob("*") if "__pycache__" not in path.parts
        ]
    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        for name in sorted(names):
            path, member = tree / name, tarfile.TarInfo(f"vllm/{name}")
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
                tar.addfile(member)
            elif path.is_file():
                data = path.read_bytes()
                member.size, member.mode = len(data), 0o755 if path.stat().st_mode & 0o100 else 0o644
                tar.addfile(member, io.BytesIO(data))


def _python_in(archive: Path, shown: Path) -> dict[str, bytes]:
    found, has_csrc = {}, False
    try:
        with tarfile.open(archive, "r|*") as tar:
            for member in tar:
                name = "/".join(PurePosixPath(member.name).parts[1:])
                has_csrc |= name.startswith("csrc/")
                if member.isfile() and name.startswith("vllm/") and name.endswith(".py"):
                    found[name] = (tar.extractfile(member) or io.BytesIO()).read()
            if commit := tar.pax_headers.get("comment"):  # as `git archive` leaves it
                found.setdefault(_VERSION_FILE, f"commit_id = 'g{commit}'".encode())
    except (tarfile.TarError, EOFError) as error:
        raise KilnError(f"{shown} is neither a folder nor a whole tar file: {error}") from None
    if not has_csrc:
        raise KilnError(
            f"{shown} is not vLLM's source: it has no csrc/ (in an archive, under one top folder)"
        )
    return found


def _commit_in(python: dict[str, bytes]) -> str:
    match = re.search(rb"commit_id = .g([0-9a-f]+)", python.get(_VERSION_FILE, b""))
    return match[1].decode() if match else ""


def _compare(wheel: Path, python: dict[str, bytes], commit: str) -> None:
    """Marlin from one commit under Python from another can disagree on an operator's arguments."""
    with zipfile.ZipFile(wheel) as archive:
        built = {name: archive.read(name) for name in archive.namelist() if name.endswith(".py")}
    if _VERSION_FILE not in built:
        raise KilnError(f"{wheel.name} has no {_VERSION_FILE}, which vLLM's own build writes")
    if not (commit or _commit_in(built)):
        raise KilnError(f"neither {wheel.name} nor its source states a commit; give --source a git checkout")
    shared = sorted(built.keys() & python.keys() - {_VERSION_FILE})
    if unlike := [name for name in shared if built[name] != python[name]]:
        say(
            f"warning: the wheel was not built from this source: "
            f"{len(unlike)} Python files differ, such as {unlike[0]}"
        )
    if commit and (its := _commit_in(built)) and not (commit.startswith(its) or its.startswith(commit)):
        say(f"warning: the wheel is from {its} and the source from {commit[:12]}; the record names both")


def _source(place: Path, built: Pin, scratch: Path) -> dict[str, str]:
    archive, commit = place, ""
    if not place.exists():
        raise KilnError(f"there is no file or folder {place}")
    if place.is_dir():
        if not (place / "csrc").is_dir():
            raise KilnError(f"{place} is not vLLM's source: it has no csrc/")
        pack(place, archive := scratch / f"vllm-{built.version}.tar")
        if (place / ".git").exists():
            state = source.revision(place)
            commit = state["revision"] or ""
            if state["dirty"]:
                say(f"warning: {place} has changes that are not committed; the pin holds them")
            source.name_untracked(place, "csrc")
    python = _python_in(archive, place)
    commit = commit or _commit_in(python)
    _compare(pinned.path(built), python, commit)
    file = archive.name if lockfile.is_file_name(archive.name) else f"vllm-{built.version}.source"
    entry = {"file": file, "sha256": local.sha256(archive), **({"commit": commit} if commit else {})}
    pinned.keep(_source_pin(entry, built.version), archive)
    return entry


def _source_pin(entry: dict[str, str], version: str) -> Pin:
    file, commit = entry["file"], entry.get("commit", "")
    return Pin("sdist", "vllm", version, file, entry["sha256"], 0, local=True, commit=commit)


def ask_for(request: Path, wheel: str, tree: Path) -> None:
    """Keep both files in the cache, and name them in wanted.toml. `wheel` is a path, or a URL to download."""
    with files.scratch() as scratch:
        file = Path(wheel)
        if urlsplit(wheel).scheme in ("http", "https", "file"):
            file = scratch / PurePosixPath(unquote(urlsplit(wheel).path)).name
            say(f"downloading {file.name}")
            pinned.indexes().save(wheel, file)
        built = local.wheel(file)
        if built.name != "vllm":
            raise UsageError(f"{file.name} is a wheel of {built.name}, not of vLLM; name it in wanted.toml")
        pinned.keep(built, file)
        entry = _source(tree, built, scratch)
    wanted.assign(request, "vllm", built.version)
    wanted.assign(request, "vllm-wheel", {"file": built.file, "sha256": built.sha256}, after="vllm")
    wanted.assign(request, "vllm-source", entry, after="vllm-wheel")


def wheel(request: Request) -> Pin:
    pin = local.named(request["vllm-wheel"]["file"], request["vllm-wheel"]["sha256"])
    if f"vllm=={pin.version}" not in request["pypi"]:
        raise KilnError(
            f"wanted.toml: vllm is not the version of {pin.file}; move it with `kiln lock --vllm`"
        )
    return pin


def _marlin(archive: Path) -> dict[str, bytes]:
    """All that Marlin's build takes from a source. This stops here if the build would."""
    with files.scratch() as folder:
        schemas = marlin_sources._schemas(marlin_sources._extract(archive, folder))
        taken = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
    return taken | {"schemas": schemas.encode()}


def sources(request: Request, known: Sequence[Pin]) -> list[Pin]:
    """The source's pin, and with it the last sdist from an index if that has the same Marlin.

    Nix would otherwise compile Marlin again for every new source, since it goes by a step's inputs.
    """
    own = _source_pin(request["vllm-source"], wheel(request).version)
    earlier = [pin for pin in known if pin.name == "vllm" and pin.kind != "wheel"]
    if own in earlier:
        return earlier
    published = next((pin for pin in earlier if not pin.local), None)
    if published and published.sha256 == own.sha256:
        return [replace(published, kind="sdist")]
    marlin = _marlin(pinned.path(own))
    if published and marlin == _marlin(pinned.path(published)):
        say(f"Marlin's source is the same as in {published.file}, so it is not compiled again")
        return [own, replace(published, kind="marlin-source")]
    return [own]
