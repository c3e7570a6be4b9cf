"""Verify a bundle from `kiln export` and put its release into the site's registry.

Nothing is written until all of it has been checked. The last line printed is REPO@sha256:DIGEST.
"""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.release.oci import bundle, transfer
from kiln.release.oci.image import Image
from kiln.release.oci.names import parse_repository
from kiln.release.oci.registry import Registry
from kiln.release.signing import signatures
from kiln.release.signing.keys import read_public_key

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the bundle")
    parser.add_argument("repository", metavar="REPO", help="HOST/NAME; add :TAG to set a tag of your own too")
    parser.add_argument(
        "--key",
        action=_options.Once,
        type=Path,
        metavar="PUBLIC_KEY",
        help="demand a signature by this cosign key",
    )
    parser.add_argument(
        "--max-size",
        type=int,
        default=bundle.SIZE_LIMIT,
        metavar="BYTES",
        help="refuse a bundle that holds more (default: 64 GB)",
    )
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    repository, tag = parse_repository(args.repository)
    source = bundle.Bundle(args.file, args.max_size)
    registry = Registry(repository, args.plain_http)
    source.complete_from(registry)
    image = Image(source, source.digest)
    if args.key:
        signatures.require_signature(image, read_public_key(args.key))
    copy = transfer.send(image, registry, tag=tag)
    if args.json:
        _options.print_json({"image": copy.name, "digest": copy.digest})
    else:
        print(copy.name)
    return 0
