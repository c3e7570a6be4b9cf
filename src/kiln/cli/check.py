"""Lint, check types and run the tests: those in Nix's sandbox, and those that need the host."""

import argparse

from kiln.build import checking, flake, places
from kiln.errors import KilnError, UsageError

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fast", action="store_true", help="run only what needs no image")
    parser.add_argument(
        "-k", metavar="WORD", help="run only the tests that match, as pytest's -k selects them"
    )
    parser.add_argument(
        "--host", nargs=argparse.REMAINDER, help="run only host tests; the rest of the line goes to pytest"
    )


def run(args: argparse.Namespace) -> int:
    if not places.is_checkout():
        raise KilnError("an installed kiln carries no tests; run ./kiln check in a checkout")
    if args.host is None:
        with flake.opened() as source:
            checking.run(source, args.fast, args.k)
    elif args.fast or args.k is not None:
        raise UsageError(
            "--host goes with neither --fast nor an earlier -k; put pytest's options after --host"
        )
    elif not checking.host_tests(args.host):
        raise KilnError("no host test matches")
    return 0
