"""Serve a small GLM through the image's entry point, on GPUs that other servers may be using."""

import fcntl
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from kiln_vllm.selftest import numbers, server
from kiln_vllm.selftest.steps import count_gpus
from kiln_vllm.small_glm.checkpoint import write_checkpoint
from kiln_vllm.small_glm.design import SHAPES

# A first start compiles DeepGEMM's, Triton's and CuTeDSL's kernels.
PATIENCE_S = 1200


ROOT = str(Path(__file__).parents[3])


def small_glm(ranks, **changes):
    """The published shape, with the real one's share on each rank. It is written once for all tests."""
    name = "-".join(["glm", str(ranks), *(f"{key}={value}" for key, value in changes.items())])
    folder = Path(os.environ.get("KILN_TEST_MODELS") or tempfile.gettempdir(), name)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "config.json").exists():
            write_checkpoint(replace(SHAPES["nvfp4"].cut(ranks, of=4), **changes), folder)
    return folder


def strict(folder):
    """The variables for a start from an empty cache, with every compiler refused."""
    caches = ("DG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
    return {"KILN_STRICT_KERNELS": "1", **{name: str(folder / name) for name in caches}}


def next_token(running, prompt, salt):
    """Its likeliest values, and how much of the prompt was cached."""
    options = {"max_tokens": 1, "temperature": 0, "logprobs": 20, "return_tokens_as_token_ids": True}
    reply = running.post("/v1/completions", prompt=prompt, cache_salt=salt, **options)
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return reply["choices"][0]["logprobs"]["top_logprobs"][0], cached


def distance(one, other):
    return numbers.rms([one[token] - other[token] for token in one.keys() & other.keys()])


def serve(model, log_path, args=(), env=None, ranks=1):
    """With fewer GPUs than ranks, they all take turns on the first."""
    shared = ranks > count_gpus()
    placed = server.ONE_GPU_ARGS if shared else server.FIXED_CACHE
    environ = (server.ONE_GPU_ENV if shared else {}) | (env or {})
    return server.serve(
        model, log_path, [f"--tensor-parallel-size={ranks}", *placed, *args], environ, PATIENCE_S
    )


def errors(ours, theirs, phase):
    """At each position that the two reached by the same tokens."""
    return [
        value - getattr(other, phase)[position][token]
        for one, other in zip(ours, theirs, strict=True)
        for position, row in getattr(one, phase).items()
        if one.tokens[: position + 1] == other.tokens[: position + 1]
        for token, value in row.items()
        if token in getattr(other, phase)[position]
    ]
