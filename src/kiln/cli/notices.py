"""Print the licence of each package in an image, and where the source of each copyleft package is."""

import argparse

from kiln.cli import _options
from kiln.release import notices
from kiln.release.oci import refs
from kiln.system import text

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
    found = notices.read(image).decode(errors="replace")
    shown = text.printable_lines("\n".join(found.splitlines()))
    _options.print_result(args, {"digest": image.digest, "notices": found}, shown)
    return 0
