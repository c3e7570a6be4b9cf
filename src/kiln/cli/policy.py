"""Show or change what a channel demands of a release: a signer, gates, and the hardware of their evidence.

The signer binds pin, promote, rollback and verify. The gates bind promote.
The gates and the hardware say whether the evidence that comes with `pin --from` counts.
--refuse-new binds pin and promote, which then scan with $KILN_ADVISORIES. It never stops a rollback.
"""

import argparse
import re
from dataclasses import asdict

from kiln.cli import _options
from kiln.cli._show import demands
from kiln.deploy.pinning import pinning
from kiln.errors import UsageError
from kiln.formats.schema import Json
from kiln.release.ledger import ledger_file
from kiln.release.ledger.entries import SEVERITIES
from kiln.release.signing.keys import fingerprint, read_public_key
from kiln.system.progress import say

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    signer = parser.add_mutually_exclusive_group()
    _options.add_public_key(signer, "--signer", "demand a signature by this cosign key")
    signer.add_argument("--no-signer", action="store_true", help="demand no signature")
    parser.add_argument(
        "--gates", action=_options.Once, metavar="NAME,...", help="the gates to demand, or `default`"
    )
    parser.add_argument(
        "--hardware",
        action=_options.Once,
        metavar="GPUS",
        help="where evidence must have been made, as in '4 x NVIDIA H200'; `any`; or `default`, "
        "which is where the channel's own last evidence was",
    )
    parser.add_argument(
        "--refuse-new",
        action=_options.Once,
        choices=(*SEVERITIES, "nothing"),
        help="refuse a release that adds an open finding of this severity or worse",
    )
    _options.add_authorship(parser)
    _options.add_ledger(parser)
    _options.add_json(parser)


def _gates(text: str) -> tuple[str, ...] | None:
    from kiln.gate.plan.model import GATES  # only this option needs the gates' code

    names = {name.strip() for name in text.split(",")}
    if names == {"default"}:
        return None
    if unknown := sorted(names - set(GATES)):
        raise UsageError(f"there is no gate {unknown[0]!r}; the gates are {', '.join(GATES)}")
    return tuple(name for name in GATES if name in names)


def _demands(args: argparse.Namespace) -> Json:
    """Those that the command line changes. None is each one's default."""
    found: Json = {}
    if args.hardware is not None:
        if not re.fullmatch(r"any|default|\d+ x [!-~][ -~]*", args.hardware):
            raise UsageError(
                "--hardware takes GPUs as `kiln status` shows them, as in '4 x NVIDIA H200', or `any`"
            )
        found["hardware"] = None if args.hardware == "default" else args.hardware
    if args.signer or args.no_signer:
        found["signer"] = read_public_key(args.signer) if args.signer else None
    if args.gates is not None:
        found["gates"] = _gates(args.gates)
    if args.refuse_new:
        found["severity"] = None if args.refuse_new == "nothing" else args.refuse_new
    return found


def run(args: argparse.Namespace) -> int:
    if given := _demands(args):
        channel = pinning.set_policy(args.ledger, args.channel, given, reason=args.reason, by=args.by)
    else:
        channel = ledger_file.read(args.ledger).channel(args.channel)
    key = given.get("signer")
    for entry in (channel.current, channel.back(1)):
        if key and entry and entry.signer != fingerprint(key):
            say(f"a rollback to {entry.image} now needs this key's signature; `kiln push --sign` adds one")
    result = {"channel": channel.name, **asdict(channel.policy)}
    _options.print_result(args, result, f"{channel.name} demands {demands(channel.policy)}")
    return 0
