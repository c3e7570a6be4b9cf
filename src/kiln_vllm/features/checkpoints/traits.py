"""Traits of GLM-5.2's checkpoints that vLLM's loader does not expect."""

from typing import Any

import torch

from kiln_vllm import facts
from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import MoEActivation, current_platform


def draft_head_quantization(quant_config: Any) -> Any:
    """The draft uses the target's head, but builds one first, under a name that no ignore list has."""
    is_excluded = getattr(quant_config, "is_layer_excluded", None)
    return None if is_excluded and is_excluded("lm_head") else quant_config


def fold_up_scale_into_down(layer: Any) -> None:
    """Give each NVFP4 expert's up projection its gate's global scale, since the kernels take only one.

    SwiGLU is linear in the up projection, so the down projection's scale can make up the difference exactly.
    """
    scales = layer.w13_weight_scale_2.data
    if scales.shape[1] == 1 or torch.equal(scales[:, 0], scales[:, 1]):
        return
    gate, up = scales.unbind(1)
    settings, inputs = layer.moe_config, layer.w2_input_scale.data
    plain = settings.activation == MoEActivation.SILU and settings.swiglu_limit is None
    if not plain or settings.has_bias or inputs.shape != gate.shape:
        raise ValueError(
            "The experts' gate and up projections have different global scales. That can be served only with "
            "plain SwiGLU, and on FlashInfer only without expert parallelism. Export them with one scale."
        )
    # An expert with a zero in either gives zero, and a ratio would give NaN.
    alive = (gate != 0) & (up != 0)
    ratio = torch.where(alive, up / gate, 1.0)
    layer.w2_weight_scale_2.data *= ratio * alive
    inputs /= ratio
    up.copy_(gate)
    logger.info_once("Folded the experts' unequal gate and up scales into their down projections")


def fp8_expert_backend(asked: str) -> str:
    """Hopper multiplies FP8 itself, so an image holds Marlin for it only if its arm has asked for that."""
    if asked != "marlin" or not current_platform.is_device_capability(90):
        return asked
    compiled = facts.read().marlin_types if facts.FOLDER.is_dir() else None
    if any("fe4m3fn" in each for each in compiled or ()):
        return asked
    logger.info_once("This image's Marlin is for 4-bit experts, so vLLM chooses the FP8 experts' backend")
    return "auto"
