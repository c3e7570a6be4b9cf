"""Compile a list's Triton and CuTeDSL kernels with no GPU. The build runs this with the image's Python.

    python3 -m kiln_vllm.jit.compiling CAPABILITY JOBS FOLDER LIST...

FOLDER gets the archive's members, and sources.json: each source file, and how many of its lines were used.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from kiln.errors import KilnError
from kiln_vllm.jit import archive, kernel_list, pretend_gpu
from kiln_vllm.jit.kernel_list import Variant


def _compiler(variant: Variant) -> Any:
    # Not before the GPU is pretended, nor for a list that needs neither.
    from kiln_vllm.jit import for_cutedsl, for_triton

    return for_triton if variant.compiler == "triton" else for_cutedsl


def _stale(variant: Variant, error: Exception) -> KilnError:
    return KilnError(
        f"cannot compile {variant.name} as it is listed: {type(error).__name__}: {error}\n"
        "Make the list again for this vLLM, with kiln-list-kernels (docs/start-up.md)."
    )


def _compile(variant: Variant, capability: int) -> tuple[dict[str, bytes], dict[str, int]]:
    compiler = _compiler(variant)
    try:
        key, files = compiler.compile_variant(variant, capability)
    except Exception as error:
        raise _stale(variant, error) from None
    return archive.members(key, variant.label, files), compiler.sources()


def compile_all(variants: list[Variant], capability: int, jobs: int, folder: Path) -> None:
    os.environ["CUTE_DSL_ARCH"] = f"sm_{capability}a"
    pretend_gpu.CAPABILITY["value"] = divmod(capability, 10)
    pretend_gpu.install()
    for variant in variants:
        try:
            _compiler(variant).find(variant)
        except Exception as error:
            raise _stale(variant, error) from None
    sources: dict[str, int] = {}
    with (
        # A kernel is compiled for any stream, but vLLM asks for the current one to say so.
        mock.patch("vllm.utils.torch_utils.current_stream", lambda: mock.Mock(cuda_stream=0)),
        # A process for each, so that none depends on what was compiled before it.
        multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool,
    ):
        for members, used in pool.starmap(_compile, [(each, capability) for each in variants], chunksize=1):
            for name, data in members.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(data)
            sources |= {file: max(lines, sources.get(file, 0)) for file, lines in used.items()}
    (folder / "sources.json").write_text(json.dumps(sources))


def main() -> int:
    capability, jobs, folder, *lists = sys.argv[1:]
    variants = [each for each in kernel_list.read(map(Path, lists)) if each.compiler != "deepgemm"]
    try:
        compile_all(variants, int(capability), int(jobs), Path(folder))
    except KilnError as error:
        print(error, file=sys.stderr)
        return error.status
    return 0


if __name__ == "__main__":
    sys.exit(main())
