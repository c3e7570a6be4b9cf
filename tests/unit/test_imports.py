"""Imports point one way."""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import kiln

SOURCE = Path(kiln.__file__).parents[1]
# A part may import those on earlier lines, and those on its own line if that makes no cycle.
ORDER = [
    "__init__ errors",
    "system formats",
    "build/gpucode build/patching",
    "kiln_vllm",
    "build/builders build/nvcc build/pins",
    "build",
    "release",
    "deploy",
    "gate",
    "cli",
    "__main__",
]
RANK = {part: rank for rank, line in enumerate(ORDER) for part in line.split()}


def part_of(module):
    """The part that holds a dotted name, or None for what is not kiln's."""
    package, first, second, *_ = [*module.split("."), "__init__", ""]
    if package != "kiln":
        return package if package == "kiln_vllm" else None
    return f"{first}/{second}" if f"{first}/{second}" in RANK else first


def imports(source=SOURCE):
    """(file, its part, the imported name) for every import, those inside functions too."""
    for path in sorted(source.rglob("*.py")):
        place = path.relative_to(source)
        part = part_of(".".join(place.with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, place
                for each in node.names:
                    yield place, part, f"{node.module}.{each.name}"
            elif isinstance(node, ast.Import):
                # Nix follows only `from kiln.a import b`, so any other form would be left out of a build.
                assert not any(part_of(each.name) for each in node.names), place
                yield from ((place, part, each.name) for each in node.names)


def upward(source=SOURCE):
    return [
        f"{place} imports {name}"
        for place, part, name in imports(source)
        if part_of(name) and RANK[part_of(name)] > RANK[part]
    ]


def test_no_part_imports_a_later_one():
    assert upward() == []


def test_an_import_in_the_wrong_direction_is_seen(tmp_path):
    (tmp_path / "kiln/build/pins").mkdir(parents=True)
    (tmp_path / "kiln/build/pins/late.py").write_text("def f():\n    from kiln.build.setup import nix\n")
    assert upward(tmp_path) == ["kiln/build/pins/late.py imports kiln.build.setup.nix"]


def test_no_two_parts_import_each_other():
    needs = {}
    for _, part, name in imports():
        if part_of(name) not in (None, part):
            needs.setdefault(part, set()).add(part_of(name))
    assert "errors" in TopologicalSorter(needs).static_order()  # which raises on a cycle, and names it


def test_the_shared_parts_need_only_the_standard_library():
    shared = {name.split(".")[0] for _, part, name in imports() if RANK[part] <= RANK["formats"]}
    assert shared - sys.stdlib_module_names == {"kiln"}
