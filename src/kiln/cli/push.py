"""Verify an image and copy it to a registry, with its record, SBOM and provenance.

Uses your Docker credentials. The last line printed is REPO@sha256:DIGEST.
"""

import argparse
from pathlib import Path

from kiln.cli import _options
from kiln.errors import KilnError
from kiln.release.oci import refs, transfer
from kiln.release.oci.names import parse_repository
from kiln.release.oci.registry import Registry

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("layout", metavar="LAYOUT", help="a build's result, or any other REF")
    parser.add_argument("repository", metavar="REPO", help="HOST/NAME; add :TAG to set a tag of your own too")
    parser.add_argument(
        "--sign",
        action=_options.Once,
        metavar="PRIVATE_KEY",
        help="sign with this cosign key: a file, or a KMS URI",
    )
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    repository, tag = parse_repository(args.repository)
    if args.sign is not None and ":" not in args.sign and not Path(args.sign).is_file():
        raise KilnError(f"there is no key at {args.sign!r}; `cosign generate-key-pair` makes one")
    image = refs.resolve(args.layout, ledger=args.ledger, plain_http=args.plain_http)
    copy = transfer.send(image, Registry(repository, args.plain_http), tag=tag, key=args.sign)
    _options.print_result(args, {"image": copy.name, "digest": copy.digest}, copy.name)
    return 0
