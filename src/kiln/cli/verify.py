"""Recompute every blob's hash and the Marlin hashes from an image's bytes.

A channel is also held against its ledger entry, and against the signer that it demands.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from kiln.cli import _options
from kiln.errors import KilnError
from kiln.release.oci import refs
from kiln.release.signing import signatures
from kiln.release.signing.keys import read_public_key
from kiln.release.verify import verify
from kiln.system import text

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    parser.add_argument(
        "--key",
        action="append",
        default=[],
        type=Path,
        metavar="PUBLIC_KEY",
        help="demand a signature by this cosign key; repeatable",
    )
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    try:
        image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
        keys = [image.policy.signer] if isinstance(image, refs.Pinned) and image.policy.signer else []
        keys += map(read_public_key, args.key)
        signers = [signatures.require_signature(image, key) for key in dict.fromkeys(keys)]
        found = verify(image)
    except KilnError as error:
        if args.json:
            _options.print_json({"ok": False, "error": str(error)})
        raise
    left_out = f"{found.left_out} blobs, which `kiln import` checks at the site"
    why_not = "its layers are not in this bundle" if found.has_record else "the image has no record"
    rows = [
        ("verified", found.digest),
        ("blobs", f"{found.blobs}, {text.size(found.bytes)}"),
        ("left out", left_out if found.left_out else None),
        ("Marlin", found.marlin or f"not checked: {why_not}"),
        ("signed by", ", ".join(signers) or "not checked: no key was given"),
    ]
    _options.print_result(args, {"ok": True, **asdict(found), "signers": signers}, *text.columns(rows, ""))
    return 0
