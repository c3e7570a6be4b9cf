"""Pin a candidate that has passed every gate the channel demands, against the release now pinned."""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.cli._show import print_release
from kiln.formats.oci import DIGEST
from kiln.gate import promotion
from kiln.gate.judge.attempts import Wanted
from kiln.release.oci.names import Reference
from kiln.release.weights import listing

GROUP = "gate"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    parser.add_argument("image", metavar="REPO@sha256:DIGEST", help="the candidate, as given to `kiln gate`")
    parser.add_argument(
        "--evidence",
        type=Path,
        metavar="FOLDER",
        help="one run's folder, or where runs are kept (default: evidence, beside the ledger)",
    )
    _options.add_launch(parser)
    parser.add_argument("--weights", metavar="LIST", help="as given to `kiln gate`, or that list's digest")
    _options.add_authorship(parser)
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    weights = args.weights
    if weights and not DIGEST.fullmatch(weights):
        weights = listing.load(Path(weights)).digest
    entry = promotion.promote(
        args.ledger,
        args.channel,
        Reference.parse(args.image),
        wanted=Wanted("", _options.launch(args), bool(args.serve_args or args.env), weights),
        folder=args.evidence or promotion.default_root(args.ledger),
        plain_http=args.plain_http,
        reason=args.reason,
        by=args.by,
    )
    if args.json:
        _options.print_json(entry.report())
    else:
        print_release(entry)
    return 0
