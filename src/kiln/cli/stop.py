"""Stop a channel's server on purpose, once its requests have finished.

It stays stopped, also after a reboot, until `kiln deploy`. The pin does not move.
"""

import argparse

from kiln.cli import _options, _site
from kiln.deploy import halting

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    _site.add_place(parser)
    _options.add_authorship(parser)
    _options.add_ledger(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    changed = halting.stop(args.ledger, args.channel, _site.given(args), reason=args.reason, by=args.by)
    result = {"ok": True, "channel": args.channel, "changed": changed}
    state = "is stopped" if changed else "was stopped already"
    _options.print_result(args, result, f"{args.channel} {state}; `kiln deploy {args.channel}` starts it")
    return 0
