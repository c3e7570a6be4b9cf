"""Write a release, with its record and signatures, as one file for a site with no network.

A channel's bundle also carries its settings, its list of weights and its evidence, for `kiln pin --from`.
"""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.errors import UsageError
from kiln.gate.evidence import default_root
from kiln.gate.travel.parcel import Parcel
from kiln.release.ledger import ledger_file
from kiln.release.oci import bundle, refs
from kiln.system import text
from kiln.system.progress import note

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    parser.add_argument("file", type=Path, metavar="FILE", help="the bundle to write")
    parser.add_argument("--base", metavar="REF", help="the release that the site has; its blobs are left out")
    parser.add_argument(
        "--evidence", type=Path, metavar="FOLDER", help="where the channel's gate runs are kept, if elsewhere"
    )
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if args.file.resolve() == args.ledger.resolve():
        raise UsageError(f"{args.file} is the ledger; name another file for the bundle")
    image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
    base = (
        None if args.base is None else refs.resolve(args.base, ledger=args.ledger, plain_http=args.plain_http)
    )
    if base and Path(image.store.name).resolve() == args.file.resolve():
        raise UsageError(f"{args.file} holds all of the image, and would keep only a part; name another file")
    if image.record is None:
        note(f"{image.name} has no record")
    release = None
    if isinstance(image, refs.Pinned):
        channel = ledger_file.read(args.ledger).get(image.entry.channel)
        release = Parcel.of(channel, image.entry, args.evidence or default_root(args.ledger)).encode()
    elif args.evidence:
        raise UsageError("--evidence is for exporting a channel")
    bundle.write(image, args.file, base, release)
    size, needs = args.file.stat().st_size, base.digest if base else None
    result = {"file": str(args.file), "bytes": size, "digest": image.digest, "base": needs}
    rows = [("wrote", f"{args.file}, {text.size(size)}"), ("needs", needs), ("digest", image.digest)]
    _options.print_result(args, result, *text.columns(rows, ""))
    return 0
