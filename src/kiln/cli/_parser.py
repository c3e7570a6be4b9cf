"""The parser, made from the command modules of this package.

A command module has a docstring (its help), a `GROUP` (its heading in `kiln --help`), `configure(parser)`
and `run(args) -> int`. Only the chosen command is imported, so a slow import in one never delays another.
A command that takes words after `--` names them in `REST`, and finds them in `args.rest`.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from kiln.formats.schema import suggestion
from kiln.system.text import columns, printable_lines

GROUPS = {
    "build": "Build an image",
    "release": "Release it, deploy it and roll back",
    "gate": "Gate a candidate",
    "other": "Other commands",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable_lines(message))  # it quotes what the user typed


class _TopParser(_Parser):
    def format_help(self) -> str:
        modules = {name: load(name) for name in commands()}
        parts = [self.format_usage().rstrip(), str(self.description)]
        for group, heading in GROUPS.items():
            rows = [
                (name, (module.__doc__ or "").partition("\n")[0])
                for name, module in modules.items()
                if getattr(module, "GROUP", "other") == group
            ]
            if rows:
                parts.append("\n".join([f"{heading}:", *columns(rows, widths=[max(map(len, modules))])]))
        return "\n\n".join([*parts, "`kiln COMMAND --help` gives a command's options.\n"])


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from kiln.build import version

        print(version.describe())
        parser.exit()


def commands() -> dict[str, str]:
    """Command name to module name. A trailing underscore gets `import` past Python's keywords."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = sorted(module.name for module in modules if not module.name.startswith("_"))
    return {name.rstrip("_").replace("_", "-"): f"kiln.cli.{name}" for name in names}


def load(command: str) -> ModuleType:
    return importlib.import_module(commands()[command])


def parser_for(first: str) -> argparse.ArgumentParser:
    """The parser of a command line that starts with this word."""
    parser = _TopParser(prog="kiln", description=sys.modules["kiln"].__doc__, allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0)
    subparsers = parser.add_subparsers(
        prog="kiln", dest="command", metavar="COMMAND", required=True, parser_class=_Parser
    )
    if first in commands():
        module = load(first)
        subparser = subparsers.add_parser(
            first,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(subparser)
        if hasattr(module, "REST"):
            subparser.usage = f"%(prog)s [ARM] [OPTIONS] [-- {module.REST}...]"
        subparser.set_defaults(run=module.run)
    elif first and first not in ("-h", "--help", "--version"):
        mend = suggestion(first, [*commands(), "--help", "--version"]) or "`kiln --help` lists them"
        parser.error(f"{first!r} is not a command; {mend}")
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    first = words[0] if words else ""
    # argparse would give the first word after -- to an operand that was left out.
    if "--" in words and first in commands() and hasattr(load(first), "REST"):
        args = parser_for(first).parse_args(words[: words.index("--")])
        args.rest = list(words[words.index("--") + 1 :])
        return args
    return parser_for(first).parse_args(words)
