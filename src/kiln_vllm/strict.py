"""The switch under which a server runs only GPU code that is in its image."""

from collections.abc import Mapping

from kiln.formats import switches

SWITCH = "KILN_STRICT_KERNELS"
# `jit` refuses for Triton, CuTeDSL and DeepGEMM. FlashInfer and the driver have switches of their own.
IMPLIED = {"FLASHINFER_DISABLE_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}


def is_on(environ: Mapping[str, str]) -> bool:
    return switches.is_on(SWITCH, environ)
