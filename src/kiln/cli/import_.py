"""Verify a bundle from `kiln export` and put its release into the site's registry.

Nothing is written until all of it has been checked. The last line printed is REPO@sha256:DIGEST.
With no REPO, it is kept whole in bundles/ beside the ledger, and the last line is that file.
"""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.release.oci import bundle, site_bundles, transfer
from kiln.release.oci.image import Image
from kiln.release.oci.names import parse_repository
from kiln.release.oci.registry import Registry
from kiln.release.signing import signatures
from kiln.release.signing.keys import read_public_key

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the bundle")
    parser.add_argument(
        "repository", nargs="?", metavar="REPO", help="HOST/NAME; add :TAG to set a tag of your own too"
    )
    _options.add_public_key(parser, "--key", "demand a signature by this cosign key")
    parser.add_argument(
        "--max-size",
        type=int,
        default=bundle.SIZE_LIMIT,
        metavar="BYTES",
        help="refuse a bundle that holds more (default: 64 GB)",
    )
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    repository, tag = ("", "") if args.repository is None else parse_repository(args.repository)
    source = bundle.Bundle(args.file, args.max_size)
    if registry := Registry(repository, args.plain_http) if repository else None:
        source.complete_from(registry)
    image = Image(source, source.digest)
    if args.key:
        signatures.require_signature(image, read_public_key(args.key))
    name = (
        transfer.send(image, registry, tag=tag).name if registry else site_bundles.keep(source, args.ledger)
    )
    _options.print_result(args, {"image": str(name), "digest": image.digest}, name)
    return 0
