"""Serve a small GLM through the image's entry point, on GPUs that other servers may be using."""

from kiln_vllm.selftest import server
from kiln_vllm.selftest.steps import count_gpus

# A first start compiles DeepGEMM's, Triton's and CuTeDSL's kernels.
PATIENCE_S = 1200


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
