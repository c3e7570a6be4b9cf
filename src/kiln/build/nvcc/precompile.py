"""One archive of the listed kernels, each made by the compiler that would make it at start-up."""

import hashlib
import json
import os
import subprocess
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


def _with_python(spec: dict[str, Any], site: Path, jobs: int) -> Path:
    """Triton's and CuTeDSL's kernels, in the folder that `kiln_vllm.jit.compiling` describes."""
    ptxas = "ptxas-blackwell" if spec["capability"] >= 100 else "ptxas"
    python = {
        "system": spec["root"],
        "patchelf": spec["patchelf"],
        "programs": {ptxas: site / _TRITON / "bin" / ptxas},
        "packages": [spec["compilers"], str(site)],
        "env": {
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
            "VLLM_LOGGING_LEVEL": "ERROR",
            # LLVM folds constants with glibc's exp and log, which may round otherwise where the CPU has FMA.
            "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4",
        },
    }
    env = image_python.environment(python, site.with_name("python"))
    env[f"TRITON_{ptxas.upper().replace('-', '_')}_PATH"] = f"{env['PATH']}/{ptxas}"
    made = site.with_name("made")
    made.mkdir()
    command = [*spec["emulator"], f"{env['PATH']}/python3", "-m", "kiln_vllm.jit.compiling"]
    command += [str(spec["capability"]), str(jobs), made, *spec["lists"]]
    if subprocess.run(command, env=env, stdout=sys.stderr).returncode:
        raise KilnError("Triton and CuTeDSL could not be run with this vLLM; the cause is above")
    return made


def _deepgemm(variant: kernel_list.Variant, folder: Path) -> dict[str, bytes]:
    stem, headers = variant.label.rpartition(":")[2], f"site/{for_deepgemm.HEADERS}"
    (folder / f"{stem}.cu").write_text(for_deepgemm.source(variant))
    nvcc = [f"{workspace.CUDA}/bin/nvcc", "-ccbin", workspace.CXX, "--keep", "--keep-dir=stages"]
    flags = [*variant.parameters["flags"].split(), f"--frandom-seed={stem}", f"-I{headers}"]
    workspace.run(folder, [*nvcc, *flags, f"{stem}.cu", "-o", f"{stem}.cubin"])
    files = {".cubin": (folder / f"{stem}.cubin").read_bytes()}
    return archive.members(for_deepgemm.key(variant, folder / headers), variant.label, files)


def _launcher(folder: Path, emulator: list[str]) -> dict[str, bytes]:
    source = f"site/{_TRITON}/driver.c"
    includes = [f"-Isite/{_TRITON}/include", f"-Iroot/usr/include/{PYTHON}"]
    libraries = ["-Lstub/targets/x86_64-linux/lib/stubs", "-lcuda"]
    gcc = workspace.CXX.replace("g++", "gcc")
    flags = ["-O3", "-march=x86-64", "-shared", "-fPIC", "-s", *includes]
    workspace.run(folder, [*emulator, gcc, *flags, source, *libraries, "-o", "made.so"])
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
        launcher = pool.submit(_launcher, folder, spec["emulator"])
        cubins = {
            each.label: pool.submit(_deepgemm, each, folder)
            for each in variants
            if each.compiler == "deepgemm"
        }
        made = _with_python(spec, site, jobs)
    members = {
        str(path.relative_to(made)): path.read_bytes() for path in made.glob("*/*")
    } | launcher.result()
    sources, failed = (json.loads((made / name).read_bytes()) for name in ("sources.json", "failed.json"))
    for label, cubin in cubins.items():
        try:
            members |= cubin.result()
        except KilnError as error:
            failed[label] = str(error)
    if failed and not spec["partial"]:
        raise KilnError(
            f"cannot compile {min(failed)} as it is listed: {failed[min(failed)]}\n"
            f"{len(failed)} of {len(variants)} variants failed. "
            "Make the list again for this vLLM, with `./kiln upgrade --kernels` (docs/build/upgrading.md)."
        )
    whole = [site / _TRITON / "driver.c", *for_deepgemm.own_headers(site / for_deepgemm.HEADERS)]
    sources |= dict.fromkeys(map(str, whole), sys.maxsize)

    out.mkdir()
    archive.write(out / "kernels.zip", members)
    used = {
        str(Path(file).relative_to(site)): [lines, first_lines(Path(file).read_bytes(), lines)]
        for file, lines in sources.items()
    }
    (out / "sources.json").write_text(json.dumps(used, indent=1, sort_keys=True))
    (out / "failed.json").write_text(json.dumps(sorted(failed)))
