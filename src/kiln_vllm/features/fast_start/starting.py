"""What the patch `fast-start` calls, in each rank and in the API server."""

import multiprocessing
import traceback
from collections.abc import Callable
from typing import TypeVar

from kiln.errors import KilnError
from kiln_vllm.jit import for_deepgemm

_T = TypeVar("_T")


def use_precompiled_kernels() -> None:
    """In each rank, before it compiles anything."""
    # The API server, which calls only `in_a_fork`, need not import the compilers.
    from kiln_vllm.features.fast_start import triton_cache
    from kiln_vllm.jit import for_cutedsl, for_triton

    for_triton.install()
    triton_cache.install()
    for_cutedsl.install()
    for_deepgemm.install()


def in_a_fork(function: Callable[[], _T]) -> _T:
    """vLLM inspects a model's class apart, in case that starts CUDA. A fork need not import vLLM again."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run() -> None:
        try:
            writer.send((function(), None))
        except Exception:
            writer.send((None, traceback.format_exc()))

    child = context.Process(target=run)
    with reader:
        with writer:
            child.start()
        try:
            result: tuple[_T, str | None] = reader.recv()
        except EOFError:
            child.join()
            raise KilnError(
                f"the process that inspects the model ended with status {child.exitcode}"
            ) from None
    child.join()
    if result[1]:
        raise KilnError(f"inspecting the model failed:\n{result[1]}")
    return result[0]
