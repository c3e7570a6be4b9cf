"""The third-party packages that a release's SBOM lists."""

from dataclasses import dataclass
from typing import TypedDict

from packaging.utils import canonicalize_name

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.release.oci import attachments
from kiln.release.oci.image import Image


class _Reference(TypedDict):
    referenceType: str
    referenceLocator: str


class _Named(TypedDict):
    SPDXID: str
    name: str


class _Package(_Named, total=False):
    versionInfo: str
    externalRefs: list[_Reference]


class _Relationship(TypedDict):
    spdxElementId: str
    relationshipType: str
    relatedSpdxElement: str


class _Sbom(TypedDict):
    documentNamespace: str
    packages: list[_Package]
    relationships: list[_Relationship]


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    purl: str
    products: tuple[str, ...]  # its names in CPEs: glibc is the package sysroot_linux-64
    inside: tuple[str, ...]  # the packages that bundle it

    def is_named(self, wanted: str) -> bool:
        """`wanted` is NAME, NAME@VERSION or a purl."""
        name, _, version = wanted.partition("@")
        names = map(canonicalize_name, (self.name, *self.products))
        return wanted == self.purl or (canonicalize_name(name) in names and version in ("", self.version))

    @property
    def can_match(self) -> bool:
        """A library in no package index is found in advisories only by a CPE, which needs its version."""
        return bool(self.products) or not self.purl.startswith("pkg:generic/")


def has_sbom(image: Image) -> bool:
    return attachments.SBOM in image.attachments


def sbom(image: Image) -> bytes:
    if (data := image.attachment(attachments.SBOM)) is None:
        raise KilnError(f"{image.name} has no SBOM, so kiln cannot say what is in it")
    return data


def of(image: Image) -> dict[str, Package]:
    """By their SPDXID."""
    what = f"{image.name}: {attachments.SBOM}"
    document = schema.typed(schema.decode(sbom(image), what), _Sbom, what)
    if document["documentNamespace"] != f"urn:kiln:sbom:{image.digest}":
        raise KilnError(f"{what} describes another image")
    listed = {each["SPDXID"]: each for each in document["packages"] if _locators(each, "purl")}
    inside: dict[str, list[str]] = {}
    for edge in document["relationships"]:
        if edge["relationshipType"] == "CONTAINS" and (owner := listed.get(edge["spdxElementId"])):
            inside.setdefault(edge["relatedSpdxElement"], []).append(owner["name"])
    return {
        identifier: Package(
            each["name"],
            each.get("versionInfo", ""),
            _locators(each, "purl")[0],
            tuple(part for cpe in _locators(each, "cpe23Type") for part in cpe.split(":")[4:5]),
            tuple(inside.get(identifier, ())),
        )
        for identifier, each in listed.items()
    }


def _locators(package: _Package, kind: str) -> list[str]:
    references = package.get("externalRefs", [])
    return [each["referenceLocator"] for each in references if each["referenceType"] == kind]
