"""Move to another vLLM, with no GPU: the pins, the patches and the list of kernels. Then build.

It stops for a patch that conflicts, or for a name of vLLM's that has changed. Mend that and run it again.
"""

import argparse
from pathlib import Path

from kiln.build import places
from kiln.build.locking.relock import Order
from kiln.build.pins import lockfile
from kiln.build.upgrading import journal, kernels, steps
from kiln.cli import _building, _options
from kiln.errors import KilnError, UsageError
from kiln.formats.schema import Json
from kiln.system.text import columns

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "vllm", nargs="?", metavar="VERSION|WHEEL", help="default: the unfinished one, or the newest"
    )
    what.add_argument("--undo", action="store_true", help="put every file back as it was before the upgrade")
    what.add_argument("--kernels", action="store_true", help="only add to the list of precompiled kernels")
    _building.add_locking(parser)
    parser.add_argument(
        "--arm", action="append", help="with --kernels, serve this arm (default: default, control)"
    )
    parser.add_argument(
        "--ranks", action="append", type=int, choices=kernels.RANKS, help="with --kernels, on this many GPUs"
    )
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if (args.arm or args.ranks) and not args.kernels:
        raise UsageError("--arm and --ranks go with --kernels")
    if (args.source and args.vllm is None) or (args.ignore_as_of and (args.undo or args.kernels)):
        raise UsageError("--source goes with a WHEEL, and --ignore-as-of with a move of the pins")
    if args.vllm == "":
        raise UsageError("the version is empty; leave it out to get the newest")
    if not places.is_checkout():
        raise KilnError("an installed kiln cannot be upgraded; run ./kiln upgrade in a checkout")
    result: Json
    with journal.opened(places.flake()) as opened:
        if args.undo:
            paths, kept = opened.undo()
            result = {"restored": paths, "kept_in": str(kept)}
            lines = [f"{len(paths)} files are as they were before the upgrade; {kept} keeps what they held"]
        elif args.kernels:
            result = {"kernels": kernels.relist(args.arm or kernels.ARMS, args.ranks or kernels.RANKS)}
            lines = [_kernels(result)]
        else:
            result = _upgrade(
                opened, Order(vllm=args.vllm, source=args.source, ignore_as_of=args.ignore_as_of)
            )
            lines = _report(result)
    _options.print_result(args, result, *lines)
    return 0


def _upgrade(opened: journal.Journal, order: Order) -> Json:
    progress, layout = steps.upgrade(opened, order, _building.out_link(Path("result")))
    _building.warn_of_compiling(layout)
    return _building.summary("default", layout) | {
        "old": progress.old,
        "new": dict(lockfile.versions(places.locks() / "wheels.json"))["vllm"],
        "changes": progress.pins,
        "kernels": progress.kernels,
        "confirm": [{"what": what, "command": how} for what, how in steps.left_for_a_gpu(progress).items()],
    }


def _kernels(result: Json) -> str:
    added, dropped = (len(result["kernels"][key]) for key in ("added", "dropped"))
    return f"{kernels.LIST}: {added} variants were added, and {dropped} that no longer compile were dropped"


def _report(result: Json) -> list[str]:
    return [
        f"vLLM {result['old']} -> {result['new']}",
        *columns(map(_building.pin_row, result["changes"])),
        _kernels(result),
        "\nRun `./kiln check`, and commit. No kernel has run yet, so a GPU must still confirm that",
        *(f"  {each['what']}:\n      {each['command']}" for each in result["confirm"]),
        f"\n{result['digest']}",
    ]
