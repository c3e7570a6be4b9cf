"""The switch under which a server runs only GPU code that is in its image."""

from collections.abc import Mapping

from kiln.errors import UsageError

SWITCH = "KILN_STRICT_KERNELS"
# `jit` refuses for Triton, CuTeDSL and DeepGEMM. FlashInfer and the driver have switches of their own.
IMPLIED = {"FLASHINFER_DISABLE_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}


def is_on(environ: Mapping[str, str]) -> bool:
    value = environ.get(SWITCH) or "0"
    if value not in ("0", "1"):
        raise UsageError(f"{SWITCH} must be 0 or 1, not {value!r}")
    return value == "1"
