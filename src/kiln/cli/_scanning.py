"""What `scan`, `vex` and `diff` share: their options, and findings as rows."""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.release.oci.image import Image
from kiln.release.oci.refs import Pinned
from kiln.release.scanning import findings, grype, packages
from kiln.release.scanning.findings import Finding
from kiln.release.scanning.packages import Package
from kiln.release.signing.keys import read_public_key
from kiln.system.progress import note
from kiln.system.text import table

Changes = dict[str, list[Finding]]


def add_database(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--advisories",
        action=_options.Once,
        type=Path,
        metavar="FILE",
        help=f"Grype's database, as published (default: ${grype.VARIABLE})",
    )


def add_key(parser: argparse.ArgumentParser) -> None:
    words = "count only the verdicts that this cosign key signed (default: the channel's signer, or any)"
    _options.add_public_key(parser, "--key", words)


def key(args: argparse.Namespace, *images: Image) -> str | None:
    if args.key:
        return read_public_key(args.key)
    signers = (image.policy.signer for image in images if isinstance(image, Pinned))
    return next(filter(None, signers), None)


def named(package: Package) -> str:
    bundled = f" in {', '.join(package.inside)}" if package.inside else ""
    return f"{package.name}@{package.version}{bundled}"


def row(finding: Finding) -> tuple[str, ...]:
    return (
        finding.severity,
        " ".join((finding.id, *finding.aliases)),
        named(finding.package),
        f"fixed in {', '.join(finding.fixed_in)}" if finding.fixed_in else "no fix",
        finding.verdict.describe() if finding.verdict else "",
    )


def changes(args: argparse.Namespace, old: Image, new: Image) -> Changes | None:
    """None with no database, or for an image with no SBOM."""
    if (advisories := args.advisories or grype.database()) is None:
        if args.key:
            note("--key is not used, since no --advisories are given")
        return None
    if lacking := [image.name for image in (old, new) if not packages.has_sbom(image)]:
        note(f"{lacking[0]} has no SBOM, so findings are not compared")
        return None
    with grype.opened(advisories) as scanner:
        before, after = (findings.scan(image, scanner, key(args, new, old)).findings for image in (old, new))
    return findings.compare(before, after)


def show_changes(found: Changes) -> None:
    print("\nFindings" + ("" if any(found.values()) else ": unchanged"))
    table(
        (kind, *row(each)[:-1], row(each)[-1] or ("no verdict now" if kind == "judged" else ""))
        for kind, group in found.items()
        for each in group
    )
