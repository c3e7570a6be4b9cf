"""A channel's demand that a new release adds no finding of some severity. A rollback never comes here."""

from pathlib import Path

from kiln.errors import KilnError
from kiln.release.ledger.channel import Channel
from kiln.release.oci.image import Image
from kiln.release.oci.refs import Pinned
from kiln.release.scanning import findings, grype
from kiln.system.progress import note
from kiln.system.text import columns


def _current(
    channel: Channel, scanner: grype.Scanner, ledger: Path, plain_http: bool
) -> list[findings.Finding]:
    if channel.current is None:
        return []
    try:
        pinned = Pinned(channel.current, channel.policy, ledger, plain_http)
        return findings.scan(pinned, scanner, channel.policy.signer).findings
    except (KilnError, OSError) as error:
        note(f"warning: every finding counts as new, since the pinned release cannot be scanned: {error}")
        return []


def require_nothing_new(channel: Channel, image: Image, ledger: Path, plain_http: bool) -> None:
    """Both releases are scanned now, with one database, so a new advisory on what both hold stops nothing."""
    severity = channel.policy.severity
    if severity is None or (channel.current and channel.current.image.digest == image.digest):
        return
    demand = f"{channel.name} refuses a release that adds a finding of severity {severity} or worse"
    if (advisories := grype.database()) is None:
        raise KilnError(f"{demand}, so it must be scanned; set {grype.VARIABLE} to a database of advisories")
    with grype.opened(advisories) as scanner:
        found = findings.scan(image, scanner, channel.policy.signer).findings
        added = findings.beyond(found, _current(channel, scanner, ledger, plain_http))
    if refused := [each for each in added if each.is_open and each.reaches(severity)]:
        rows = columns((each.severity, each.id, each.package.purl) for each in refused)
        raise KilnError(
            "\n".join([f"{demand}, and {image.name} adds:", *rows])
            + "\nMove those packages, or say with `kiln vex` why an advisory does not reach you. "
            f"`kiln policy {channel.name} --refuse-new nothing` lifts the demand"
        )
    note(
        f"{image.name} adds no open finding of severity {severity} or worse, by advisories of {scanner.built}"
    )


def require_same_baseline(seen: Channel, channel: Channel) -> None:
    """The scan runs before the ledger is locked."""
    if channel.policy.severity and (seen.policy.severity, seen.current) != (
        channel.policy.severity,
        channel.current,
    ):
        raise KilnError(f"{channel.name} changed while the image was being scanned; try again")
