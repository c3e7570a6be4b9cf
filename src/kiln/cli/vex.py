"""Record a signed verdict on an advisory, such as that it does not reach you, or print a release's verdicts.

A verdict is OpenVEX, attached to the release in its registry or bundle. It changes no digest, and a later
one replaces it.
"""

import argparse
import re
from dataclasses import asdict

from kiln.cli import _options, _scanning
from kiln.errors import KilnError, UsageError
from kiln.formats import secrets
from kiln.release.ledger.entries import author
from kiln.release.oci import amending, refs
from kiln.release.oci.image import Image
from kiln.release.scanning import openvex, verdicts
from kiln.release.scanning.openvex import Verdict
from kiln.release.signing import cosign
from kiln.release.signing.keys import fingerprint
from kiln.system.progress import note
from kiln.system.text import columns

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    parser.add_argument("id", nargs="?", metavar="ADVISORY", help="such as CVE-2026-1234")
    parser.add_argument(
        "--package", action="append", default=[], metavar="NAME[@VERSION]", help="or its purl; repeatable"
    )
    parser.add_argument("--status", action=_options.Once, choices=openvex.STATUSES)
    parser.add_argument(
        "--justification",
        action=_options.Once,
        choices=openvex.JUSTIFICATIONS,
        metavar="LABEL",
        help=f"for not_affected: {', '.join(openvex.JUSTIFICATIONS)}",
    )
    parser.add_argument("-m", "--reason", default="", metavar="TEXT", help="why, or what to do about it")
    parser.add_argument("--by", metavar="NAME", help="who (default: your git email, or your login)")
    parser.add_argument(
        "--from",
        dest="origin",
        action=_options.Once,
        metavar="REF",
        help="instead, take your verdicts on that release, for packages whose version is the same",
    )
    parser.add_argument("--sign", action=_options.Once, metavar="PRIVATE_KEY", help="as for `kiln push`")
    _scanning.add_key(parser)
    _options.add_reading(parser)


def _states_a_verdict(args: argparse.Namespace) -> bool:
    return any((args.id, args.package, args.status, args.justification, args.reason, args.by))


def _check(args: argparse.Namespace) -> None:
    if args.origin and _states_a_verdict(args):
        raise UsageError("--from takes the verdicts as they are, and no advisory or status of its own")
    if not args.origin and not (args.id and args.package and args.status and args.reason.strip()):
        raise UsageError("a verdict needs an ADVISORY, --package, --status and -m")
    if args.id and not re.fullmatch(r"[A-Za-z]+(-[A-Za-z0-9:]+)+", args.id):
        raise UsageError(f"{args.id!r} is not an advisory's id, such as CVE-2026-1234")
    if args.justification and args.status != "not_affected":
        raise UsageError("--justification goes only with --status not_affected")
    if not args.sign or args.key:
        raise UsageError("a verdict is signed with --sign PRIVATE_KEY; --key is for reading them")


def _record(args: argparse.Namespace, image: Image) -> list[Verdict]:
    amending.require_writable(image)
    reason, by = secrets.mask_prose(args.reason), args.by or author()
    purls = dict.fromkeys(verdicts.purl(image, name) for name in args.package)
    new = [Verdict(args.id, purl, args.status, args.justification or "", reason, by, "") for purl in purls]
    signer = cosign.Signer(args.sign)
    if (demanded := _scanning.key(args, image)) and fingerprint(demanded) != fingerprint(signer.public_key):
        note(f"warning: the channel counts only verdicts that key {fingerprint(demanded)} has signed")
    if args.origin:
        source = refs.resolve(args.origin, ledger=args.ledger, plain_http=args.plain_http)
        if not (new := verdicts.carried(source, image, signer)):
            note(f"{source.name} has no verdict by this key that {image.name} could take and lacks")
            return []
    return verdicts.record(image, new, signer)


def run(args: argparse.Namespace) -> int:
    if records := _states_a_verdict(args) or args.origin or args.sign:
        _check(args)
    image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
    if not records:
        if not (held := verdicts.read(image, _scanning.key(args, image))):
            raise KilnError(f"{image.name} has no verdicts; `kiln vex --help` says how to record one")
        _options.print_json(openvex.document(image.digest, held))
    else:
        recorded = _record(args, image)
        rows = columns(((each.id, each.purl, each.describe()) for each in recorded), "")
        _options.print_result(args, {"digest": image.digest, "verdicts": list(map(asdict, recorded))}, *rows)
    return 0
