"""Move the pins, and report on each patch.

With no argument, every pin moves to the newest version that nix/locks/wanted.toml allows.
With PACKAGE, only that moves, and what it forces.
If anything fails, the locks stay as they were. A patch that conflicts is not a failure: the new pins
are kept, so that `kiln patch edit` can mend it against them.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from kiln.build import own_flake, patches
from kiln.build.locking import move
from kiln.build.locking.relock import Order
from kiln.build.patching import report
from kiln.cli import _building, _options
from kiln.errors import UsageError
from kiln.system.text import table

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help="move this to its newest version")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--vllm", metavar="VERSION|WHEEL", help="move to this vLLM and the packages that it needs"
    )
    what.add_argument("--sync", action="store_true", help="resolve only what was edited in wanted.toml")
    parser.add_argument(
        "--flake", type=Path, metavar="DIR", help="lock what your own flake adds to kiln's pins"
    )
    _building.add_locking(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.packages and (args.sync or args.vllm is not None):
        raise UsageError("PACKAGE goes with neither --sync nor --vllm; run them one after the other")
    order = Order(args.sync, args.packages, args.vllm, args.source, args.ignore_as_of)
    # Pinning one more tool should not cost a download of vLLM.
    series = {} if args.sync or args.packages or args.flake else patches.series()
    with own_flake.project(args.flake) as project, move.moved(project, order) as fresh:
        changes = move.changes(project, fresh)
        verdicts = report.report(series, patches.pinned(fresh.locks)) if series else []
    if args.json:
        _options.print_json({"changes": changes, "patches": list(map(asdict, verdicts))})
        return 0
    table(map(_building.pin_row, changes), indent="", widths=(15, 35))
    print(f"{len(changes)} pins changed")
    if verdicts:
        print(f"\n{report.as_text(verdicts)}")
    elif any(change["set"] == "wheels" and change["old"] for change in changes) and not args.flake:
        print("To see whether the patches still apply: kiln patch status")
    return 0
