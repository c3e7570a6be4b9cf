"""What a manifest's `needs` may name. Each has a test of vLLM's configuration, and the words for its lack."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kiln.errors import KilnError
from kiln_vllm.upstream import CUDAGraphMode, current_platform, envs

# These move whole blocks between steps. Other connectors may act in each layer, from Python.
_BLOCK_CONNECTORS = (None, "OffloadingConnector", "SimpleCPUOffloadConnector")


def _has_prompt_graphs(config: Any) -> bool:
    graphs = config.compilation_config
    mode = graphs.cudagraph_mode.mixed_mode()
    return mode != CUDAGraphMode.NONE and bool(graphs.max_prefill_cudagraph_capture_tokens)


NEEDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "hopper": (
        lambda _: current_platform.is_cuda() and current_platform.is_device_capability(90),
        "the GPU is not an H100 or H200",
    ),
    "bfloat16": (lambda config: config.model_config.dtype == torch.bfloat16, "the model is not in bfloat16"),
    "mtp-draft": (
        lambda config: getattr(config.speculative_config, "method", None) == "mtp",
        "the server has no MTP layer",
    ),
    "prompt-graphs": (_has_prompt_graphs, "steps that hold a prompt have no graphs"),
    "chunked-prefill": (
        lambda config: config.scheduler_config.enable_chunked_prefill,
        "chunked prefill is off",
    ),
    "no-batch-invariance": (lambda _: not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is on"),
    "no-lora": (lambda config: config.lora_config is None, "LoRA is on"),
    "no-data-parallelism": (
        lambda config: config.parallel_config.data_parallel_size == 1,
        "data parallelism is on",
    ),
    "no-expert-parallelism": (
        lambda config: not config.parallel_config.enable_expert_parallel,
        "expert parallelism is on",
    ),
    "no-prefill-context-parallelism": (
        lambda config: config.parallel_config.prefill_context_parallel_size == 1,
        "prefill context parallelism is on",
    ),
    "no-decode-context-parallelism": (
        lambda config: config.parallel_config.decode_context_parallel_size == 1,
        "decode context parallelism is on",
    ),
    "no-hisparse": (lambda config: config.attention_config.hisparse_config is None, "HiSparse is on"),
    "no-layerwise-kv-connector": (
        lambda config: getattr(config.kv_transfer_config, "kv_connector", None) in _BLOCK_CONNECTORS,
        "the KV connector may have work to do in each layer",
    ),
    "no-returned-experts": (
        lambda config: not config.aux_output_config.enable_return_routed_experts,
        "the server returns the routed experts",
    ),
}


def unmet(names: Iterable[str], kernels: Iterable[str], config: Any) -> str | None:
    """The first thing that is lacking. This loads the libraries of kernels."""
    for need in names:
        if need not in NEEDS:
            raise KilnError(f"a feature needs {need!r}, which is none of {', '.join(NEEDS)}")
        holds, lack = NEEDS[need]
        if not holds(config):
            return lack
    for name in kernels:
        from kiln_kernels import _library  # which only an image with kernels has

        try:
            _library.load(name)
        except _library.LibraryError as error:
            return str(error)
    return None
