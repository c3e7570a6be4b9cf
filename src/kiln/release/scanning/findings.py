"""What a release is open to, and how that differs from another release."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.release.ledger.entries import SEVERITIES
from kiln.release.oci.image import Image
from kiln.release.scanning import packages, verdicts
from kiln.release.scanning.grype import Match, Scanner
from kiln.release.scanning.openvex import Verdict
from kiln.release.scanning.packages import Package


@dataclass(frozen=True)
class Finding:
    id: str
    aliases: tuple[str, ...]
    severity: str
    package: Package
    fixed_in: tuple[str, ...]
    verdict: Verdict | None

    @property
    def is_open(self) -> bool:
        return not (self.verdict and self.verdict.excuses)

    def reaches(self, severity: str) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)

    def is_judged_by(self, verdict: Verdict) -> bool:
        ids = map(str.upper, (self.id, *self.aliases))
        return verdict.id.upper() in ids and verdict.purl in ("", self.package.purl)

    def to_json(self) -> Json:
        return asdict(self) | {"open": self.is_open}


@dataclass(frozen=True)
class Scan:
    findings: list[Finding]  # the worst first
    unused: list[Verdict]  # on nothing that was found, as after a slip in an id
    unmatchable: list[Package]


def _finding(match: Match, package: Package, judged: Sequence[Verdict]) -> Finding:
    found = match["vulnerability"]
    aliases = tuple(sorted({each["id"] for each in match["relatedVulnerabilities"]} - {found["id"]}))
    severity = found["severity"].lower() if found["severity"].lower() in SEVERITIES else "unknown"
    finding = Finding(found["id"], aliases, severity, package, tuple(found["fix"]["versions"]), None)
    return replace(finding, verdict=next(filter(finding.is_judged_by, reversed(judged)), None))


def scan(image: Image, scanner: Scanner, key: str | None) -> Scan:
    """With a `key`, only the verdicts that it signed count."""
    listed = packages.of(image)
    judged = verdicts.read(image, key)
    found = set()
    for match in scanner.matches(packages.sbom(image), image.name):
        if (name := f"SPDXRef-{match['artifact']['id']}") not in listed:
            raise KilnError(f"Grype has a finding in {name!r}, which the SBOM of {image.name} does not list")
        found.add(_finding(match, listed[name], judged))
    return Scan(
        sorted(found, key=lambda each: (-SEVERITIES.index(each.severity), each.id, each.package.purl)),
        [verdict for verdict in judged if not any(each.is_judged_by(verdict) for each in found)],
        [package for package in listed.values() if not package.can_match],
    )


def _places(finding: Finding) -> set[tuple[str, str, str]]:
    """Not its version: a move from one affected version to another mends nothing, and adds nothing."""
    package = finding.package
    return {(finding.id, package.purl.partition("@")[0], owner) for owner in package.inside or ("",)}


def beyond(findings: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    """Those of `findings` that the other release lacks, or has only inside other packages."""
    known = {place for finding in others for place in _places(finding)}
    return [finding for finding in findings if _places(finding) - known]


def compare(old: Sequence[Finding], new: Sequence[Finding]) -> dict[str, list[Finding]]:
    """`judged` are the new release's findings that both have, under different verdicts."""
    added = beyond(new, old)

    def said(finding: Finding) -> str | None:
        return finding.verdict.describe() if finding.verdict else None

    def is_rejudged(finding: Finding) -> bool:
        return all(said(each) != said(finding) for each in old if _places(each) & _places(finding))

    judged = [finding for finding in new if finding not in added and is_rejudged(finding)]
    return {"added": added, "mended": beyond(old, new), "judged": judged}
