"""On Hopper, run Marlin only from machine code that is in this image."""

import functools
from importlib import resources
from typing import Any

import torch

from kiln_vllm.upstream import init_logger

logger = init_logger("vllm.kiln")


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def _load() -> Any:
    library = resources.files("vllm") / "_marlin_sm90.so"
    torch.ops.load_library(str(library))
    logger.info("Using Marlin compiled for sm_90 from %s", library.name)
    return torch.ops._marlin_sm90


def marlin_ops(tensor: torch.Tensor, upstream: Any) -> Any:
    """The operator namespace that serves the tensor's GPU."""
    return _load() if _is_hopper(tensor.device) else upstream


def refuse_ptx_only_dense(activations: torch.Tensor) -> None:
    if activations.dtype == torch.float16 and _is_hopper(activations.device):
        raise NotImplementedError(
            "This image has no sm_90 code for dense Marlin with float16 activations. "
            "Serve the model with --dtype bfloat16."
        )
