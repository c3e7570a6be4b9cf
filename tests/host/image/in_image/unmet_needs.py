"""Ask the loader about every program and library in the image. Print {missing name: [files]} as JSON."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

LOADER = "/lib64/ld-linux-x86-64.so.2"
# What the compiler links against, and never runs.
SYSROOT = "/usr/x86_64-conda-linux-gnu/sysroot"


def loadable(path):
    if path.is_symlink() or str(path).startswith(SYSROOT):
        return False
    if ".so" not in path.name and not os.access(path, os.X_OK):
        return False
    with path.open("rb") as file:
        header = file.read(20)
    return header[:4] == b"\x7fELF" and header[16:] in (b"\2\0\x3e\0", b"\3\0\x3e\0")


# Python packages load these folders' libraries themselves, before the extensions that need them.
preloaded = sys.argv[1:]
environ = {
    "LD_TRACE_LOADED_OBJECTS": "1",
    "LD_LIBRARY_PATH": ":".join([os.environ["LD_LIBRARY_PATH"], *preloaded]),
}
files = [
    path for folder, _, names in os.walk("/usr") for name in names if loadable(path := Path(folder, name))
]
unmet = defaultdict(list)
for path in files:
    done = subprocess.run(
        [LOADER, path], env=environ, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    missing = re.findall(r"(\S+) => not found", done.stdout)
    missing += re.findall(r"version `(\S+)' not found", done.stdout + done.stderr)
    for name in set(missing):
        unmet[name].append(str(path))
print(json.dumps({"files": len(files), "unmet": unmet}))
