"""Set up whatever is missing, build an image, and print its digest."""

import argparse
from pathlib import Path

from kiln.build import own_flake
from kiln.cli import _building, _options
from kiln.errors import KilnError
from kiln.system.progress import say

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    _building.add_choice(parser)
    parser.add_argument(
        "-o", "--out-link", type=Path, default=Path("result"), metavar="PATH", help="default: result"
    )
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    link = _building.out_link(args.out_link)
    with own_flake.opened(args.flake) as source:
        derivation = source.derivation(args.arm, target=args.target)
        (layout,) = source.realise([derivation], link)
        if not layout.exists():
            raise KilnError(f"Nix built {layout}, but keeps its store elsewhere; unset `store` in nix.conf")
        try:
            source.set_up()
        except KilnError as error:  # a binary cache can give the image to a host that reaches no index
            say(f"the image is built, but `kiln setup` must succeed before `nix flake check` can: {error}")
    _building.warn_of_compiling(layout)
    result = _building.summary(args.arm, layout) | {"layout": str(layout)}
    _options.print_result(args, result, result["digest"])
    return 0
