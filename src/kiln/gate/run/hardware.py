"""The machine that the figures belong to."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.gate.plan.model import Server
from kiln.gate.run.shell import Shell, ending

_GPU_QUERY = ("--query-gpu=name,uuid,memory.total,driver_version,power.limit", "--format=csv,noheader")


def describe(plan: Server, shell: Shell) -> dict[str, Any]:
    """Only what stays the same from minute to minute, since a run resumes only on equal hardware."""
    system, cpu = os.uname(), Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)$", cpu.read_text() if cpu.exists() else "", re.MULTILINE)
    found: dict[str, Any] = {
        "host": system.nodename,
        "kernel": f"{system.sysname} {system.release}",
        "cpu": f"{os.cpu_count()} x {model[1] if model else system.machine}",
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "gpus": [],
    }
    if plan.hardware:
        said = shell.run(plan.hardware, timeout=300)
        if not said.ok:
            raise KilnError(f"server.hardware {ending(said)}")
        found["server"] = said.output.strip()
    elif shutil.which("nvidia-smi") and (said := shell.run(["nvidia-smi", *_GPU_QUERY], timeout=300)).ok:
        found["gpus"] = said.output.strip().splitlines()
    return found


def gpus(machine: dict[str, Any]) -> str:
    """The kind of machine, as in "4 x NVIDIA H200". It is what a site's policy compares."""
    listed = re.findall(r"(?m)^GPU \d+: (.+?) \(UUID", machine.get("server", ""))  # by `nvidia-smi -L`
    names = Counter(listed or (line.partition(",")[0] for line in machine["gpus"]))
    return ", ".join(f"{count} x {name}" for name, count in sorted(names.items())) or "unknown GPUs"


def summary(machine: dict[str, Any]) -> str:
    parts = [*([gpus(machine)] if machine["gpus"] else []), machine["cpu"], f"{machine['memory_gib']} GiB"]
    here = f"{', '.join(parts)} ({machine['host']})"
    return f"{machine['server']}; measured from {here}" if "server" in machine else here
