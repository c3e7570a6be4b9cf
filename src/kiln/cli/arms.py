"""List the arms that `kiln build ARM` can build.

Join names with + to combine them, as in `kiln build default+attention-fp8`.
"""

import argparse

from kiln.build import flake, places
from kiln.cli import _options
from kiln.system.text import columns

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    arms = flake.summaries(places.flake() / "overlays")
    listed = [{"name": name, "summary": text} for name, text in arms.items()]
    _options.print_result(args, {"arms": listed}, *columns(arms.items(), ""))
    return 0
