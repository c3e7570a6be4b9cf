"""Measure rollback, status, verify and a patch-only bundle, each against its target.

    PYTHONPATH=src:. python3 benchmarks/release.py BASE PATCHED

BASE and PATCHED are two builds that differ only in Python patches, as before and after editing one.
Needs docker-registry, openssl and zstd. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path

from kiln.formats.oci import blob_path
from kiln.release import marlin
from kiln.release.ledger import ledger_file
from kiln.release.oci import refs
from tests.host.support.registry import Registry

ENTRIES = 10_000
KILN = [sys.executable, "-m", "kiln"]


def measure(*command):
    """Wall seconds, processor seconds and peak MB of one command, which must succeed."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def medians(runs):
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def kiln(*words):
    return subprocess.run([*KILN, *words], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def long_ledger(base, patched, folder, repeats):
    path = folder / "releases.jsonl"
    with Registry(folder / "registry") as registry:
        for layout in (base, patched):
            kiln(
                "pin",
                "prod",
                kiln("push", layout, f"{registry.host}/glm"),
                "--model=GLM-5.2",
                f"--ledger={path}",
            )
        with ledger_file.updating(path) as book:
            real = book.channel("prod").releases
            for number in range(len(real), ENTRIES):
                entry = real[number % 2]
                book.add(
                    replace(
                        entry, launch=replace(entry.launch, revision=f"{number:040x}"), reason="a new release"
                    )
                )
        for command in ("status", "rollback"):
            wall, busy, _ = medians(
                measure(*KILN, command, "prod", f"--ledger={path}") for _ in range(repeats)
            )
            yield f"{command}, {ENTRIES:,} entries", wall, 1, f"s ({busy:.2f} s of processor)"


def verification(layout, repeats):
    image, unpacked = refs.resolve(str(layout), ledger=Path(os.devnull)), []
    marlin.recompute(image, image.record, unpacked.append)
    blobs = list((layout / "blobs/sha256").iterdir())
    ours, floor = [], []
    for _ in range(repeats):
        # OpenSSL uses the processor's SHA instructions, which older builds of sha256sum do not.
        hashing = measure("openssl", "dgst", "-sha256", *blobs)
        unpacking = measure("zstd", "-dcf", *(layout / blob_path(digest) for digest in unpacked))
        floor.append((hashing[0] + unpacking[0], hashing[1] + unpacking[1]))
        ours.append(measure(*KILN, "verify", layout))
    (wall, busy, _), (floor_wall, floor_busy) = medians(ours), medians(floor)
    detail = f"{wall:.1f} s against {floor_wall:.1f} s; processor {busy:.1f} s against {floor_busy:.1f} s"
    yield "verify over hash + unpack", wall / floor_wall, 1.5, f"x ({detail})"
    yield "verify, peak memory", max(run[2] for run in ours), 500, "MB"


def patch_bundle(base, patched, folder):
    if json.loads(kiln("diff", base, patched, "--json"))["gpu_libraries"]:
        sys.exit(f"{base} and {patched} differ in more than Python patches")
    size = json.loads(kiln("export", patched, folder / "patch.tar", "--base", base, "--json"))["bytes"]
    yield "patch-only bundle", size / 1e6, 2, "MB"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("base", type=Path)
    parser.add_argument("patched", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    base, patched = args.base.resolve(), args.patched.resolve()
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}, median of {args.repeats}")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name, value, target, unit in chain(
            patch_bundle(base, patched, Path(scratch)),
            verification(patched, args.repeats),
            long_ledger(base, patched, Path(scratch), args.repeats),
        ):
            missed |= value >= target
            verdict = "ok" if value < target else "MISSED"
            print(f"{name:<28} {verdict:<6} under {target:<4} {value:7.2f} {unit}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
