"""Quantize the MTP layer's BF16 experts to NVFP4 as they load, for Marlin."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import select_nvfp4_moe_backend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.quantization.online.nvfp4 import Nvfp4OnlineMoEMethod, _quantize_nvfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    amax_for_moe_weight_quant,
    kNvfp4Static,
    weight_amax,
)
from vllm.model_executor.models.utils import extract_layer_index
from vllm.model_executor.utils import replace_parameter

from kiln_vllm import switches

logger = init_logger("vllm.kiln.draft_nvfp4")

SWITCH = "KILN_DRAFT_NVFP4"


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
        logger.info("Quantized the draft's experts to NVFP4, which frees %.2f GB on each rank", freed / 1e9)


def quantize(experts: torch.Tensor, ranks: int) -> list[torch.Tensor]:
    """Codes, block scales and a global scale for each expert, as a checkpoint would hold them.

    Gate and up arrive as one matrix, so they share their scale. It comes from the largest weight on any rank.
    """
    largest = amax_for_moe_weight_quant(weight_amax(experts.flatten(1), dim=-1).float(), ranks)
    # One at a time, since the quantizer works on several float32 copies.
    each = [_quantize_nvfp4(matrix, amax) for matrix, amax in zip(experts, largest, strict=True)]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]


def expert_method(chosen: Any, prefix: str, moe: Any) -> Any:
    """The method for a layer of experts, given the one that vLLM chose from the checkpoint."""
    if not switches.is_on(SWITCH):
        return chosen
    config = get_current_vllm_config()
    if config.speculative_config is None or config.speculative_config.method != "mtp":
        obstacle = "the server has no MTP layer"
    elif extract_layer_index(prefix) < config.model_config.hf_text_config.num_hidden_layers:
        return chosen
    elif not isinstance(chosen, UnquantizedFusedMoEMethod):
        obstacle = "the draft's experts are quantized already"
    elif moe.moe_backend != "marlin":
        obstacle = f"the draft's MoE backend is {moe.moe_backend}, not marlin"
    else:
        return MarlinNvfp4Method(moe)
    logger.warning_once("%s is set, but falling back to the checkpoint's weights: %s", SWITCH, obstacle)
    return chosen
