"""Print as JSON, last, where the dispatcher sends some operators, and what became of the fork's files."""

import ctypes
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

import torch

ctypes.CDLL("/usr/local/cuda/lib64/stubs/libcuda.so")  # vLLM's library needs a driver to load
import vllm._C_stable_libtorch as library  # noqa: E402


def bound_in(operator):
    """The source file of the registration that a CUDA tensor reaches."""
    table = torch._C._dispatch_dump_table(f"_C::{operator}")
    return re.search(r"(?m)^CUDA: registered at (\S+):\d+", table)[1]


package = Path(library.__file__).parent
link = package / "fork/menu.json"
modules = ["vllm._xpu_ops", "vllm.assets", "vllm.fork", "vllm.fork.moving pictures"]
answer = {
    "library": Path(library.__file__).name,
    "bound_in": {operator: bound_in(operator) for operator in sys.argv[1:]},
    "importable": [name for name in modules if importlib.util.find_spec(name)],
    "bytecode": [path.name for path in package.glob("__pycache__/_xpu_ops*")],
    "link": [str(link.readlink()), json.loads(link.read_text())],
    "binary": (package / "fork/table.bin").read_bytes() == bytes(range(256)),
    "executable": os.access(package / "collect_env.py", os.X_OK),
}
print(json.dumps(answer))
