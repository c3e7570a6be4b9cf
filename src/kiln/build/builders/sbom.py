"""The image's packages as an SPDX 2.3 document."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kiln.build.builders.inventory import cpe, licences
from kiln.build.builders.inventory.package import Package, purl
from kiln.formats.notices import NOTICES
from kiln.formats.schema import Json

_Relation = tuple[str, str, str]
_KILNS = {
    "supplier": "Organization: kiln",
    "licenseDeclared": "NONE",
    "licenseComments": "kiln has no licence stated. What derives from another package keeps that one's.",
}
# Layers that kiln compiles from another package's source.
_COMPILED_FROM = {
    "csrc": "vllm",
    "flashinfer-modules": "flashinfer-python",
    "marlin": "vllm",
    "precompiled": "vllm",
}


def _id(*words: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]", "-", "-".join(["SPDXRef", *words]))


def _id_of(package: Package) -> str:
    if package.inside:
        # A name may be written with "_" in one crate and with "-" in another.
        return _id("bundled", package.kind, package.name.replace("_", "."), package.version)
    return _id(package.kind, package.name)


def _element(identifier: str, name: str, version: str, sha256: str | None) -> Json:
    return {
        "SPDXID": identifier,
        "name": name,
        "versionInfo": version,
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": False,
        **({"checksums": [{"algorithm": "SHA256", "checksumValue": sha256}]} if sha256 else {}),
    }


def _reference(category: str, kind: str, locator: str) -> dict[str, str]:
    return {"referenceCategory": category, "referenceType": kind, "referenceLocator": locator}


def _package(package: Package, pin: Mapping[str, str], local: bool) -> Json:
    locator = purl(package.kind, package.name, package.version, pin["sha256"] if local else None)
    references = [_reference("PACKAGE-MANAGER", "purl", locator)]
    references += [_reference("SECURITY", "cpe23Type", name) for name in package.cpes]
    # SPDX reads what stands in brackets as an address.
    supplier = " ".join(re.sub(r"[()]", " ", package.supplier).split())
    optional = {
        "packageFileName": pin.get("file"),
        "sourceInfo": "a local file, not from a package index" if local else "; ".join(package.source),
        "comment": " ".join([package.comment, *package.files]).strip(),
    }
    return {
        **_element(_id_of(package), package.name, package.version, pin.get("sha256")),
        "supplier": f"Organization: {supplier}",
        "licenseDeclared": package.licence or "NOASSERTION",
        "externalRefs": references,
        **{key: value for key, value in optional.items() if value},
    }


def _third_party(inventory: Sequence[Package], pins: Mapping[str, Json], builder: str) -> list[Package]:
    """The inventory knows the base layers. A package in an arm's own layer is listed as that layer says."""
    known = {_id_of(package) for package in inventory}
    added = [
        Package(
            pin["kind"],
            pin["name"],
            pin["version"],
            licences.expression(pin["name"], pin["license"]),
            builder,
            cpes=cpe.names(pin["name"], pin["version"]) if pin["kind"] == "conda" else [],
        )
        for identifier, pin in pins.items()
        if identifier not in known
    ]
    return [*inventory, *added]


def _edges(packages: Sequence[Package], image: str) -> Iterator[_Relation]:
    installed = {package.purl: _id_of(package) for package in packages if not package.inside}
    for package in packages:
        own = _id_of(package)
        yield from ((owner, "CONTAINS", own) for owner in [installed[p] for p in package.inside] or [image])
        needed = (_id(package.kind, name) for name in package.depends)
        yield from ((own, "DEPENDS_ON", other) for other in needed if other in installed.values())


def _own_terms(packages: Sequence[Package]) -> list[Json]:
    names = {name for package in packages for name in re.findall(r"LicenseRef-[\w.-]+", package.licence)}
    text = f"Each package's own text is in the image's /{NOTICES}, which `kiln notices` prints."
    return [
        {"licenseId": name, "name": name.removeprefix("LicenseRef-"), "extractedText": text}
        for name in sorted(names)
    ]


def document(
    record: Mapping[str, Any],
    layers: Sequence[Json],
    inventory: Sequence[Package],
    created: str,
    inputs: Sequence[Mapping[str, Any]],
) -> Json:
    """`layers` holds each layer.json, marked `base` or `extra` if it is one. `inputs` are the pins."""
    local = {pin["sha256"] for pin in inputs if pin.get("local")}
    pins = {_id(pin["kind"], pin["name"]): pin for layer in layers for pin in layer.get("packages", [])}
    name, builder = f"kiln-{record['arm']}", f"The author of the arm {record['arm']}"
    image = _element(_id("image", name), name, record["digest"], record["digest"].partition(":")[2])
    image |= {**_KILNS, "primaryPackagePurpose": "CONTAINER"}
    packages = _third_party(inventory, pins, builder)
    relations = [("SPDXRef-DOCUMENT", "DESCRIBES", image["SPDXID"]), *_edges(packages, image["SPDXID"])]
    elements = [image]
    for package in packages:
        pin = pins.get(_id_of(package), {})
        elements.append(_package(package, pin, pin.get("sha256") in local))

    # Each layer above the base is a package, which owns that layer's files.
    for number, layer in enumerate(layers):
        if layer.get("base"):
            continue
        identifier, sha256 = _id("layer", str(number), layer["name"]), layer["digest"].partition(":")[2]
        theirs = {"supplier": f"Organization: {builder}", "licenseDeclared": "NOASSERTION"}
        element = _element(identifier, f"kiln-{layer['name']}", sha256[:12], sha256)
        elements.append(element | (theirs if layer.get("extra") else _KILNS))
        relations.append((image["SPDXID"], "CONTAINS", identifier))
        if layer["name"] in _COMPILED_FROM and not layer.get("extra"):
            relations.append((identifier, "GENERATED_FROM", _id("pypi", _COMPILED_FROM[layer["name"]])))
    for patch in record["patches"]:
        identifier = _id("patch", patch["name"])
        elements.append(_element(identifier, patch["name"], patch["sha256"][:12], patch["sha256"]) | _KILNS)
        relations.append((identifier, "PATCH_APPLIED", _id("pypi", "vllm")))
    return {
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": name,
        "documentNamespace": f"urn:kiln:sbom:{record['digest']}",
        "creationInfo": {"created": created, "creators": ["Organization: kiln", "Tool: kiln"]},
        "packages": elements,
        "hasExtractedLicensingInfos": _own_terms(packages),
        "relationships": [
            {"spdxElementId": source, "relationshipType": kind, "relatedSpdxElement": target}
            for source, kind, target in relations
        ],
    }
