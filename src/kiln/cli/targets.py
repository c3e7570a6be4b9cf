"""List the targets that `kiln build --target NAME` can build for.

A target is a model on a kind of machine.
"""

import argparse

from kiln.build import flake, places
from kiln.cli import _options
from kiln.formats.target import DEFAULT
from kiln.system.text import columns

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    targets = flake.summaries(places.flake() / "targets")
    listed = [{"name": name, "summary": text, "default": name == DEFAULT} for name, text in targets.items()]
    rows = [(name, text + " (default)" * (name == DEFAULT)) for name, text in targets.items()]
    _options.print_result(args, {"targets": listed}, *columns(rows, ""))
    return 0
