"""List the advisories that a release is open to, from a database that you bring. It needs no network.

`kiln diff --advisories` says what a candidate mends or adds, and `kiln vex` records a verdict.
"""

import argparse
from dataclasses import asdict

from kiln.cli import _options, _scanning
from kiln.errors import KilnError, UsageError
from kiln.release.ledger.entries import SEVERITIES
from kiln.release.oci import refs
from kiln.release.scanning import findings, grype
from kiln.release.signing.keys import fingerprint
from kiln.system.text import table

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    _scanning.add_database(parser)
    _scanning.add_key(parser)
    parser.add_argument(
        "--fail-on", choices=SEVERITIES, help="exit with 1 if an open finding is this bad or worse"
    )
    _options.add_reading(parser)


def _show(scan: findings.Scan) -> None:
    sections: dict[str, list[tuple[str, ...]]] = {
        "Open": [_scanning.row(each) for each in scan.findings if each.is_open],
        "Excused by a verdict": [_scanning.row(each) for each in scan.findings if not each.is_open],
        "Verdicts on nothing that was found": [(each.id, each.purl, each.status) for each in scan.unused],
        "Not scanned, for want of a version or a CPE": [
            (_scanning.named(each),) for each in scan.unmatchable
        ],
    }
    for title, rows in sections.items():
        if rows or title == "Open":
            print(f"\n{title}: {len(rows)}")
            table(rows)


def run(args: argparse.Namespace) -> int:
    if (advisories := args.advisories or grype.database()) is None:
        raise UsageError(f"name Grype's database with --advisories FILE, or in {grype.VARIABLE}")
    image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
    key = _scanning.key(args, image)
    with grype.opened(advisories) as scanner:
        scan = findings.scan(image, scanner, key)
    signer = fingerprint(key) if key else None
    if args.json:
        about = {"digest": image.digest, "advisories_built": scanner.built, "signer": signer}
        _options.print_json(about | asdict(scan) | {"findings": [each.to_json() for each in scan.findings]})
    else:
        whose = f"those signed by {signer}" if signer else "all, with their signatures unchecked"
        table([("digest", image.digest), ("advisories", f"built {scanner.built}"), ("verdicts", whose)], "")
        _show(scan)
    if args.fail_on and any(each.is_open and each.reaches(args.fail_on) for each in scan.findings):
        raise KilnError(f"{image.name} is open to a finding of severity {args.fail_on} or worse")
    return 0
