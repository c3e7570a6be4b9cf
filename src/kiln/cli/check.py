"""Set up, run `nix flake check`, then the tests that need the host."""

import argparse

from kiln.build import checking, flake, places
from kiln.errors import KilnError

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", nargs=argparse.REMAINDER, help="run only host tests; the rest of the line goes to pytest"
    )


def run(args: argparse.Namespace) -> int:
    if not (places.flake() / "tests").is_dir():
        raise KilnError("an installed kiln carries no tests; run ./kiln check in a checkout")
    if args.host is None:
        with flake.opened() as source:
            checking.flake_checks(source)
    checking.host_tests(args.host or [])
    return 0
