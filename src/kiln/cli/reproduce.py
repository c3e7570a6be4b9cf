"""Prove that an image is reproducible, or name the first file that differs.

Every derivation is built again, with another core count and umask, and compared with the first build.
The compilers that could look at the CPU then run on an emulator of another.
"""

import argparse
import tempfile
from pathlib import Path

from kiln.build import compare, other_cpu, own_flake, rebuild
from kiln.cli import _building, _options
from kiln.errors import KilnError

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    _building.add_choice(parser)
    parser.add_argument(
        "--against", type=Path, metavar="LAYOUT", help="compare with an image built elsewhere instead"
    )
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with own_flake.opened(args.flake) as source, tempfile.TemporaryDirectory() as scratch:
        image = source.derivation(args.arm, target=args.target)
        (layout,) = source.realise([image], Path(scratch, "image"))
        steps = [] if args.against else rebuild.steps(image, *source.locks)
        if steps:
            source.realise(steps, Path(scratch, "step"))  # garbage collection may have taken some
            rebuild.all_again(steps)
        elif difference := compare.layouts(layout, args.against):
            raise KilnError(f"this build is not the image in {args.against}: {difference}")
        result = _building.summary(args.arm, layout) | {
            "rebuilt": [rebuild.name(step) for step in steps],
            "on_another_cpu": other_cpu.again(steps),
        }
    _options.print_result(args, result, f"reproduced {result['digest']}")
    return 0
