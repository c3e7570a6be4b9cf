"""List the targets that `kiln build --target NAME` can build for.

A target is a model on a kind of machine.
"""

import argparse

from kiln.build import flake, places
from kiln.cli import _options
from kiln.formats.target import DEFAULT
from kiln.system.text import table

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    targets = flake.summaries(places.flake() / "targets")
    if args.json:
        rows = [{"name": name, "summary": text, "default": name == DEFAULT} for name, text in targets.items()]
        _options.print_json({"targets": rows})
    else:
        table(([name, text + " (default)" * (name == DEFAULT)] for name, text in targets.items()), "")
    return 0
