"""One package of the image, whatever its ecosystem."""

from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

Read = Callable[[str], bytes]


def purl(kind: str, name: str, version: str, local: str | None = None) -> str:
    """`local` is the sha256 of a local file, which keeps its package's name: the same advisories may hold."""
    qualifier = "?channel=conda-forge" if kind == "conda" else f"?checksum=sha256:{local}" if local else ""
    return f"pkg:{kind}/{quote(name, safe='')}@{quote(version)}{qualifier}"


@dataclass
class Package:
    kind: str  # a purl's type: conda, pypi, cargo or generic
    name: str
    version: str
    licence: str  # an SPDX expression, or empty
    supplier: str
    source: list[str] = field(default_factory=list)  # where the source is, a line for each place
    cpes: list[str] = field(default_factory=list)
    comment: str = ""
    depends: list[str] = field(default_factory=list)  # names of packages of the same kind
    inside: list[str] = field(default_factory=list)  # the purls of the packages that bundle this one
    files: list[str] = field(default_factory=list)  # only of conda packages and bundled libraries
    texts: dict[str, str] = field(default_factory=dict)  # licence texts, by file name

    @property
    def purl(self) -> str:
        return purl(self.kind, self.name, self.version)
