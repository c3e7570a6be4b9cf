"""Compile a list's Triton and CuTeDSL kernels with no GPU. The build runs this with the image's Python.

    python3 -m kiln_vllm.jit.compiling CAPABILITY JOBS FOLDER LIST...

FOLDER gets the archive's members. Its sources.json has each source file, and how many of its lines were used.
Its failed.json has the label of each variant that did not compile, and why.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from kiln_vllm.jit import archive, kernel_list, pretend_gpu
from kiln_vllm.jit.kernel_list import Variant


def _compiler(variant: Variant) -> Any:
    # Not before the GPU is pretended, nor for a list that needs neither.
    from kiln_vllm.jit import for_cutedsl, for_triton

    return for_triton if variant.compiler == "triton" else for_cutedsl


def _failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _compile(variant: Variant, capability: int) -> tuple[dict[str, bytes], dict[str, int]] | str:
    compiler = _compiler(variant)
    try:
        key, files = compiler.compile_variant(variant, capability)
    except Exception as error:
        return _failure(error)
    return archive.members(key, variant.label, files), compiler.sources()


def compile_all(variants: list[Variant], capability: int, jobs: int, folder: Path) -> None:
    os.environ["CUTE_DSL_ARCH"] = f"sm_{capability}a"
    pretend_gpu.CAPABILITY["value"] = divmod(capability, 10)
    pretend_gpu.install()
    failed: dict[str, str] = {}
    sources: dict[str, int] = {}
    for variant in variants:
        compiler = _compiler(variant)
        try:
            compiler.find(variant)
        except Exception as error:
            failed[variant.label] = _failure(error)
    found = [each for each in variants if each.label not in failed]
    with (
        # A kernel is compiled for any stream, but vLLM asks for the current one to say so.
        mock.patch("vllm.utils.torch_utils.current_stream", lambda: mock.Mock(cuda_stream=0)),
        # A process for each, so that none depends on what was compiled before it.
        multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool,
    ):
        results = pool.starmap(_compile, [(each, capability) for each in found], chunksize=1)
    for variant, result in zip(found, results, strict=True):
        if isinstance(result, str):
            failed[variant.label] = result
            continue
        members, used = result
        for name, data in members.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        sources |= {file: max(lines, sources.get(file, 0)) for file, lines in used.items()}
    (folder / "sources.json").write_text(json.dumps(sources))
    (folder / "failed.json").write_text(json.dumps(failed))


def main() -> None:
    capability, jobs, folder, *lists = sys.argv[1:]
    variants = [each for each in kernel_list.read(map(Path, lists)) if each.compiler != "deepgemm"]
    compile_all(variants, int(capability), int(jobs), Path(folder))


if __name__ == "__main__":
    main()
