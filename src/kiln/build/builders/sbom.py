"""The image's packages as an SPDX 2.3 document."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from kiln.build.builders import cpe


def purl(package: Mapping[str, str], *, local: bool = False) -> str:
    """A local file keeps its package's name, since that package's advisories may hold for it too."""
    name, version = quote(package["name"]), quote(package["version"])
    if package["kind"] == "conda":
        return f"pkg:conda/{name}@{version}?channel=conda-forge"
    return f"pkg:pypi/{name}@{version}" + (f"?checksum=sha256:{package['sha256']}" if local else "")


def _licence(text: str) -> dict[str, str]:
    """SPDX takes only listed licences. What a package says in other words is kept as a comment."""
    try:
        if "LicenseRef-" not in (expression := canonicalize_license_expression(text)):
            return {"licenseDeclared": expression}
    except InvalidLicenseExpression:
        pass
    return {"licenseDeclared": "NOASSERTION", **({"licenseComments": text} if text else {})}


def _element(kind: str, name: str, sha256: str) -> dict[str, Any]:
    return {
        "SPDXID": re.sub(r"[^A-Za-z0-9.]", "-", f"SPDXRef-{kind}-{name}"),
        "name": name,
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": False,
        "checksums": [{"algorithm": "SHA256", "checksumValue": sha256}],
    }


def _reference(category: str, kind: str, locator: str) -> dict[str, str]:
    return {"referenceCategory": category, "referenceType": kind, "referenceLocator": locator}


def _package(package: dict[str, str], local: bool) -> dict[str, Any]:
    names = cpe.names(package["name"], package["version"]) if package["kind"] == "conda" else []
    references = [_reference("PACKAGE-MANAGER", "purl", purl(package, local=local))]
    references += [_reference("SECURITY", "cpe23Type", name) for name in names]
    return {
        **_element(package["kind"], package["name"], package["sha256"]),
        "versionInfo": package["version"],
        "packageFileName": package["file"],
        "externalRefs": references,
        **({"sourceInfo": "a local file, not from a package index"} if local else {}),
        **_licence(package["license"]),
    }


def document(
    record: Mapping[str, Any],
    packages: list[dict[str, str]],
    created: str,
    inputs: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """`inputs` are the pins."""
    local = {pin["sha256"] for pin in inputs if pin.get("local")}
    name = f"kiln-{record['arm']}"
    image = _element("image", name, record["digest"].partition(":")[2])
    image |= {"versionInfo": record["digest"], "primaryPackagePurpose": "CONTAINER"}
    parts = [_package(package, package["sha256"] in local) for package in packages]
    patches = [_element("patch", patch["name"], patch["sha256"]) for patch in record["patches"]]
    relations = [
        ("SPDXRef-DOCUMENT", "DESCRIBES", image["SPDXID"]),
        *((image["SPDXID"], "CONTAINS", part["SPDXID"]) for part in parts),
        *((patch["SPDXID"], "PATCH_APPLIED", "SPDXRef-pypi-vllm") for patch in patches),
    ]
    return {
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": name,
        "documentNamespace": f"urn:kiln:sbom:{record['digest']}",
        "creationInfo": {"created": created, "creators": ["Tool: kiln"]},
        "packages": [image, *parts, *patches],
        "relationships": [
            {"spdxElementId": source, "relationshipType": kind, "relatedSpdxElement": target}
            for source, kind, target in relations
        ],
    }
