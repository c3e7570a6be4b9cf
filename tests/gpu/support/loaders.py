"""Load a model through the image's entry point in each of several ways, and see what the ranks then hold."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.selftest import server

# Flags and variables. vLLM's other loaders get their best settings for files that are in memory.
LOADERS = {
    "default": ([], {"KILN_FAST_LOAD": "0"}),
    "kiln": ([], {"KILN_FAST_LOAD": "1"}),
    "instanttensor": (["--load-format=instanttensor"], {"INSTANTTENSOR_BACKEND": "MMAP"}),
    "fastsafetensors": (["--load-format=fastsafetensors"], {}),
}


def load_each(names, model, out, ranks, seconds):
    """Each rank's facts for each loader, or none if it failed. They start at once, and load in turn."""
    for name in names:
        (out / name).mkdir(parents=True)
    with ThreadPoolExecutor(len(names)) as pool:
        loads = {name: pool.submit(_load, name, model, out / name, ranks, seconds) for name in names}
        for name, load in loads.items():
            (out / name / "go").touch()
            wait([load])
    return {name: load.result() for name, load in loads.items()}


def _load(name, model, folder, ranks, seconds):
    flags, env = LOADERS[name]
    placed = server.ONE_GPU_ARGS if ranks > 1 else server.FIXED_CACHE
    args = [
        f"--tensor-parallel-size={ranks}",
        *placed,
        "--worker-cls=tests.gpu.support.load_probe.Worker",
        *flags,
    ]
    root = str(Path(__file__).parents[3])
    env = {**server.ONE_GPU_ENV, **env, "KILN_PROBE_FOLDER": str(folder), "PYTHONPATH": root}
    with suppress(KilnError), server.serve(model, folder / "server.log", args, env, seconds):
        pass  # the worker ends it before it is healthy
    found = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
    return found if len(found) == ranks else []


def differing(ours, theirs):
    return [
        f"rank {rank}: {name}"
        for rank, (one, other) in enumerate(zip(ours, theirs, strict=True))
        for name in sorted(one["parameters"] | other["parameters"])
        if one["parameters"].get(name) != other["parameters"].get(name)
    ]
