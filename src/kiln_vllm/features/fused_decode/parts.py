"""What the fused parts of a vLLM layer share."""

from typing import Any

import torch

from kiln_kernels import fused
from kiln_vllm.features.decode_gemm.linear import DecodeLinearMethod
from kiln_vllm.plugin.feature import feature_of, logger

FEATURE = feature_of(__name__)


def leave_to_vllm(part: str, reason: str) -> None:
    """The feature stays active in its other parts, or a checkpoint with an FP8 layer would fail a gate."""
    logger.warning_once("%s leaves the %s to vLLM: %s", FEATURE.switch, part, reason)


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
