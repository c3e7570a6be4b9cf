"""What a package carries of other projects: libraries, Rust crates and vendored Python packages."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from kiln.build.builders.inventory import cpe, libraries, licences, wheels
from kiln.build.builders.inventory.libraries import Library
from kiln.build.builders.inventory.package import Package, Read
from kiln.errors import KilnError
from kiln.formats.schema import Json

UNKNOWN = "unknown"
_NO_VERSION = "Neither its files nor its wheel states a version, so no scanner can match it."
# PEP 770's folder, and pip's list of what it vendors.
_OWN_SBOM = re.compile(r"\.dist-info/sboms/.*\.json$|/_vendor/bom\.cdx\.json$")


def _components(owner: Package, paths: Sequence[str], read: Read) -> Iterator[Json]:
    """What the package's own CycloneDX documents list, but for itself and what only built it."""
    for path in filter(_OWN_SBOM.search, paths):
        try:
            document = json.loads(read(path))
        except ValueError as error:
            raise KilnError(f"{owner.name}'s own SBOM, {path}, is not valid JSON: {error}") from None
        for each in document.get("components", []):
            itself = each.get("purl", "").startswith(f"pkg:pypi/{owner.name}@") or (
                canonicalize_name(each["name"]) == owner.name
                and not each.get("purl", "").startswith("pkg:cargo/")
            )
            if not itself and each.get("scope") != "excluded":
                yield each


def _from_component(owner: Package, component: Json) -> Package:
    kind = match[1] if (match := re.match("pkg:(cargo|pypi)/", component.get("purl", ""))) else "generic"
    name = canonicalize_name(component["name"]) if kind == "pypi" else component["name"]
    version = component.get("version") or UNKNOWN
    stated = [
        each.get("expression") or each["license"].get("id") or each["license"].get("name", "")
        for each in component.get("licenses", [])
    ]
    licence = " AND ".join(f"({each})" if len(stated) > 1 and " " in each else each for each in stated)
    return Package(
        kind,
        name,
        version,
        licences.expression(name, licence),
        re.sub(r"\s*<[^>]*>", "", component.get("author", "")) or owner.supplier,
        source=[each["url"] for each in component.get("externalReferences", []) if each["type"] == "vcs"],
        # Without a purl the name is only a label: Pillow's "zlib" is zlib-ng.
        cpes=cpe.names(name, version)
        if kind == "generic" and "purl" in component and version != UNKNOWN
        else [],
        comment=_NO_VERSION if version == UNKNOWN else "",
    )


def _version(library: Library, path: str, read: Read) -> str | None:
    if library.in_bytes and (inside := re.search(library.in_bytes, read(path))):
        return library.version.format(inside[1].decode())
    if library.in_name and (named := re.search(library.in_name, path.rpartition("/")[2])):
        return library.version.format(named[1])
    return None


def _from_files(
    owner: Package, library: Library, paths: list[str], read: Read, stated: Json
) -> Iterator[Package]:
    # A distribution's version ends in its own release, as in 8.5.0-30.el8.
    told = stated.get("version", "").partition("-")[0]
    versions = {path: told or _version(library, path, read) for path in paths}
    by_version = defaultdict(list)
    for path, version in versions.items():
        # A file that states no version goes with one in its folder that does.
        beside = (found for other, found in versions.items() if found and _folder(other) == _folder(path))
        by_version[version or next(beside, UNKNOWN)].append(path)
    built_as = [f"the source RPM of {unquote(stated['purl'].partition('?')[0])}"] if "purl" in stated else []
    for version, files in by_version.items():
        yield Package(
            "generic",
            library.name,
            version,
            library.licence,
            owner.supplier,
            source=built_as + ([library.source] if library.source else []),
            cpes=[cpe.name(library.cpe, version)] if library.cpe and version != UNKNOWN else [],
            comment=_NO_VERSION if version == UNKNOWN else "",
            files=files,
        )


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def find(owner: Package, paths: Sequence[str], read: Read) -> Iterator[Package]:
    """`paths` are the owner's files, relative to site-packages."""
    components = list(_components(owner, paths, read))
    copies = defaultdict(list)
    for path in paths:
        # NVIDIA's own wheels hold the originals.
        if not path.startswith("nvidia/") and (library := libraries.find(path)):
            copies[library].append(path)
    for library, files in copies.items():
        stated = next((each for each in components if each["name"] == library.known_as), {})
        yield from _from_files(owner, library, files, read, stated)
    for each in components:
        # auditwheel's RPMs and Pillow's libraries are listed above, if the wheel really holds them.
        is_file = each.get("purl", "").startswith("pkg:rpm/") or (
            "purl" not in each
            and (each.get("scope") == "optional" or any(library.name in each["name"] for library in copies))
        )
        if not is_file:
            yield _from_component(owner, each)
    for path in paths:
        # A conda package's own dist-info counts too, since scanners match that by its name on PyPI.
        if path.endswith(".dist-info/METADATA") and (path.count("/") > 1 or owner.kind == "conda"):
            own = [other for other in paths if other.startswith(f"{_folder(path)}/")]
            yield wheels.describe(wheels.metadata(read(path)), own, read)
