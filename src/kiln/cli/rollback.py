"""Return a channel to the release before, or to one that it has been at.

Each rollback goes one release further back. The model, weights, arguments and variables return with the
image. With --deploy the running server is replaced too.
"""

import argparse
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from kiln.cli import _deploying, _options, _site
from kiln.cli._show import release_lines
from kiln.deploy.pinning.rollback import rollback
from kiln.errors import KilnError
from kiln.system.progress import say
from kiln.system.text import printable

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    parser.add_argument(
        "--to", metavar="DIGEST", help="a digest from `kiln history`, its first 7 digits, or a line's time"
    )
    parser.add_argument(
        "--from", dest="leaving", metavar="DIGEST", help="go back only if the channel is still at this digest"
    )
    parser.add_argument(
        "--offline", action="store_true", help="ask no registry; the ledger notes what was not checked"
    )
    parser.add_argument("--deploy", action="store_true", help="also make it the release that runs")
    _deploying.add(parser)
    _options.add_authorship(parser)
    _options.add_reading(parser)


def _typed_at() -> float | None:
    """When this command was given. Not known if a longer-lived program is calling kiln."""
    if "rollback" not in sys.argv[1:4]:
        return None
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) + 1
    except OSError:
        return None
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def run(args: argparse.Namespace) -> int:
    if not args.deploy:
        _site.refuse_unused(args, "--deploy", *_deploying.OPTIONS)
    rollout = _deploying.rollout(args, is_rollback=True) if args.deploy else None
    entry = rollback(
        args.ledger,
        args.channel,
        to=args.to,
        reason=args.reason,
        by=args.by,
        plain_http=args.plain_http,
        offline=args.offline,
        leaving=args.leaving,
        asked_at=_typed_at(),
        prepare=rollout.check if rollout else None,
    )
    # --from may find that the channel has moved on to a new pin, which is not a rollback's to deploy.
    outcome = rollout.run() if rollout and (entry.action == "rollback" or not args.leaving) else None
    if args.json:
        _options.print_json(
            {**entry.report(), **({"deployment": {"ok": outcome.ok, **asdict(outcome)}} if outcome else {})}
        )
    elif outcome is None or outcome.ok:
        print(*release_lines(entry), sep="\n", flush=True)
        if outcome:
            print(printable(outcome.summary))
        else:
            say(f"no server has been restarted; `kiln deploy {entry.channel}` does that")
    if outcome and not outcome.ok:
        raise KilnError(outcome.summary)
    return 0
