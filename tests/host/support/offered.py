"""What a release offers to other programs, as data. It describes whichever kiln is on the path."""

import argparse
import importlib
import json
import pkgutil
import re
import shlex

import kiln
from tests.support.commands import attempt

# What differs from one run to the next.
_MOMENT = re.compile(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\dZ")


def commands():
    """Each command's options and operands."""
    found = {}
    for module in pkgutil.iter_modules(kiln.cli.__path__):
        if not module.name.startswith("_"):
            parser = argparse.ArgumentParser(add_help=False)
            importlib.import_module(f"kiln.cli.{module.name}").configure(parser)
            found |= _described(module.name.rstrip("_"), parser)
    return found


def _described(name, parser):
    found = {name: {"options": {}, "operands": []}}
    for action in parser._actions:
        about = {"nargs": action.nargs, "required": action.required, "choices": sorted(action.choices or ())}
        found[name]["options"] |= dict.fromkeys(action.option_strings, about)
        found[name]["operands"] += [] if action.option_strings else [about]
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                found |= _described(f"{name} {word}", inner)
    return found


def flake_outputs(flake):
    sets = ("packages.x86_64-linux", "checks.x86_64-linux", "overlays", "lib")
    return {name: flake.evaluate(name, "builtins.attrNames") for name in sets}


def run(line, names):
    """A command's status and JSON. `names` are put into the line, and taken out of the answer."""
    done = attempt(*(word.format(**names) for word in shlex.split(line)))
    text = _MOMENT.sub("TIME", done.out)
    for name, value in names.items():
        text = text.replace(value, f"{{{name}}}")
    return {
        "command": line,
        "status": done.status,
        "json": json.loads(text) if "--json" in line and text else None,
    }
