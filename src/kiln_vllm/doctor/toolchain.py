"""Compile what Triton and DeepGEMM will compile at start-up, in miniature."""

import shutil
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kiln.system import programs
from kiln_vllm.doctor.finding import Finding

_EXTENSION = "#include <Python.h>\nPyObject *probe(void) { return PyLong_FromLong(1); }\n"
# A compiler that ignores the architecture is caught.
_KERNEL = """\
__global__ void probe() {
#ifdef __CUDA_ARCH__
    static_assert(__CUDA_ARCH__ == WANTED);
#endif
}
"""
_MEND = (
    "Leave PATH, CUDA_HOME and CC as the image sets them, keep /tmp writable, and mount nothing over /usr."
)


def check(environ: Mapping[str, str], capability: int) -> Finding:
    # Without ninja, vLLM turns off FlashInfer and its fused all-reduce, and only warns.
    if not shutil.which("ninja", path=environ["PATH"]):
        return Finding("fail", "ninja is not on PATH", _MEND)
    tools = Path(environ["CUDA_HOME"], "bin")
    arch = f"{capability}a" if capability >= 90 else str(capability)
    gencode = f"-gencode=arch=compute_{arch},code=sm_{arch}"
    steps = [
        [environ.get("CC", "cc"), "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "probe.c"],
        [str(tools / "nvcc"), "-cubin", gencode, f"-DWANTED={capability}0", "probe.cu"],
        [str(tools / "cuobjdump"), "--dump-sass", "probe.cubin"],
    ]
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.c").write_text(_EXTENSION)
            Path(folder, "probe.cu").write_text(_KERNEL)
            for step in steps:
                done = programs.run(step, cwd=Path(folder), env=environ, timeout=120)
                if not done.ok:
                    return Finding("fail", f"{step[0]} {' '.join(done.describe().split())[:400]}", _MEND)
    except (OSError, programs.CannotRun) as error:
        return Finding("fail", str(error), _MEND)
    return Finding("ok", f"a C extension and an sm_{arch} kernel compile")
