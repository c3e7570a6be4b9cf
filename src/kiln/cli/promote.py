"""Pin a candidate that has passed every gate the channel demands, against the release now pinned.

If its image was gated with several settings or weights, repeat the options of the one that you mean.
"""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.cli._show import release_lines
from kiln.errors import UsageError
from kiln.formats.oci import DIGEST
from kiln.gate import promotion
from kiln.gate.evidence import default_root
from kiln.gate.judge.attempts import Wanted
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.release.oci.site_bundles import source_of
from kiln.release.weights import listing

GROUP = "gate"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    parser.add_argument("image", nargs="?", metavar="REPO@sha256:DIGEST", help="as given to `kiln gate`")
    parser.add_argument(
        "--arm", action=_options.Once, metavar="NAME", help="instead, the candidate of this name in the plan"
    )
    parser.add_argument(
        "--evidence",
        action=_options.Once,
        type=Path,
        metavar="FOLDER",
        help="one run's folder, or where runs are kept (default: evidence, beside the ledger)",
    )
    _options.add_launch(parser)
    parser.add_argument("--weights", metavar="LIST", help="as given to `kiln gate`, or that list's digest")
    _options.add_authorship(parser)
    _options.add_reading(parser)


def _wanted(args: argparse.Namespace, source: Reference | Path) -> Wanted:
    weights = args.weights
    if weights and not DIGEST.fullmatch(weights):
        weights = listing.load(Path(weights)).digest
    if isinstance(source, Path):
        digest = Bundle(source).digest
    else:
        digest = source.digest or Image.in_registry(source, args.plain_http).digest
    return Wanted(digest, _options.launch(args), bool(args.serve_args or args.env), weights)


def run(args: argparse.Namespace) -> int:
    described = (args.image, args.model, args.model_revision, args.serve_args, args.env, args.weights)
    if any(described) if args.arm else not args.image:
        raise UsageError("name the candidate either by --arm NAME alone, or by its image and settings")
    if args.evidence and not args.evidence.is_dir():
        raise UsageError(f"--evidence takes a folder, and there is none at {args.evidence}")
    source = source_of(args.image) if args.image else None
    entry = promotion.promote(
        args.ledger,
        args.channel,
        _wanted(args, source) if source else args.arm,
        source,
        folder=args.evidence or default_root(args.ledger),
        plain_http=args.plain_http,
        reason=args.reason,
        by=args.by,
    )
    _options.print_result(args, entry.report(), *release_lines(entry))
    return 0
