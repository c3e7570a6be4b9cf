"""One archive of the listed kernels, each made by the compiler that would make it at start-up."""

import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rattler.package_streaming import extract

from kiln.build.builders import image_python
from kiln.build.builders.places import PYTHON, SITE_PACKAGES
from kiln.build.builders.precompiled_sources import first_lines
from kiln.build.nvcc import workspace
from kiln.errors import KilnError
from kiln.system import programs
from kiln_vllm.jit import archive, for_deepgemm, kernel_list

_TRITON = "triton/backends/nvidia"


def _site(spec: dict[str, Any], folder: Path) -> Path:
    """The packages under one fixed name, since a cubin's line table holds its source's path."""
    places = {path.name: path for path in Path(spec["root"], SITE_PACKAGES).iterdir()}
    places["vllm"] = Path(spec["vllm"])
    folder.mkdir()
    for name, place in places.items():
        (folder / name).symlink_to(place)
    return folder


def _with_python(spec: dict[str, Any], site: Path, jobs: int) -> tuple[dict[str, bytes], dict[str, int]]:
    ptxas = "ptxas-blackwell" if spec["capability"] >= 100 else "ptxas"
    python = {
        "system": spec["root"],
        "patchelf": spec["patchelf"],
        "programs": {ptxas: site / _TRITON / "bin" / ptxas},
        "packages": [spec["compilers"], str(site)],
        "env": {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "VLLM_LOGGING_LEVEL": "ERROR"},
    }
    env = image_python.environment(python, site.with_name("python"))
    env[f"TRITON_{ptxas.upper().replace('-', '_')}_PATH"] = f"{env['PATH']}/{ptxas}"
    made = site.with_name("made")
    made.mkdir()
    command: programs.Command = [
        "python3",
        "-m",
        "kiln_vllm.jit.compiling",
        str(spec["capability"]),
        str(jobs),
        made,
        *spec["lists"],
    ]
    if not programs.run(command, env=env, timeout=None, output="stderr").ok:
        raise KilnError("a listed kernel did not compile; the cause is above")
    members = {str(path.relative_to(made)): path.read_bytes() for path in made.glob("*/*")}
    return members, json.loads((made / "sources.json").read_bytes())


def _deepgemm(variant: kernel_list.Variant, folder: Path) -> dict[str, bytes]:
    stem, headers = variant.label.rpartition(":")[2], f"site/{for_deepgemm.HEADERS}"
    (folder / f"{stem}.cu").write_text(for_deepgemm.source(variant))
    nvcc = [f"{workspace.CUDA}/bin/nvcc", "-ccbin", workspace.CXX, "--keep", "--keep-dir=stages"]
    flags = [*variant.parameters["flags"].split(), f"--frandom-seed={stem}", f"-I{headers}"]
    workspace.run(folder, [*nvcc, *flags, f"{stem}.cu", "-o", f"{stem}.cubin"])
    files = {".cubin": (folder / f"{stem}.cubin").read_bytes()}
    return archive.members(for_deepgemm.key(variant, folder / headers), variant.label, files)


def _launcher(folder: Path) -> dict[str, bytes]:
    source = f"site/{_TRITON}/driver.c"
    includes = [f"-Isite/{_TRITON}/include", f"-Iroot/usr/include/{PYTHON}"]
    libraries = ["-Lstub/targets/x86_64-linux/lib/stubs", "-lcuda"]
    gcc = workspace.CXX.replace("g++", "gcc")
    workspace.run(
        folder, [gcc, "-O3", "-shared", "-fPIC", "-s", *includes, source, *libraries, "-o", "made.so"]
    )
    key = hashlib.sha256((folder / source).read_bytes()).hexdigest()
    return archive.members(key, "triton-launcher", {".so": (folder / "made.so").read_bytes()})


def build(spec: dict[str, Any], out: Path) -> None:
    variants = kernel_list.read(map(Path, spec["lists"]))
    jobs = int(os.environ["NIX_BUILD_CORES"]) or os.cpu_count() or 1
    site = _site(spec, Path("site").absolute())
    extract(Path(spec["driverStub"]), stub := site.with_name("stub"))
    inputs = {"site": str(site), "root": spec["root"], "stub": str(stub)}
    folder = workspace.workspace(Path(spec["toolchain"]), inputs)

    with ThreadPoolExecutor(jobs) as pool:
        # Beside the imports, which take one core.
        others = [pool.submit(_launcher, folder)]
        others += [pool.submit(_deepgemm, each, folder) for each in variants if each.compiler == "deepgemm"]
        members, sources = _with_python(spec, site, jobs)
        for other in others:
            members |= other.result()
    whole = [site / _TRITON / "driver.c", *for_deepgemm.own_headers(site / for_deepgemm.HEADERS)]
    sources |= dict.fromkeys(map(str, whole), sys.maxsize)

    out.mkdir()
    archive.write(out / "kernels.zip", members)
    used = {
        str(Path(file).relative_to(site)): [lines, first_lines(Path(file).read_bytes(), lines)]
        for file, lines in sources.items()
    }
    (out / "sources.json").write_text(json.dumps(used, indent=1, sort_keys=True))
