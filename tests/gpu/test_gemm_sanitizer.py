"""compute-sanitizer over the decode GEMM. Run as a script, this file is the program that it watches."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from kiln_kernels.gemm import _plans
from kiln_kernels.gemm._shapes import SHAPES

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
OPTIONS = ("--error-exitcode", "1", "--print-limit", "5", "--launch-timeout", "300")


def cases(tool):
    """Each launch's plan, tokens, n, k and output dtype."""
    for shape, tokens in itertools.product(SHAPES.values(), range(5, 65, 8)):
        plan = _plans.for_shape(shape, tokens)
        if plan:
            # Racecheck is slow, and sees only shared memory, which clusters do not share. Two stand for all.
            n = 2 * plan.rows if tool == "racecheck" else shape.n
            yield plan, tokens, n, shape.k, shape.out_dtype


def launch(plan, tokens, n, k, dtype):
    x = torch.ones(tokens, k, dtype=torch.bfloat16, device="cuda")
    weight = torch.ones(n, k, dtype=torch.bfloat16, device="cuda")
    out = torch.empty(tokens, n, dtype=dtype, device="cuda")
    torch.cuda.synchronize()
    plan.run(out, x, weight, dependent_launch=True)
    assert (out == k).all().item()


@pytest.fixture(scope="module")
def runs():
    """All tools at once, since each spends most of its time starting."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    # Without torch's cache each tensor is its own allocation, so a stray access lands outside it.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    started = {}
    for tool in TOOLS:
        # Initcheck must see torch's kernels write the inputs.
        only_ours = [] if tool == "initcheck" else ["--kernel-name", "kernel_substring=decode_gemm"]
        command = ["compute-sanitizer", "--tool", tool, *OPTIONS, *only_ours]
        started[tool] = subprocess.Popen(
            [*command, sys.executable, __file__, tool],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    yield started
    for process in started.values():
        process.kill()


@pytest.mark.parametrize("tool", TOOLS)
def test_sanitizer_finds_nothing(runs, tool):
    output, _ = runs[tool].communicate(timeout=600)
    print(output)
    assert runs[tool].returncode == 0
    assert "launched every case" in output and re.search(r"\b0 errors", output)


if __name__ == "__main__":
    for case in cases(sys.argv[1]):
        launch(*case)
    print("launched every case")
