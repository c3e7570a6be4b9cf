"""Print what cuobjdump and kiln each find in a library, as JSON."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from kiln.build.gpucode import scan
from kiln.build.gpucode.library import hash_lines

library = sys.argv[1]


def cuobjdump(*flags, cwd=None):
    return subprocess.run(["cuobjdump", *flags], cwd=cwd, check=True, capture_output=True, text=True).stdout


with tempfile.TemporaryDirectory() as folder:
    cuobjdump("--extract-elf", "all", library, cwd=folder)
    cubins, kernels = defaultdict(list), set()
    # The files are numbered in the order of this listing. Their own names drop the f of sm_100f.
    archs = re.findall(r"Fatbin elf code:\n=+\narch = (\w+)", cuobjdump("--dump-resource-usage", library))
    files = sorted(Path(folder).iterdir(), key=lambda file: int(file.name.split(".")[-3]))
    for arch, cubin in zip(archs, files, strict=True):
        cubins[arch].append(hashlib.sha256(cubin.read_bytes()).hexdigest())
        if arch in ("sm_90", "sm_90a"):
            kernels.update(
                re.findall(r"STT_FUNC +\S+ +STO_ENTRY +(\S+)", cuobjdump("--dump-elf-symbols", cubin))
            )

found = scan(Path(library))
theirs = {
    "machine_code": {arch: hash_lines(hashes) for arch, hashes in cubins.items()},
    "kernels": sorted(kernels),
    "ptx": sorted(
        {f"compute_{arch}" for arch in re.findall(r"sm_(\w+)\.ptx", cuobjdump("--list-ptx", library))}
    ),
}
ours = {
    "machine_code": found["machine_code"],
    "kernels": sorted(found["kernels"]),
    "ptx": sorted(found["ptx"]),
}
print(json.dumps({"cuobjdump": theirs, "kiln": ours}))
