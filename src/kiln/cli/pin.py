"""Point a channel at an image, once the registry is seen to hold all of it.

No gates are run, and the ledger shows that. `kiln promote` pins on evidence.

With no --serve-args or --env, the pinned release's are kept. With either, only the flags that clients depend
on are: TLS, the port and the served model's name among them.
"""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.cli._show import release_lines
from kiln.deploy.pinning import pinning
from kiln.errors import UsageError
from kiln.formats.launch import Launch
from kiln.release.ledger.entries import Entry
from kiln.release.oci import site_bundles
from kiln.release.oci.bundle import Bundle
from kiln.release.weights import listing
from kiln.system.progress import note

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL", help="such as prod, or a client's name")
    parser.add_argument(
        "image",
        nargs="?",
        metavar="REPO@sha256:DIGEST",
        help="or REPO:TAG, which is resolved now, or a bundle for a node with no registry",
    )
    parser.add_argument(
        "--from",
        dest="origin",
        metavar="OTHER",
        help="take the release of this channel, or of a bundle exported from one, with its settings, "
        "weights and evidence",
    )
    _options.add_authorship(parser)
    _options.add_launch(parser)
    parser.add_argument(
        "--no-inherit", action="store_true", help="keep none of the pinned release's --serve-args or --env"
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--weights",
        type=Path,
        metavar="FOLDER_OR_LIST",
        help="the checkpoint, or its list from `kiln weights` "
        "(default: the channel's, if the model and revision stay)",
    )
    weights.add_argument("--no-weights", action="store_true", help="keep no list of weights")
    _options.add_reading(parser)


def _pin(args: argparse.Namespace) -> Entry:
    source, launch = site_bundles.source_of(args.image) if args.image else None, _options.launch(args)
    if args.origin:
        from kiln.gate.travel import arrival  # only this option needs the gates' code

        if launch != Launch() or any((args.serve_args, args.weights, args.no_weights, args.no_inherit)):
            raise UsageError("--from takes the release as it is, and no setting or weights of its own")
        rest = {"reason": args.reason, "by": args.by, "plain_http": args.plain_http}
        return arrival.pin_from(args.ledger, args.channel, args.origin, source, **rest)
    if source is None:
        raise UsageError("name an image or a bundle, or another channel with --from")
    if isinstance(source, Path) and Bundle(source).release():
        note(f"{source} also carries a channel's settings, weights and evidence, which only --from takes")
    return pinning.pin(
        args.ledger,
        args.channel,
        source,
        reason=args.reason,
        by=args.by,
        launch=launch,
        weights=listing.load(args.weights) if args.weights else None,
        keep_weights=not args.no_weights,
        keep_settings=not (args.serve_args or args.env or args.no_inherit),
        inherits=not args.no_inherit,
        plain_http=args.plain_http,
    )


def run(args: argparse.Namespace) -> int:
    entry = _pin(args)
    _options.print_result(args, entry.report(), *release_lines(entry))
    return 0
