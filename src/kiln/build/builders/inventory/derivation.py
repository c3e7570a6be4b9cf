"""The layer of notices and package metadata, with `inventory.json` beside it for the SBOM."""

import dataclasses
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from kiln.build.builders.inventory import bundled, conda, notices, ownership, scanners, wheels
from kiln.build.builders.inventory.package import Package, Read
from kiln.build.builders.layer import writing
from kiln.build.builders.places import SITE_PACKAGES
from kiln.formats.notices import LAYER, NOTICES
from kiln.formats.schema import Json


def _load(layer: str, name: str) -> Json:
    loaded: Json = json.loads(Path(layer, name).read_bytes())
    return loaded


def _with_bundled(owner: Package, paths: list[str], read: Read) -> Iterator[Package]:
    yield owner
    for package in bundled.find(owner, sorted(paths), read):
        package.inside = [owner.purl]
        package.files = [f"/{SITE_PACKAGES}/{path}" for path in package.files]
        yield package


def _system(spec: Json, layer: str) -> Iterator[Package]:
    installed = {each["file"] for each in _load(layer, "layer.json")["packages"]}
    described = [conda.describe(pin) for pin in spec["conda"] if pin["file"] in installed]
    files = _load(layer, "files.json")
    owners = ownership.of_system(files, {package.name: hashes for package, hashes in described})
    ownership.check("system", files, owners)
    site = Path(spec["system"], SITE_PACKAGES)
    for package, _ in described:
        package.files = [f"/{path}" for path, owner in owners.items() if owner == package.name]
        prefix = f"/{SITE_PACKAGES}/"
        paths = [path.removeprefix(prefix) for path in package.files if path.startswith(prefix)]
        yield from _with_bundled(package, paths, lambda path: (site / path).read_bytes())


def _wheels(spec: Json, layers: list[str]) -> list[Package]:
    pins = {pin["file"]: pin["path"] for pin in spec["wheels"]}
    found: list[Package] = []
    metadata = {}
    for layer in layers:
        about = _load(layer, "layer.json")
        ownership.check(about["name"], _load(layer, "files.json"), _load(layer, "owners.json"))
        for wheel in about["packages"]:
            with zipfile.ZipFile(pins[wheel["file"]]) as archive:
                paths = [path for path in archive.namelist() if not path.endswith("/")]
                own = next(p for p in paths if p.endswith(".dist-info/METADATA") and p.count("/") == 1)
                fields = metadata[wheel["name"]] = wheels.metadata(archive.read(own))
                found += _with_bundled(wheels.describe(fields, paths, archive.read), paths, archive.read)
    needs = wheels.dependencies(metadata)
    for package in found:
        package.depends = [] if package.inside else needs[package.name]
    return found


def _merged(packages: list[Package]) -> list[Package]:
    """What several packages bundle in one version is listed once."""
    merged: dict[tuple[bool, str], Package] = {}
    for package in packages:
        if (first := merged.setdefault((bool(package.inside), package.purl), package)) is not package:
            first.inside = sorted({*first.inside, *package.inside})
            first.files += package.files
            first.source += [place for place in package.source if place not in first.source]
    return [merged[key] for key in sorted(merged)]


def build(spec: Json, out: Path) -> None:
    system, *others = spec["layers"]
    stub, _ = conda.describe(spec["stub"])
    packages = _merged([*_system(spec, system), stub, *_wheels(spec, others)])
    with writing(LAYER, out) as layer:
        layer.file(NOTICES, notices.text(packages).encode())
        for path, data, executable in scanners.files(packages):
            layer.file(path, data, executable)
    for package in packages:
        package.texts, package.files = {}, package.files if package.inside else []
    (out / "inventory.json").write_text(json.dumps([dataclasses.asdict(package) for package in packages]))
