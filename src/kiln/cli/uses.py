"""Say which channels run a package, also where a wheel bundles it.

Each channel's pinned release is looked at, and the one last deployed if that is another.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from kiln.cli import _options, _scanning
from kiln.errors import KilnError
from kiln.formats.oci import short
from kiln.release.ledger import ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.oci.refs import Pinned
from kiln.release.scanning import packages
from kiln.system.progress import say
from kiln.system.text import columns

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="NAME[@VERSION]", help="such as openssl, glibc or libpng@1.6.58")
    _options.add_reading(parser)


def _releases(channel: Channel) -> Iterator[tuple[str, Entry]]:
    if channel.current:
        yield "pinned", channel.current
        for deployed, _ in channel.deployments[-1:]:
            if deployed.image.digest != channel.current.image.digest:
                yield "deployed", deployed


def run(args: argparse.Namespace) -> int:
    if not args.ledger.exists():
        raise KilnError(f"there is no ledger at {args.ledger}; name yours with --ledger or KILN_LEDGER")
    found, unknown = [], []
    for name, channel in sorted(ledger_file.read(args.ledger).channels.items()):
        for state, entry in _releases(channel):
            release = {"channel": name, "release": state, "digest": entry.image.digest}
            try:
                held = packages.of(Pinned(entry, channel.policy, args.ledger, args.plain_http))
            except (KilnError, OSError) as error:
                say(f"cannot say for {name}: {error}")
                unknown.append(release)
                continue
            found += [(release, package) for package in held.values() if package.is_named(args.package)]
    result = {"found": [release | asdict(each) for release, each in found], "unknown": unknown}
    rows = [(r["channel"], r["release"], short(r["digest"]), _scanning.named(each)) for r, each in found]
    lines = columns(rows, "") or [f"no {'other ' if unknown else ''}channel's SBOM lists that package"]
    _options.print_result(args, result, *lines)
    return 1 if unknown else 0
