"""Install Nix if it is missing, and add every pinned file to its store.

After this, `nix build` and `nix flake check` need no network.
A pinned file that is on no index must be given once on each machine.
"""

import argparse
from pathlib import Path

from kiln.build import own_flake
from kiln.build.setup import local_files

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a local wheel, or vLLM's source as a file or a tree",
    )
    parser.add_argument("--flake", type=Path, metavar="DIR", help="set up for a flake of your own")


def run(args: argparse.Namespace) -> int:
    with own_flake.opened(args.flake) as source:
        local_files.accept(args.files, source.locks)
        source.set_up()
    return 0
