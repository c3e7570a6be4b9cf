"""What the fused parts of a vLLM layer share."""

from typing import Any

import torch
from vllm.logger import init_logger

from kiln_kernels import fused
from kiln_kernels.gemm._vllm import DecodeLinearMethod

SWITCH = "KILN_FUSED_DECODE"

# Under vLLM's name, or its logging set-up would drop these lines.
logger = init_logger("vllm.kiln_kernels.fused")


def leave_to_vllm(part: str, reason: str) -> None:
    """No fault to a gate, which would otherwise refuse every checkpoint that has a layer in FP8."""
    logger.warning_once("%s leaves the %s to vLLM: %s", SWITCH, part, reason)


def is_small_step(x: torch.Tensor) -> bool:
    """Whether the kernels take these hidden states."""
    return (
        not torch.compiler.is_compiling()  # a compiled graph would keep one batch's choice for all
        and x.dim() == 2
        and 1 <= len(x) <= fused.MAX_TOKENS
        and x.is_contiguous()
        and x.data_ptr() % 16 == 0
    )


def on_decode_gemm(*layers: Any) -> bool:
    """Whether all are plain BF16 products that kiln's GEMM serves."""
    return all(isinstance(layer.quant_method, DecodeLinearMethod) for layer in layers)
