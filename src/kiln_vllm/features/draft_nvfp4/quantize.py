"""Quantize the MTP layer's BF16 experts to NVFP4 as they load, for Marlin."""

from typing import Any

import torch

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import (
    Nvfp4OnlineMoEMethod,
    OnlineMoEMethodBase,
    _quantize_nvfp4,
    amax_for_moe_weight_quant,
    kNvfp4Static,
    replace_parameter,
    select_nvfp4_moe_backend,
    weight_amax,
)

FEATURE = feature_of(__name__)


class MarlinNvfp4Method(Nvfp4OnlineMoEMethod):
    """vLLM's method, less the two things that need Blackwell: FP4 activations, and its quantizing kernel."""

    activation_quant_key = None

    def __init__(self, moe: Any) -> None:
        OnlineMoEMethodBase.__init__(self, moe)
        self.nvfp4_backend, self.experts_cls = select_nvfp4_moe_backend(
            config=moe, weight_key=kNvfp4Static, activation_key=None
        )

    def _quantize_weights(self, layer: Any, w13_weight: torch.Tensor, w2_weight: torch.Tensor) -> None:
        freed = 0
        for name, weight in (("w13", w13_weight), ("w2", w2_weight)):
            parts = quantize(weight, self.moe.tp_size)
            freed += weight.nbytes - sum(part.nbytes for part in parts)
            for suffix, part in zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True):
                replace_parameter(layer, f"{name}_{suffix}", part)
        FEATURE.report_active(f"it frees {freed / 1e9:.2f} GB")


def quantize(experts: torch.Tensor, ranks: int) -> list[torch.Tensor]:
    """Codes, block scales and a global scale for each expert, as a checkpoint would hold them.

    Gate and up arrive as one matrix, so they share their scale. It comes from the largest weight on any rank.
    """
    largest = amax_for_moe_weight_quant(weight_amax(experts.flatten(1), dim=-1).float(), ranks)
    # One at a time, since the quantizer works on several float32 copies.
    each = [_quantize_nvfp4(matrix, amax) for matrix, amax in zip(experts, largest, strict=True)]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]
