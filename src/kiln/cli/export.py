"""Write a release, with its record and signatures, as one file for a site with no network."""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.errors import UsageError
from kiln.release.oci import bundle, refs
from kiln.system import text
from kiln.system.progress import note
from kiln.system.text import table

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    parser.add_argument("file", type=Path, metavar="FILE", help="the bundle to write")
    parser.add_argument("--base", metavar="REF", help="the release that the site has; its blobs are left out")
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if args.file.resolve() == args.ledger.resolve():
        raise UsageError(f"{args.file} is the ledger; name another file for the bundle")
    image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
    base = (
        None if args.base is None else refs.resolve(args.base, ledger=args.ledger, plain_http=args.plain_http)
    )
    if image.record is None:
        note(f"{image.name} has no record")
    bundle.write(image, args.file, base)
    size, needs = args.file.stat().st_size, base.digest if base else None
    if args.json:
        _options.print_json({"file": str(args.file), "bytes": size, "digest": image.digest, "base": needs})
    else:
        table(
            [("wrote", f"{args.file}, {text.size(size)}"), ("needs", needs), ("digest", image.digest)],
            indent="",
        )
    return 0
