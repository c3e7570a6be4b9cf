"""Make a channel's pinned release the one that runs.

It pulls and checks while the old release still serves, lets requests finish, switches, and waits for one
real completion. If the new release does not come up, or on Ctrl-C, the old one is brought back.
"""

import argparse
from dataclasses import asdict

from kiln.cli import _deploying, _options
from kiln.errors import KilnError
from kiln.system.text import printable

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    parser.add_argument(
        "--offline", action="store_true", help="never pull: use the node's own copy of the image"
    )
    parser.add_argument("--restart", action="store_true", help="start it afresh even if it is running")
    _deploying.add(parser)
    _options.add_authorship(parser)
    _options.add_ledger(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    outcome = _deploying.rollout(args, restart=args.restart).run()
    if args.json:
        _options.print_json({"ok": outcome.ok, **asdict(outcome)})
    elif outcome.ok:
        print(printable(outcome.summary))
    if not outcome.ok:
        raise KilnError(outcome.summary)
    return 0
