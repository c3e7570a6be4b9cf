"""Point a channel at an image, once the registry is seen to hold all of it.

No gates are run, and the ledger shows that. `kiln promote` pins on evidence.

With no --serve-args or --env, the pinned release's are kept. With either, only the flags that clients depend
on are: TLS, the port and the served model's name among them.
"""

import argparse
import os
from pathlib import Path

from kiln.cli import _options
from kiln.cli._show import print_release
from kiln.deploy.pinning import pinning
from kiln.release.oci.names import Reference
from kiln.release.weights import listing

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL", help="such as prod, or a client's name")
    parser.add_argument(
        "image",
        metavar="REPO@sha256:DIGEST",
        help="or REPO:TAG, which is resolved now, or a bundle for a node with no registry",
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


def run(args: argparse.Namespace) -> int:
    source = Path(args.image) if os.path.isfile(args.image) else Reference.parse(args.image)  # noqa: PTH113 (never raises)
    launch = _options.launch(args)
    entry = pinning.pin(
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
    if args.json:
        _options.print_json(entry.report())
    else:
        print_release(entry)
    return 0
