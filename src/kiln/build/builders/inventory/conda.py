"""Read a conda package's description from its pinned file."""

import json
import re
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

import zstandard

from kiln.build.builders.inventory import cpe, licences
from kiln.build.builders.inventory.package import Package
from kiln.build.builders.places import SITE_PACKAGES

_ARCHIVE = re.compile(r"(?:https?|ftp)://[^\s{}'\"]+\.(?:tar\.\w+|tgz|rpm|zip)\b")


def _members(pin: Mapping[str, str], part: str, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """A .conda file has the parts `info` and `pkg`. The older format is one tar with both."""

    def pick(tar: tarfile.TarFile) -> dict[str, bytes]:
        chosen = (member for member in tar if member.isfile() and wanted(member.name))
        return {member.name: file.read() for member in chosen if (file := tar.extractfile(member))}

    if not pin["file"].endswith(".conda"):
        with tarfile.open(pin["path"], "r|bz2") as tar:
            return pick(tar)
    with (
        zipfile.ZipFile(pin["path"]) as archive,
        archive.open(f"{part}-{pin['file'].removesuffix('.conda')}.tar.zst") as packed,
        zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True) as stream,
        tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as tar,
    ):
        return pick(tar)


def _is_licence(path: str) -> bool:
    return path.startswith(("info/licenses/", "info/LICENSE", "share/licenses/")) or path == "LICENSE"


def _source(info: Mapping[str, bytes]) -> list[str]:
    """The recipe holds conda-forge's patches and build script, and names upstream's archives."""
    about = json.loads(info["info/about.json"])
    extra = about.get("extra") or {}
    recipe = info.get("info/recipe/rendered_recipe.yaml") or info.get("info/recipe/meta.yaml", b"")
    # A rendered recipe also names the conda packages that it was built with.
    archives = [url for url in _ARCHIVE.findall(recipe.decode()) if not re.search("/(linux-64|noarch)/", url)]
    by_name = {PurePosixPath(url).name: url for url in reversed(archives)}  # the others are mirrors
    built = [f"{extra['remote_url']} at {extra['sha']}"] if extra.get("remote_url") and "sha" in extra else []
    places = [f"the source RPM of {url}" if url.endswith(".rpm") else url for url in sorted(by_name.values())]
    return places + built


def describe(pin: Mapping[str, str]) -> tuple[Package, dict[str, str]]:
    """The package, and the sha256 of each of its files by the path at which it is installed."""
    info = _members(pin, "info", lambda path: path.startswith("info/"))
    index = json.loads(info["info/index.json"])
    name, version = index["name"], index["version"]
    texts = {path: data for path, data in info.items() if _is_licence(path)}
    package = Package(
        "conda",
        name,
        version,
        licences.expression(name, index.get("license", "")),
        "conda-forge",
        source=_source(info),
        cpes=cpe.names(name, version),
        depends=sorted({re.split(r"[^\w.-]", spec)[0] for spec in index.get("depends", [])}),
        texts={
            path.removeprefix("info/licenses/"): data.decode(errors="replace")
            for path, data in sorted((texts or _members(pin, "pkg", _is_licence)).items())
        },
    )
    hashes = {
        re.sub("^usr/site-packages", SITE_PACKAGES, f"usr/{each['_path']}"): each.get("sha256", "")
        for each in json.loads(info["info/paths.json"])["paths"]
    }
    # The installer writes a noarch package's commands.
    for command in json.loads(info.get("info/link.json", b"{}")).get("noarch", {}).get("entry_points", []):
        hashes[f"usr/bin/{command.partition('=')[0].strip()}"] = ""
    return package, hashes
