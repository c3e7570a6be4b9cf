"""Build again under an emulator of another CPU, which shows a compiler that writes code for its own.

An emulator is about ten times slower, so it runs one step for each tool that could look at the CPU: the
smallest layers for zstd, ISA-L and Python's compiler, and a few listed kernels for CuTeDSL, Triton and gcc.
nvcc runs its stages as new programs, which the emulator does not follow, so only its flags are checked.
"""

import json
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kiln.build import compare, places
from kiln.build.setup import apt, nix
from kiln.errors import KilnError
from kiln.system import files
from kiln.system.progress import say
from kiln_vllm.jit import kernel_list

CPU = "Nehalem"  # the oldest of x86-64-v2, which has no AVX
_LAYERS = ("kiln.build.builders.wheel_layer", "kiln.build.builders.tree_layer")
_KERNELS = "kiln.build.nvcc.precompile"
_TRITON_KERNELS = 3
_NATIVE = re.compile(r"-m(?:arch|tune|cpu)=native")
# The step of `file`, with the emulator as its builder and in its spec.
_EMULATED = """{ file }:
let
  given = builtins.fromJSON (builtins.unsafeDiscardStringContext (builtins.readFile file));
  emulator = [ (builtins.storePath given.qemu) "-cpu" given.cpu ];
in
derivation (given.env // {
  builder = builtins.head emulator;
  args = builtins.tail emulator ++ given.command;
  spec = builtins.toJSON (given.spec // { inherit emulator; });
  passAsFile = [ "spec" ];
  inputs = map builtins.storePath given.inputs;
})"""


def qemu() -> Path:
    """A static one, since Nix's sandbox has no libraries."""
    if found := shutil.which(name := "qemu-x86_64-static"):
        return Path(found).resolve()
    if not (program := places.cache() / "tools/qemu" / name).exists():
        with files.scratch() as scratch, files.new_folder(program.parent, replace=True) as folder:
            # In newer releases the first holds only links to the second's programs.
            apt.unpack("qemu-user-static qemu-user", scratch / "all", elsewhere=f"put {name} on PATH")
            shutil.copy(scratch / "all/usr/bin" / name, folder)
    return program


def _described(derivation: str) -> dict[str, Any]:
    (shown,) = json.loads(nix.run("nix", "show-derivation", derivation)).values()
    references = nix.query([derivation], "--references")
    built = nix.query([path for path in references if path.endswith(".drv")], "--outputs")
    return {
        "env": {name: value for name, value in shown["env"].items() if name != "out"},
        "command": [shown["builder"], *shown["args"]],
        "spec": json.loads(shown["env"].get("spec", "{}")),  # a user's own derivation has none
        "inputs": built + [path for path in references if not path.endswith(".drv")],
        "out": shown["env"]["out"],
    }


def _emulated(step: dict[str, Any], scratch: Path) -> Path:
    program = nix.run("nix-store", "--add", qemu()).strip()
    (file := scratch / "step.json").write_text(json.dumps(step | {"qemu": program, "cpu": CPU}))
    command = ["nix-build", "--expr", _EMULATED, "--argstr", "file", str(file), "-o", f"{scratch}/result"]
    nix.show(*command, failure=f"{step['env']['name']} failed on an emulated {CPU}; the cause is above")
    return (scratch / "result").resolve()


def _sample(lists: Sequence[str]) -> list[kernel_list.Variant]:
    kernels = {each.name: each for each in kernel_list.read(map(Path, lists))}.values()
    triton = [each for each in kernels if each.compiler == "triton"]
    return [each for each in kernels if each.compiler == "cutedsl"] + triton[:_TRITON_KERNELS]


def _kernels_differ(step: dict[str, Any], scratch: Path) -> str | None:
    (sample := scratch / "sample.json").write_text(kernel_list.write({}, _sample(step["spec"]["lists"])))
    listed = nix.run("nix-store", "--add", sample).strip()
    again = _emulated(
        step | {"spec": step["spec"] | {"lists": [listed]}, "inputs": [*step["inputs"], listed]}, scratch
    )
    with (
        zipfile.ZipFile(Path(step["out"], "kernels.zip")) as first,
        zipfile.ZipFile(again / "kernels.zip") as second,
    ):
        unlike = (
            name
            for name in second.namelist()
            if name not in first.NameToInfo or first.read(name) != second.read(name)
        )
        return next((f"{Path(name).name} differs" for name in unlike), None)


def _chosen(steps: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for program in _LAYERS:
        layers = [
            step
            for step in steps
            if step["command"][-1] == program and b'.pyc"' in Path(step["out"], "files.json").read_bytes()
        ]
        yield from sorted(layers, key=lambda step: Path(step["out"], "blob").stat().st_size)[:1]
    yield from (step for step in steps if step["command"][-1] == _KERNELS)


def again(derivations: Sequence[str]) -> list[str]:
    """Raise unless these built steps are the same on another CPU. Returns the names of those that ran."""
    steps = [_described(each) for each in derivations]
    for step in steps:
        if flag := _NATIVE.search(json.dumps(step["env"])):
            raise KilnError(
                f"{step['env']['name']} is compiled with {flag[0]}, so it follows the builder's CPU"
            )
    ran = []
    for step in _chosen(steps):
        say(f"building {(name := step['env']['name'])} on an emulated {CPU}")
        with files.scratch() as scratch:
            if step["command"][-1] == _KERNELS:
                difference = _kernels_differ(step, scratch)
            else:
                difference = compare.trees(Path(step["out"]), _emulated(step, scratch))
        if difference:
            raise KilnError(f"{name} depends on the builder's CPU: {difference}")
        ran.append(name)
    return ran
