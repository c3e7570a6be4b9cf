"""Time a cold build and a patch edit against installing and packing the same wheels by hand.

    ./kiln setup && python3 benchmarks/build.py [--nvcc]

The builds run in an empty Nix store that is given only the pinned files. It needs 16 GB in TMPDIR,
and 27 GB with --nvcc.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from kiln.build.setup import venv

# The rest of kiln needs its pinned Python packages.
PYTHON = venv.python("cli")
if Path(sys.prefix) != PYTHON.parents[1]:
    os.execv(PYTHON, [PYTHON, *sys.argv])

from kiln.build import flake, rebuild  # noqa: E402
from kiln.build.pins import prefix  # noqa: E402
from kiln.build.setup import nix, tools  # noqa: E402

PATCH = "patches/allreduce-fusion-ceiling.patch"
NVCC_WORK = (
    'lib: with lib.arm "default"; '
    "[ gpu.marlin precompiled.compiled ] ++ builtins.attrValues (gpu.kernels // gpu.flashinfer)"
)


def timed(*command, **options):
    """Seconds, and the peak memory in MB of the largest process that the command started."""
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return round(time.perf_counter() - start, 1), round(usage.ru_maxrss / 1024)


def pinned(source, name):
    return source.evaluate(
        "lib", f'lib: map (pin: {{ inherit (pin) file path; }}) (lib.arm "default").pins.sets.{name}'
    )


def by_hand(source, folder):
    folder.mkdir()
    for pin in pinned(source, "system") + pinned(source, "wheels"):
        (folder / pin["file"]).symlink_to(pin["path"])
    prefix.install(sorted(folder.glob("*.conda")), folder / "usr", runs_at=folder / "usr")
    python, site = folder / "usr/bin/python3", folder / "site"
    install = [tools.find("uv"), "pip", "install", "--quiet", "--no-config", "--offline", "--no-deps"]
    install += ["--python", python, "--target", site, "--cache-dir", folder / "cache"]
    compile_all = f"import compileall; compileall.compile_dir({str(site)!r}, quiet=2, workers=0)"
    pack = "set -o pipefail; tar -c site | usr/bin/zstd -q -3 -T0 -o site.tar.zst"
    seconds = {
        "install": timed(*install, *folder.glob("*.whl"))[0],
        "byte-compile": timed(python, "-Wignore", "-c", compile_all)[0],
        "pack": timed("bash", "-c", pack, cwd=folder)[0],
    }
    shutil.rmtree(folder)
    return seconds


def with_kiln(source, store, time_nvcc):
    image = source.derivation("default")
    closure = nix.run("nix-store", "--query", "--requisites", image).split()
    steps = set(rebuild.steps(image, source.root / "nix/locks"))
    pins = [path for path in closure if path.endswith(".drv") and path not in steps]
    given = nix.run("nix-store", "--query", "--outputs", *pins).split()
    if not time_nvcc:
        source.realise([image])
        given += source.evaluate("lib", NVCC_WORK)
    nix.run("nix", "copy", "--no-check-sigs", "--to", store, *given)

    def build(*what):
        return timed("nix", "build", "--quiet", "--no-link", "--store", store, *what, env=nix.environment())

    def layers():
        layout = source.evaluate("packages.x86_64-linux.image.outPath")
        record = json.loads(Path(f"{store}{layout}/record.json").read_bytes())
        return {layer["digest"]: layer["size"] for layer in record["layers"]}

    result = {}
    if time_nvcc:
        work = f'({NVCC_WORK}) (builtins.getFlake "{source.url}").lib'
        result["nvcc_seconds"], result["nvcc_peak_mb"] = build("--impure", "--expr", work)
    result["cold_seconds"], result["cold_peak_mb"] = build(f"{source.url}#image")
    before = layers()
    patch = source.root / PATCH
    lines = patch.read_text().splitlines()
    last_added = max(number for number, line in enumerate(lines) if line.startswith("+"))
    lines[last_added] += "  # edited"
    patch.write_text("\n".join(lines) + "\n")
    result["edit_seconds"] = build(f"{source.url}#image")[0]
    result["edit_new_layer_bytes"] = sum(size for digest, size in layers().items() if digest not in before)
    return result | {"layers": len(before), "compressed_bytes": sum(before.values())}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nvcc", action="store_true", help="also compile the GPU code, and time it apart")
    args = parser.parse_args()
    with flake.opened() as source, tempfile.TemporaryDirectory() as scratch:
        hand = by_hand(source, Path(scratch, "by-hand"))
        result = with_kiln(source, Path(scratch, "store"), args.nvcc)
    total = round(sum(hand.values()), 1)
    ratios = {
        f"{name}_over_by_hand": round(result[f"{name}_seconds"] / total, 3) for name in ("cold", "edit")
    }
    print(
        json.dumps(
            {"cores": os.cpu_count(), "by_hand_seconds": {**hand, "total": total}, **result, **ratios},
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
