"""Free the disk that old builds and downloads use.

An image stays, with all that rebuilds it quickly, until you delete its link, such as ./result.
Other programs' paths in the Nix store stay, and so do your own wheels and sources.
"""

import argparse
from dataclasses import asdict

from kiln.build.setup import cleaning
from kiln.cli import _options
from kiln.system.text import columns, size

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="also drop the pinned downloads, the compiled parts and the tools"
    )
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be freed")
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    freed = cleaning.clean(everything=args.all, dry_run=args.dry_run)
    rows = [
        ("Nix store", size(freed.store_bytes), f"{freed.store_paths} paths"),
        ("kiln's cache", size(freed.cache_bytes), f"{len(freed.cache_folders)} folders"),
    ]
    total = f"{'would free' if args.dry_run else 'freed'} {size(freed.store_bytes + freed.cache_bytes)}"
    result = {"dry_run": args.dry_run, **asdict(freed)}
    _options.print_result(args, result, *columns(rows, "", right=[1]), total)
    return 0
