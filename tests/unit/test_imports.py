"""Imports point one way."""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import kiln

PACKAGE = Path(kiln.__file__).parent
# A part may import those on earlier lines, and those on its own line if that makes no cycle.
ORDER = [
    "__init__ errors site_packages",
    "system progress formats",
    "gpucode patching",
    "builders nvcc runtime jit in_vllm pins",
    "host",
    "release",
    "deploy",
    "gate",
    "cli",
    "__main__",
]
RANK = {part: rank for rank, line in enumerate(ORDER) for part in line.split()}


def imports(package=PACKAGE):
    """(file, its part, the imported name) for every import, those inside functions too."""
    for path in sorted(package.rglob("*.py")):
        place = path.relative_to(package)
        part = place.parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                yield from (
                    (place, part, f"{'.' * node.level}{node.module}.{each.name}") for each in node.names
                )
            elif isinstance(node, ast.Import):
                # Nix follows only `from kiln.a import b`, so any other form would be left out of a build.
                assert not any(each.name.startswith("kiln.") for each in node.names), place
                yield from ((place, part, each.name) for each in node.names)


def upward(package=PACKAGE):
    return [
        f"{place} imports {name}"
        for place, part, name in imports(package)
        if name.startswith(".") or (name.startswith("kiln.") and RANK[name.split(".")[1]] > RANK[part])
    ]


def test_no_part_imports_a_later_one():
    assert upward() == []


def test_an_import_in_the_wrong_direction_is_seen(tmp_path):
    (tmp_path / "pins").mkdir()
    (tmp_path / "pins/late.py").write_text("def f():\n    from kiln.host import nix\n")
    assert upward(tmp_path) == ["pins/late.py imports kiln.host.nix"]


def test_no_two_parts_import_each_other():
    needs = {}
    for _, part, name in imports():
        # progress.py is of a piece with system/.
        used, user = (each.replace("progress", "system") for each in (f"{name}.".split(".")[1], part))
        if name.startswith("kiln.") and used != user:
            needs.setdefault(user, set()).add(used)
    assert "errors" in TopologicalSorter(needs).static_order()  # which raises on a cycle, and names it


def test_the_shared_parts_need_only_the_standard_library():
    shared = {name.split(".")[0] for _, part, name in imports() if RANK[part] <= RANK["formats"]}
    assert shared - sys.stdlib_module_names == {"kiln"}
