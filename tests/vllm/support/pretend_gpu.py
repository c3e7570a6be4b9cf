"""kiln's pretended GPU, on which Triton's interpreter runs kernels on the CPU."""

import os

from kiln_vllm.jit import pretend_gpu

CAPABILITY = pretend_gpu.CAPABILITY
"""A test changes it with `monkeypatch.setitem`."""

ENVIRONMENT = {**pretend_gpu.ENVIRONMENT, "TRITON_INTERPRET": "1"}


def install():
    os.environ.update(ENVIRONMENT)
    pretend_gpu.install()
