"""What a release offers to other programs, as data. It describes whichever kiln is on the path."""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
import re
import shlex
from pathlib import Path

import kiln
from tests.support.commands import attempt

ROOT = Path(kiln.__file__).parents[2]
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


def exports():
    """Each offered name with its parameters, as [name, kind, optional]. A constant has None."""
    names = {"kiln.cli": ["main"], "kiln.errors": ["KilnError", "UsageError"]}
    for path in sorted(ROOT.glob("src/kiln/**/__init__.py")):
        if "__all__" in path.read_text():
            package = ".".join(path.parent.relative_to(ROOT / "src").parts)
            names[package] = importlib.import_module(package).__all__
    found = {
        f"{package}.{name}": _parameters(getattr(importlib.import_module(package), name))
        for package, offered in names.items()
        for name in offered
    }
    for path in sorted(ROOT.glob("kernels/kiln_kernels/*/__init__.py")):
        found |= _without_importing(path)
    return found


def _parameters(thing):
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception | dict)):
        return None
    return [
        [each.name, each.kind.name, each.default is not each.empty]
        for each in inspect.signature(thing).parameters.values()
    ]


def _without_importing(path):
    """The kernels' packages need torch."""
    found, offered = {}, []
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign):
            assigned = [each.id for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name)]
            found |= dict.fromkeys(assigned)
            offered = ast.literal_eval(node.value) if assigned == ["__all__"] else offered
        elif isinstance(node, ast.ImportFrom):
            found |= dict.fromkeys(each.asname or each.name for each in node.names)
        elif isinstance(node, ast.ClassDef):
            fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
            found[node.name] = [
                [each.target.id, "POSITIONAL_OR_KEYWORD", bool(each.value)] for each in fields
            ]
        elif isinstance(node, ast.FunctionDef):
            given, first_optional = node.args, len(node.args.args) - len(node.args.defaults)
            found[node.name] = [
                [each.arg, "POSITIONAL_OR_KEYWORD", n >= first_optional] for n, each in enumerate(given.args)
            ]
            found[node.name] += [
                [each.arg, "KEYWORD_ONLY", default is not None]
                for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            ]
    return {f"kiln_kernels.{path.parent.name}.{name}": found[name] for name in offered}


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
