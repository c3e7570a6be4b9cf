"""Hold a linked library to its plan, by its real symbols, and pass it on.

The linker has shown that it holds all that it calls. This shows that nothing left in upstream's library calls
a function that was changed, and that loading it declares no operator twice.
"""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kiln.build.nvcc.csrc import cxx
from kiln.build.nvcc.csrc.upstream import schemas
from kiln.build.nvcc.workspace import SHELL, run, workspace
from kiln.errors import KilnError


def build(spec: dict[str, Any], out: Path) -> None:
    plan = json.loads(Path(spec["plan"], "plan.json").read_bytes())["libraries"][spec["name"]]
    objects = {f"unit{index}.o": unit for index, unit in enumerate(spec["units"])}
    folder = workspace(Path(spec["toolchain"]), objects)
    for unit, file in zip(plan["units"], objects, strict=True):
        for kind, name in _defined(folder, file) if unit["stale"] else ():
            if caller := plan["needs" if kind == "T" else "expects"].get(name):
                raise KilnError(
                    f"csrc/{unit['source']} defines {name}, which {caller} names, and kiln found no plain "
                    "definition to tell it so. Write the function out, with no macro, or change that file too"
                )
    upstream = json.loads(Path(spec["upstream"], "schemas.json").read_bytes())[spec["name"]]
    with Path(spec["library"]).open("rb") as library:
        twice = [text for text in set(schemas(library)) & set(upstream) if re.match(r"[\w.:]+\(", text)]
    if twice:
        raise KilnError(
            f"one of {', '.join('csrc/' + unit['source'] for unit in plan['units'])} declares "
            f'{min(twice)!r} again, which torch would refuse. Write it as a plain m.def("...");'
        )
    shutil.copy(spec["library"], out)


def _defined(folder: Path, file: str) -> Iterator[tuple[str, str]]:
    """nm's letter and the unqualified name of each symbol that another unit could use."""
    run(
        folder,
        [SHELL, "-c", f"x86_64-conda-linux-gnu-nm --demangle --extern-only --defined-only {file} > symbols"],
    )
    for line in (folder / "symbols").read_text().splitlines():
        _, kind, symbol = line.split(" ", 2)
        symbol = re.sub(r"\[abi:\w+\]", "", symbol)
        function = cxx.function(symbol, ignore_macros=False)
        yield kind, function[1] if function else symbol.rpartition("::")[2]
