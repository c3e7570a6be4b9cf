"""Ask vLLM's own CMakeLists.txt what it would compile for one architecture, and run its generators."""

import contextlib
import functools
import importlib
import json
import re
import runpy
import shutil
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from kiln.build.nvcc import marlin_sources
from kiln.build.nvcc.csrc.cmake import Call, read_build
from kiln.build.patching import folder
from kiln.errors import KilnError
from kiln.system import programs


def build(spec: dict[str, Any], out: Path) -> None:
    tree = Path("vllm").absolute()
    upstream = Path(spec["upstream"], "tree")
    roots = dict.fromkeys(folder.paths(upstream), upstream)
    if changes := spec["changes"]:
        roots |= dict.fromkeys(json.loads(Path(changes, "paths.json").read_bytes()), Path(changes, "tree"))
    folder.write(tree, {path: folder.read(root, path) for path, root in roots.items()})

    sys.path.append(spec["jinja"])
    generators = [words for command, words in _calls(spec, tree) if command == "generate"]
    failed = sorted({words[0] for words in generators if not _generate(tree, words)})
    found = read_build(_calls(spec, tree), spec["capability"])  # again, to find what they wrote
    if spec["marlinTypes"]:
        _add_marlin(tree, spec["marlinTypes"], spec["jinja"])
    out.mkdir()
    shutil.move(tree, out / "tree")
    (out / "build.json").write_text(json.dumps({**found, "failed": failed}, indent=1))


def _calls(spec: dict[str, Any], tree: Path) -> list[Call]:
    log, seed = Path("calls").absolute(), spec["seed"]
    log.write_text("")
    facts = {
        "LOG": log,
        **{name.upper(): spec[name] for name in ("capability", "cuda", "gcc", "python", "torch")},
    }
    command = [
        *(f"{seed}/glibc/ld-linux-x86-64.so.2", "--library-path", f"{seed}/glibc:{seed}/lib"),
        f"{spec['cmake']}/cmake/data/bin/cmake",
        *(f"-DKILN_{name}={value}" for name, value in facts.items()),
        *("--log-level=ERROR", "-P", spec["script"]),
    ]
    if not programs.run(command, timeout=None, cwd=tree, env={}, output="shown").ok:
        raise KilnError("CMakeLists.txt cannot be read; CMake's message is above")
    calls = [line.partition(";") for line in log.read_text().replace(f"{tree}/", "").split("\f")]
    return [(name, re.split(";+", words.strip(";"))) for name, _, words in calls if name]


def _generate(tree: Path, command: Sequence[str]) -> bool:
    """False if the script needs a package that the build lacks, as Machete's needs CUTLASS's Python."""
    words = [str(tree / word) if word.startswith("csrc/") else word for word in command]
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch("subprocess.call"),  # they call `rm` on their earlier output; here there is neither
        # They parse one template a thousand times, which would be most of this step.
        mock.patch("jinja2.Template", functools.cache(importlib.import_module("jinja2").Template)),
        contextlib.redirect_stdout(None),
    ):
        try:
            runpy.run_path(words[0], run_name="__main__")
        except ModuleNotFoundError:
            return False
        except SystemExit as stop:
            if stop.code:
                raise KilnError(f"{command[0]} failed: {stop.code}") from None
        except Exception as error:
            raise KilnError(f"{command[0]} failed: {error!r}") from None
    return True


def _add_marlin(tree: Path, types: Sequence[str], jinja: str) -> None:
    """Write what kiln's own Marlin library is compiled from, exactly as for an unpatched vLLM."""
    with tarfile.open("patched.tar", "w", dereference=True) as archive:
        archive.add(tree / "csrc", "vllm/csrc")
    made = Path("marlin").absolute()
    marlin_sources.build({"sdist": "patched.tar", "types": types, "jinja": jinja}, made)
    shutil.copytree(made, tree / "csrc", dirs_exist_ok=True)
