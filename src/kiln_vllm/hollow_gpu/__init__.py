"""H200s that launch nothing, so that the image's real server starts and answers on a machine with none.

One library takes the place of the driver, the CUDA runtime, cuBLAS, NCCL and NVML. torch, vLLM and their
compilers run as they would on a GPU, so this shows what the host does: what it compiles, imports and forks.
It shows nothing of a kernel's result or speed.
"""

import json
import re
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from kiln_vllm.environment import CUDA_HOME, LIBRARY_FOLDERS
from kiln_vllm.small_glm import config
from kiln_vllm.small_glm.design import SHAPES
from kiln_vllm.small_glm.tokenizer import STOP_TOKENS, build_tokenizer, save_tokenizer

SITE = Path(sysconfig.get_path("purelib"))
CUDA = Path(CUDA_HOME, "lib64")
CUTE = SITE / "nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so"

_REPLACED = {
    CUDA / "stubs/libcuda.so": r"cu[A-Z]\w+",
    CUDA / "libcudart.so.13": r"(__)?cuda\w+",
    CUDA / "libcublas.so.13": r"cublas\w+",
    CUDA / "libcublasLt.so.13": r"cublasLt\w+",
    CUDA / "libnccl.so.2": r"nccl\w+",
    CUTE: r"_?(cu|Cute)\w+",
}
_NOT_SUPPORTED = 3


def _defaults() -> Iterator[tuple[str, int]]:
    """Each function's name, and what it returns unless answers.c defines it."""
    for library, pattern in _REPLACED.items():
        names = re.split(
            "[ @\n]", subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        )
        yield from ((name, 0) for name in names if re.fullmatch(pattern, name))
    names = re.findall(r'FunctionPointer\("(\w+)"\)', (SITE / "pynvml.py").read_text())
    for name in [*names, *(re.sub(r"_v\d$", "", name) for name in names)]:
        yield name, _NOT_SUPPORTED


def _build(library: Path) -> None:
    defaults = library.with_name("defaults.s")
    lines = [
        f".weak {n}\n.type {n},@function\n{n}: mov ${value},%eax; ret\n"
        for n, value in dict(_defaults()).items()
    ]
    defaults.write_text("".join(lines) + '.section .note.GNU-stack,""\n')
    flags = ["-shared", "-fPIC", "-O1", "-Wl,-Bsymbolic,-soname,libcuda.so.1", f"-I{CUDA_HOME}/include"]
    subprocess.run(
        ["gcc", *flags, Path(__file__).with_name("answers.c"), defaults, "-ldl", "-o", library], check=True
    )
    for name in ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"):
        library.with_name(name).symlink_to(library.name)


def environment(folder: Path, gpus: int) -> dict[str, str]:
    """The variables under which programs use the library. The image's gcc builds it, if `folder` lacks it."""
    if not (library := folder / "libcudart.so.13").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _build(library)
    return {
        "HOLLOW_GPUS": str(gpus),
        # Unlike these GPUs' memory, all of the host cache is really taken.
        "KILN_HOST_CACHE_TOKENS": "32768",
        "LD_LIBRARY_PATH": ":".join([str(folder), *LIBRARY_FOLDERS]),
        **dict.fromkeys(["LD_PRELOAD", "CUTE_DSL_LIBS", "VLLM_NCCL_SO_PATH"], str(library)),
    }


def model(folder: Path, ranks: int) -> list[str]:
    """The server's arguments for a small GLM with no weights, whose ranks have the shapes of four."""
    design, place = SHAPES["nvfp4"].cut(ranks, of=4), folder / f"glm-{ranks}"
    if not place.exists():
        place.mkdir(parents=True)
        save_tokenizer(tokenizer := build_tokenizer(design.vocabulary), place)
        for name, document in config.files(
            design, [tokenizer.token_to_id(each) for each in STOP_TOKENS]
        ).items():
            document.pop("num_experts", None)  # the count before pruning, which stock would obey
            (place / name).write_text(json.dumps(document))
    return [str(place), f"-tp={ranks}", "--load-format=dummy", f"--worker-cls={__name__}.worker.HollowWorker"]
