"""Copy kiln and all that it runs into one folder that runs at a site with only Python and no network."""

import argparse
from pathlib import Path

from kiln.release import kit

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="a new folder; FOLDER/kiln is the program"
    )
    parser.add_argument(
        "--python", action="append", choices=kit.PYTHONS, help="the site's Python (default: all of these)"
    )


def run(args: argparse.Namespace) -> int:
    kit.make(args.folder, sorted(set(args.python or kit.PYTHONS)))
    print(args.folder / "kiln")
    return 0
