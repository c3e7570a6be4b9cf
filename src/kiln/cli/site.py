"""Show or store how a channel is deployed: its runtime, address and volumes.

render, deploy and `status --live` use these settings. A rollback leaves them as they are.
"""

import argparse

from kiln.cli import _options, _site
from kiln.cli._show import site_rows
from kiln.deploy.pinning import pinning
from kiln.errors import UsageError
from kiln.release.ledger import ledger_file, site
from kiln.system.text import columns

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    parser.add_argument(
        "--unset",
        action="append",
        default=[],
        choices=[site.flag(key)[2:] for key in site.KEYS],
        metavar="SETTING",
        help="return a setting to its default, as in --unset bind; repeatable",
    )
    _site.add(parser)
    _options.add_authorship(parser)
    _options.add_ledger(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    given, unset = _site.given(args), dict.fromkeys(name.replace("-", "_") for name in args.unset)
    for key in given.keys() & unset.keys():
        raise UsageError(f"{site.flag(key)} is both set and unset")
    if given or unset:
        channel = pinning.set_site(args.ledger, args.channel, given | unset, reason=args.reason, by=args.by)
    else:
        channel = ledger_file.read(args.ledger).channel(args.channel)
    stored = channel.site.to_json()
    result = {"channel": channel.name, **dict.fromkeys(site.KEYS), **stored}
    rows = columns(site_rows(stored) or [("nothing is stored, so each setting has its default",)])
    _options.print_result(args, result, channel.name, *rows)
    return 0
